"""Tables, progress bars and numbers for the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated

from typer import Option

JsonFlag = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
UrlOption = Annotated[str, Option(envvar="TUNER_URL", help="The service.")]

UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with `>` is aligned to the right. Cells are text, never markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(table)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The bar goes to standard error, and only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


def size(size_bytes: int) -> str:
    power = min((size_bytes.bit_length() - 1) // 10, len(UNITS) - 1)
    return f"{size_bytes / 1024**power:.4g} {UNITS[power]}"


def percent(share: float, signed: bool = False) -> str:
    return f"{share:+z.1%}" if signed else f"{share:z.2%}"


def interval(gain: Mapping[str, float]) -> str:
    return "{} ({} to {})".format(*(percent(gain[name], signed=True) for name in ("estimate", "low", "high")))
