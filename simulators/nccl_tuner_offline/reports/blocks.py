"""The parts of a report, and how numbers are written in them. All text is plain, never markup."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nccl_tuner_offline.units import size as size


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
    bold: str = "default"


Block = str | Heading | Link | Table | Chart


def percent(share: float, signed: bool = False) -> str:
    return f"{share:+z.1%}" if signed else f"{share:z.2%}"


def interval(gain: Mapping[str, float]) -> str:
    return "{} ({} to {})".format(*(percent(gain[name], signed=True) for name in ("estimate", "low", "high")))
