"""The `nccl-tuner` command. Commands import what they need when they run, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from nccl_tuner.errors import TunerError
from nccl_tuner_service.cli import (
    calibrate,
    control,
    demo,
    evaluate,
    export,
    imports,
    log,
    replay,
    serve,
    simulate,
    status,
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "serve": serve.serve,
    "status": status.status,
    "export": export.export,
    "plugin-path": export.plugin_path,
    "import": imports.import_,
    "calibrate": calibrate.calibrate,
    "simulate": simulate.simulate,
    "replay": replay.replay,
    "log": log.log,
    "evaluate": evaluate.evaluate,
    "control": control.control,
    "policy": control.policy,
    "reset": control.reset,
    "delete": control.delete,
    "events": status.events,
    "backup": serve.backup,
    "restore": serve.restore,
    "copy": serve.copy,
}

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for name, command in _COMMANDS.items():
    app.command(name)(command)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Learn NCCL's fastest algorithm and protocol from measurements."""
    if version:
        from importlib import metadata

        print(metadata.version("nccl-tuner"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    # The policies' matrices are small: more threads would only spin on cores that a job could use.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        sys.exit(app(standalone_mode=False))
    except (TunerError, typer.TyperException) as error:
        message = error.format_message() if hasattr(error, "format_message") else str(error)
        one_line = " ".join(message.split())
        print("error:", one_line, file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
