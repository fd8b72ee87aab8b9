"""The `nccl-tuner` command. Commands import what they need when they run, so that `--help` is quick."""

import os
import sys
from typing import Annotated

import typer

from nccl_tuner.errors import TunerError
from nccl_tuner_service.cli import control, export, logged, measured, replay, serve, simulate, status

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_COMMANDS = (
    *(simulate.demo, serve.serve, status.status, export.export, export.plugin_path),
    *(measured.import_, measured.calibrate, simulate.simulate, replay.replay, logged.log, logged.evaluate),
    *(control.control, control.policy, control.reset, control.delete, status.events),
    *(serve.backup, serve.restore, serve.copy),
)
for command in _COMMANDS:
    app.command(command.__name__.strip("_").replace("_", "-"))(command)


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
        message = getattr(error, "format_message", error.__str__)()
        print("error:", *message.split(), file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
