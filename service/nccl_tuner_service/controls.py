"""What operators have said, for one workload or for the fleet, and what that leaves to a policy."""

from typing import NamedTuple

from pydantic import BaseModel

from nccl_tuner.context import Context, locate
from nccl_tuner.vocabulary import Action, Collective


def nearest_power_of_two(size_bytes: int) -> int:
    exponent, _ = locate(size_bytes)
    return 1 << exponent


class Rule(BaseModel, frozen=True):
    """An action, and where it applies. Null means everywhere."""

    action: Action
    collective: Collective | None = None
    size_bytes: int | None = None
    """A power of two, which stands for the sizes nearest to it."""

    def covers(self, collective: Collective, size_bytes: int) -> bool:
        if self.collective not in (None, collective):
            return False
        return self.size_bytes is None or self.size_bytes == nearest_power_of_two(size_bytes)


class Controls(BaseModel):
    failed: list[Rule] = []
    """Withheld because a job reported a failure."""
    bans: list[Rule] = []
    pins: list[Rule] = []
    """The last that applies wins."""
    frozen: list[Rule] | None = None
    """If frozen, the actions that were proven at that moment. Other sizes get `default`."""
    off: bool = False
    """Whether every answer is `default`."""

    def in_force(self) -> bool:
        return bool(self.failed or self.bans or self.pins or self.off or self.frozen is not None)


class Ruling(NamedTuple):
    context: Context
    """Without the actions that are withheld."""
    action: Action | None
    """What must be answered, if the policy has no say. It is always in the mask."""


def apply_controls(context: Context, workload: Controls, fleet: Controls) -> Ruling:
    """Controls only ever narrow a mask. Off comes first, then failures and bans, then pins, then a freeze."""
    context = _without(workload.failed + workload.bans + fleet.bans, context)
    if fleet.off or workload.off:
        return Ruling(context, Action.DEFAULT)

    imposed = (workload.frozen or []) + workload.pins
    for rule in reversed(imposed):
        if rule.covers(context.collective, context.size_bytes):
            action = rule.action if rule.action in context.mask else Action.DEFAULT
            return Ruling(context, action)

    if workload.frozen is not None:
        return Ruling(context, Action.DEFAULT)
    return Ruling(context, None)


def _without(rules: list[Rule], context: Context) -> Context:
    withheld = {rule.action for rule in rules if rule.covers(context.collective, context.size_bytes)}
    if not withheld:
        return context
    mask = tuple(action for action in context.mask if action not in withheld)
    return context._replace(mask=mask)
