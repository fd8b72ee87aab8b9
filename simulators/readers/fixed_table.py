"""The plugin's table, for judging it on a log. The plugin's own reader is C, and needs a compiler."""

import csv
from collections.abc import Callable
from functools import cache
from pathlib import Path

from simulators.evaluation import Logged
from simulators.measurements import Shape
from simulators.readers.files import first_lines, opened, whole
from tuner.context import Context
from tuner.errors import InvalidInputError
from tuner.vocabulary import Action, Collective

_ANY = -1


def read_fixed_table(path: Path) -> Callable[[Logged], Action]:
    rows = []
    with opened(path) as file:
        uncommented = (line.partition("#")[0] for line in whole(first_lines(file), file).split("\n"))
        for number, record in enumerate(csv.reader(uncommented, skipinitialspace=True), 1):
            fields = [field.strip() for field in record]
            if not any(fields) or fields[0].lower().startswith("collective"):
                continue
            try:
                collective, least, most, algorithm, protocol, channels, nodes, ranks, *rest = fields
                if int(channels) > 0 or any(int(field) != _ANY for field in rest if field):
                    raise InvalidInputError("the log knows nothing of channels, pipe_ops or regBuff")
                sizes = range(int(least), 2**64 if int(most) == _ANY else int(most) + 1)
                rows.append((Collective(collective), sizes, int(nodes), int(ranks), Action(f"{algorithm}/{protocol}")))
            except ValueError as error:
                expected = "expected collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks"
                raise InvalidInputError(
                    f"line {number}: {error if isinstance(error, InvalidInputError) else expected}"
                ) from None

    @cache
    def choose(shape: Shape, context: Context) -> Action:
        for collective, sizes, nodes, ranks, action in rows:
            alike = collective is shape.collective and nodes in (_ANY, shape.nodes) and ranks in (_ANY, shape.ranks)
            if alike and context.size_bytes in sizes and action in context.mask:
                return action
        return Action.DEFAULT

    return lambda entry: choose(entry.shape, entry.choice.context)
