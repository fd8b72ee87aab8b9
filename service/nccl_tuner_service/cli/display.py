"""What commands print and write: results, notes, reports and progress bars."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.reports.blocks import Block, Heading, Table

_PIPED_COLUMNS = 1000  # Wide enough that no row of a table is folded.


def print_result(content: object, blocks: Iterable[Block], as_json: bool) -> None:
    """Print `content` for a program, or `blocks` for a person."""
    if as_json:
        print_json(content)
    else:
        show(blocks)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, default=asdict))


def note(*lines: str) -> None:
    for line in lines:
        print("note:", _printable(line), file=sys.stderr)


def show(blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, Table):
            _print_table(block)
        elif isinstance(block, Heading):
            print(f"\n{_printable(block.text)}")
        elif isinstance(block, str):
            print(_printable(block))


def write_report(path: Path, title: str, blocks: Iterable[Block]) -> None:
    from nccl_tuner_offline.reports.page import html

    with progress("Writing the report", None):
        write_whole(path, html(title, blocks))


def write_whole(path: Path, text: str) -> None:
    """No reader sees half of the file, and a failure leaves the old one."""
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise InvalidInputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The bar goes to standard error, and only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


def _print_table(content: Table) -> None:
    from rich import box, table
    from rich.console import Console

    drawn = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in content.columns:
        drawn.add_column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in content.rows:
        drawn.add_row(*(_printable(str(cell)) for cell in row))
    width = None if sys.stdout.isatty() else _PIPED_COLUMNS
    Console(markup=False, emoji=False, highlight=False, width=width).print(drawn)


def _printable(text: str) -> str:
    """Text from a file must not drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
