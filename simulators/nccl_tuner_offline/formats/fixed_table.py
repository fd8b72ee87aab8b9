"""The plugin's table, for judging it on a log. The plugin's own reader is C, and needs a compiler."""

import csv
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from nccl_tuner.context import Context
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.evaluation import Logged
from nccl_tuner_offline.formats.files import first_lines, opened, whole
from nccl_tuner_offline.measurements import Shape

_ANY = -1
_COLUMNS = ("collective", "min_bytes", "max_bytes", "algorithm", "protocol", "channels", "nodes", "ranks")


class _Row(NamedTuple):
    collective: Collective
    sizes: range
    nodes: int
    ranks: int
    action: Action


def read_fixed_table(path: Path) -> Callable[[Logged], Action]:
    rows = []
    with opened(path) as file:
        if not (text := whole(first_lines(file), file)):
            raise InvalidInputError("the file is empty")
        uncommented = (line.partition("#")[0] for line in text.split("\n"))
        for number, record in enumerate(csv.reader(uncommented, skipinitialspace=True), 1):
            fields = [field.strip() for field in record]
            if any(fields) and not fields[0].lower().startswith("collective"):
                try:
                    rows.append(_row(fields))
                except InvalidInputError as error:
                    raise InvalidInputError(f"line {number}: {error}") from None

    @cache
    def choose(shape: Shape, context: Context) -> Action:
        for collective, sizes, nodes, ranks, action in rows:
            alike = collective is shape.collective and nodes in (_ANY, shape.nodes) and ranks in (_ANY, shape.ranks)
            if alike and context.size_bytes in sizes and action in context.mask:
                return action
        return Action.DEFAULT

    return lambda entry: choose(entry.shape, entry.choice.context)


def _row(fields: list[str]) -> _Row:
    if len(fields) < len(_COLUMNS):
        raise InvalidInputError(f"expected at least 8 fields with commas between: {','.join(_COLUMNS)}")
    cells = dict(zip(_COLUMNS, fields, strict=False))
    collective, action = (
        Collective(cells.pop("collective")),
        Action(f"{cells.pop('algorithm')}/{cells.pop('protocol')}"),
    )
    for name, cell in cells.items():
        if not re.fullmatch("-1|[0-9]{1,20}", cell):
            raise InvalidInputError(f"{name} must be a whole number or -1, not {cell[:40]!r}")
    least, most, channels, nodes, ranks = map(int, cells.values())
    if channels > 0 or any(field not in ("", "-1") for field in fields[len(_COLUMNS) :]):
        raise InvalidInputError("the log knows nothing of channels, pipe_ops or regBuff")
    return _Row(collective, range(least, 2**64 if most == _ANY else most + 1), nodes, ranks, action)
