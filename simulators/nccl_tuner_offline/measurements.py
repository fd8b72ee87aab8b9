"""Times that someone measured, whatever file they came from."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TextIO

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Action, Algorithm, Collective, Protocol
from nccl_tuner_offline.pairs import pairs_for

COLUMNS = (
    "dataset",
    "collective",
    "nodes",
    "ranks",
    "size_bytes",
    "algorithm",
    "protocol",
    "channels",
    "run",
    "time_us",
)


class Label(NamedTuple):
    """What a run forced. An empty set, or no channels, means that NCCL chose."""

    algorithms: tuple[Algorithm, ...] = ()
    protocols: tuple[Protocol, ...] = ()
    channels: int | None = None

    @property
    def columns(self) -> tuple[str, str]:
        return "+".join(self.algorithms) or "default", "+".join(self.protocols) or "default"

    def __str__(self) -> str:
        pair = "/".join(self.columns) if self.algorithms or self.protocols else "default"
        return f"{pair}, {self.channels} channels" if self.channels else pair

    def admits(self, pair: Action) -> bool:
        return all(
            not forced or part in forced for forced, part in zip(self[:2], (pair.algorithm, pair.protocol), strict=True)
        )


@lru_cache(maxsize=1024)
def label(algorithm: str, protocol: str = "default", channels: int | None = None) -> Label:
    """From names such as `Ring`, `default` or `collnet_chain+collnet_direct`."""
    algorithms, protocols = (set(text.lower().split("+")) - {"default"} for text in (algorithm, protocol))
    return Label(tuple(sorted(map(Algorithm, algorithms))), tuple(sorted(map(Protocol, protocols))), channels)


class Shape(NamedTuple):
    collective: Collective
    nodes: int
    ranks: int

    def __str__(self) -> str:
        return f"{self.collective} on {self.ranks} ranks and {self.nodes} node{'s' * (self.nodes > 1)}"

    def matches(self, collective: str | None, nodes: int | None, ranks: int | None) -> bool:
        wanted = collective and Collective(collective), nodes, ranks
        return all(value in (None, own) for value, own in zip(wanted, self, strict=True))


class Measurement(NamedTuple):
    dataset: str
    shape: Shape
    size_bytes: int
    label: Label
    run: str
    time_us: float
    ran: Action | None = None
    """The pair that NCCL said it ran."""

    @property
    def action(self) -> Action | None:
        """The one action that this is a time for, if there is one."""
        return _action(self.label, self.shape.collective, self.ran) if self.size_bytes else None

    def cells(self, escape: Callable[[str], str] = str) -> tuple[object, ...]:
        """In the order of `COLUMNS`. `escape` is for the text that came from a user's file."""
        forced = *self.label.columns, self.label.channels
        return escape(self.dataset), *self.shape, self.size_bytes, *forced, escape(self.run), self.time_us


@lru_cache(maxsize=1024)
def _action(label: Label, collective: Collective, ran: Action | None) -> Action | None:
    if label.channels:
        return None
    if label == Label():
        return Action.DEFAULT
    pairs = [pair for pair in pairs_for(collective) if label.admits(pair)]
    return ran or (pairs[0] if len(pairs) == 1 else None)


def medians(measurements: Iterable[Measurement], by_label: bool = False) -> dict[str, dict[int, float]]:
    """The median time at each size, in order: for each action, or for each label."""
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for m in measurements:
        if m.size_bytes and (key := str(m.label) if by_label else m.action):
            times[key][m.size_bytes].append(m.time_us)
    return {key: {size: statistics.median(row[size]) for size in sorted(row)} for key, row in times.items()}


def by_shape(measurements: Iterable[Measurement]) -> dict[Shape, list[Measurement]]:
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.shape].append(measurement)
    return dict(groups)


def only(
    measurements: Sequence[Measurement],
    collective: str | None = None,
    nodes: int | None = None,
    ranks: int | None = None,
) -> list[Measurement]:
    """Those of the one shape that matches."""
    groups = by_shape(measurements)
    matching = [s for s in groups if s.matches(collective, nodes, ranks)]
    if len(matching) != 1:
        options = (f"--collective {s.collective} --nodes {s.nodes} --ranks {s.ranks}" for s in matching or groups)
        raise InvalidInputError(f"choose one of the measured shapes: {'; '.join(options)}")
    return groups[matching[0]]


def write_csv(measurements: Iterable[Measurement], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(m.cells(_inert) for m in measurements)


def _inert(text: str) -> str:
    """A spreadsheet would take these for formulas."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
