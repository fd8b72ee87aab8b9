"""The plugin's table, for judging it on a log."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from nccl_tuner.context import Context
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.table import read_table
from nccl_tuner.vocabulary import Action
from nccl_tuner_offline.logged import Logged
from nccl_tuner_offline.measurements import Shape


def read_fixed_table(path: Path) -> Callable[[Logged], Action]:
    """What the plugin would have run for a logged decision: the first row that covers it, if its action was allowed."""
    rows = read_table(path)
    for row in rows:
        if row.channels or row.pipe_ops is not None:
            raise InvalidInputError(f"{path}: line {row.line_number}: the log knows nothing of channels or pipe_ops")

    @cache
    def choose(shape: Shape, context: Context) -> Action:
        for row in rows:
            covered = row.covers(shape.collective, context.size_bytes, nodes=shape.nodes, ranks=shape.ranks)
            if covered and row.action in context.mask:
                return row.action
        return Action.DEFAULT

    return lambda entry: choose(entry.shape, entry.choice.context)
