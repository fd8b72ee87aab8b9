"""What operators have said, for one workload or for the fleet, and what that leaves to a policy."""

from typing import NamedTuple

from pydantic import BaseModel

from nccl_tuner.context import Context, locate
from nccl_tuner.vocabulary import Action, Collective


class Rule(BaseModel, frozen=True):
    """An action, and where it applies. Null means everywhere."""

    action: Action
    collective: Collective | None = None
    size_bytes: int | None = None
    """A power of two, which stands for the sizes nearest to it."""

    def covers(self, collective: Collective, size_bytes: int) -> bool:
        return self.collective in (None, collective) and self.size_bytes in (None, 2 ** locate(size_bytes)[0])


class Controls(BaseModel):
    failed: list[Rule] = []
    """Withheld because a job reported a failure."""
    bans: list[Rule] = []
    pins: list[Rule] = []
    """The last that applies wins."""
    frozen: list[Rule] | None = None
    """If frozen, the leaders at that moment. Other sizes get `default`."""
    off: bool = False
    """Whether every answer is `default`."""

    def in_force(self) -> bool:
        return bool(self.failed or self.bans or self.pins or self.off or self.frozen is not None)


class Ruling(NamedTuple):
    context: Context
    """Without the actions that are withheld."""
    action: Action | None
    """What must be answered, if the policy has no say. It is always in the mask."""


def rule(context: Context, workload: Controls, fleet: Controls) -> Ruling:
    """Controls only ever narrow a mask. Off comes first, then failures and bans, then pins, then a freeze."""
    collective, size_bytes, mask = context
    if withheld := workload.failed + workload.bans + fleet.bans:
        gone = {entry.action for entry in withheld if entry.covers(collective, size_bytes)}
        context = context._replace(mask=tuple(action for action in mask if action not in gone))
    if fleet.off or workload.off:
        return Ruling(context, Action.DEFAULT)
    for entry in reversed((workload.frozen or []) + workload.pins):
        if entry.covers(collective, size_bytes):
            return Ruling(context, entry.action if entry.action in context.mask else Action.DEFAULT)
    return Ruling(context, None if workload.frozen is None else Action.DEFAULT)
