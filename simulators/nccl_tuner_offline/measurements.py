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

SHORTEST_TIME_US = 1e-6
LONGEST_TIME_US = 1e12

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Label(NamedTuple):
    """What a run forced. An empty set, or no channels, means that NCCL chose."""

    algorithms: tuple[Algorithm, ...] = ()
    protocols: tuple[Protocol, ...] = ()
    channels: int | None = None

    @property
    def forces_pair(self) -> bool:
        """Whether it narrows the algorithm, the protocol or both."""
        return bool(self.algorithms or self.protocols)

    @property
    def columns(self) -> tuple[str, str]:
        """The text for a table's `algorithm` and `protocol`."""
        algorithm = "+".join(self.algorithms) or "default"
        protocol = "+".join(self.protocols) or "default"
        return algorithm, protocol

    def __str__(self) -> str:
        pair = "/".join(self.columns) if self.forces_pair else "default"
        return f"{pair}, {self.channels} channels" if self.channels else pair

    def admits(self, pair: Action) -> bool:
        """Whether NCCL was free to run this pair."""
        admits_algorithm = not self.algorithms or pair.algorithm in self.algorithms
        admits_protocol = not self.protocols or pair.protocol in self.protocols
        return admits_algorithm and admits_protocol


UNFORCED = Label()


@lru_cache(maxsize=1024)
def label(algorithm: str, protocol: str = "default", channels: int | None = None) -> Label:
    """From names such as `Ring`, `default` or `collnet_chain+collnet_direct`."""
    algorithms = sorted(map(Algorithm, _forced_names(algorithm)))
    protocols = sorted(map(Protocol, _forced_names(protocol)))
    return Label(tuple(algorithms), tuple(protocols), channels)


def _forced_names(text: str) -> set[str]:
    return set(text.lower().split("+")) - {"default"}


class Shape(NamedTuple):
    collective: Collective
    nodes: int
    ranks: int

    def __str__(self) -> str:
        noun = "nodes" if self.nodes > 1 else "node"
        return f"{self.collective} on {self.ranks} ranks and {self.nodes} {noun}"

    def matches(self, collective: str | None, nodes: int | None, ranks: int | None) -> bool:
        """None matches anything."""
        wanted = collective and Collective(collective)
        return wanted in (None, self.collective) and nodes in (None, self.nodes) and ranks in (None, self.ranks)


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
        if not self.size_bytes:
            return None
        return _sole_action(self.label, self.shape.collective, self.ran)

    def cells(self, escape: Callable[[str], str] = str) -> tuple[object, ...]:
        """In the order of `COLUMNS`. `escape` is for the text that came from a user's file."""
        algorithm, protocol = self.label.columns
        return (
            escape(self.dataset),
            self.shape.collective,
            self.shape.nodes,
            self.shape.ranks,
            self.size_bytes,
            algorithm,
            protocol,
            self.label.channels,
            escape(self.run),
            self.time_us,
        )


@lru_cache(maxsize=1024)
def _sole_action(forced: Label, collective: Collective, ran: Action | None) -> Action | None:
    if forced.channels:  # Every action leaves the channels to NCCL.
        return None
    if forced == UNFORCED:
        return Action.DEFAULT
    if ran:
        return ran
    candidates = [pair for pair in pairs_for(collective) if forced.admits(pair)]
    return candidates[0] if len(candidates) == 1 else None


def medians(measurements: Iterable[Measurement], by_label: bool = False) -> dict[str, dict[int, float]]:
    """The median time at each size, in order: for each action, or for each label."""
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for measurement in measurements:
        name = str(measurement.label) if by_label else measurement.action
        if name and measurement.size_bytes:
            times[name][measurement.size_bytes].append(measurement.time_us)
    return {
        name: {size_bytes: statistics.median(by_size[size_bytes]) for size_bytes in sorted(by_size)}
        for name, by_size in times.items()
    }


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
    matching = [shape for shape in groups if shape.matches(collective, nodes, ranks)]
    if len(matching) == 1:
        return groups[matching[0]]
    offered = matching or list(groups)
    flags = [f"--collective {shape.collective} --nodes {shape.nodes} --ranks {shape.ranks}" for shape in offered]
    raise InvalidInputError(f"choose one of the measured shapes: {'; '.join(flags)}")


def write_csv(measurements: Iterable[Measurement], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(measurement.cells(_escape_formula) for measurement in measurements)


def _escape_formula(text: str) -> str:
    """So that a spreadsheet shows the text, and does not run it."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
