"""`python -m nccl_tuner`: the commands that work in a training image, where nothing else of ours is installed."""

import argparse
import sys
from typing import NoReturn

from nccl_tuner.errors import TunerError
from nccl_tuner.plugin import library_path


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage that argparse would put first."""
        self.exit(2, f"error: {message}; see {self.prog} --help\n")


def print_plugin_path() -> None:
    """Print the path of the library to name in NCCL_TUNER_PLUGIN."""
    print(library_path())


def main() -> None:
    parser = _Parser(prog="python -m nccl_tuner", description="nccl-tuner's commands for a training image.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    plugin_path = commands.add_parser("plugin-path", help=print_plugin_path.__doc__)
    plugin_path.set_defaults(run=print_plugin_path)

    arguments = parser.parse_args()
    try:
        arguments.run()
    except TunerError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
