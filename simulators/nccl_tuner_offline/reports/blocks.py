"""The parts of a report, and how numbers are written in them. All text is plain, never markup."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Heading(NamedTuple):
    text: str


class Link(NamedTuple):
    text: str
    href: str


class Table(NamedTuple):
    columns: Sequence[str]
    """One whose name starts with `>` is aligned to the right."""
    rows: Sequence[Sequence[object]]


class Chart(NamedTuple):
    """Lines of y by x, with y on a log scale. A terminal leaves it out."""

    title: str
    x: str
    """The axis's label. `size` makes it a log scale of bytes."""
    y: str
    lines: Mapping[str, Mapping[int, float] | Mapping[float, float]]
    """By name, and then by x."""
    bold: str = "default"
    """The name of the line that stands out."""


Block = str | Heading | Link | Table | Chart


def percent(share: float, signed: bool = False) -> str:
    return f"{share:+z.1%}" if signed else f"{share:z.2%}"


def interval(gain: Mapping[str, float]) -> str:
    """Such as `+4.0% (+3.1% to +4.9%)`."""
    estimate = percent(gain["estimate"], signed=True)
    low = percent(gain["low"], signed=True)
    high = percent(gain["high"], signed=True)
    return f"{estimate} ({low} to {high})"
