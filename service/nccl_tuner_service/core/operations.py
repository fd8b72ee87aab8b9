"""What operators do. Each change is an event, and none alters the answer to a key: ranks may still be asking for it."""

from collections import Counter
from dataclasses import dataclass, replace

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.policies import DefaultSettings, PolicySettings
from nccl_tuner.vocabulary import Action, Collective, Control
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls, Rule, nearest_power_of_two
from nccl_tuner_service.core.claims import proven_leaders
from nccl_tuner_service.core.loading import LoadedWorkload
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.records import WorkloadRecord

MAX_RULES = 256
_FOR_THE_FLEET = (Control.BAN, Control.UNBAN, Control.OFF, Control.ON)
_NEEDING_AN_ACTION = (Control.PIN, Control.BAN)
_TAKING_NO_ARGUMENTS = (Control.FREEZE, Control.UNFREEZE, Control.OFF, Control.ON)


@dataclass(frozen=True)
class ControlChange:
    control: Control
    workload_id: str | None
    """None for the fleet."""
    action: Action | None = None
    collective: Collective | None = None
    size_bytes: int | None = None

    def arguments(self) -> dict[str, object]:
        """Those that were given."""
        arguments = {"action": self.action, "collective": self.collective, "size_bytes": self.size_bytes}
        return {name: value for name, value in arguments.items() if value is not None}

    def rule(self) -> Rule:
        """What a pin or a ban adds."""
        return Rule.model_validate(self.arguments())

    def lifts(self, rule: Rule) -> bool:
        """What the change leaves unsaid matches anything."""
        return (
            self.action in (None, rule.action)
            and self.collective in (None, rule.collective)
            and self.size_bytes in (None, rule.size_bytes)
        )

    def has_scope_of(self, rule: Rule) -> bool:
        return self.collective == rule.collective and self.size_bytes == rule.size_bytes


def set_policy(transaction: Transaction, workload: Workload, settings: PolicySettings) -> WorkloadRecord:
    """A new policy starts with the old one's measurements. The same settings again change nothing."""
    loaded = transaction.find_or_create(workload)
    if settings != loaded.record.settings:
        loaded.policy = policies.create(settings, loaded.policy.evidence)
        loaded.record.settings = settings
        transaction.note(loaded, "policy", **settings.model_dump())
        transaction.snapshot(loaded)
    return loaded.record


def reset(transaction: Transaction, workload_id: str) -> WorkloadRecord:
    loaded = transaction.find(workload_id)
    _forget(transaction, loaded, "reset")
    return loaded.record


def delete(transaction: Transaction, workload_id: str) -> WorkloadRecord:
    """The row stays, marked as deleted, so that the workload's stamps keep rising if it comes back."""
    loaded = transaction.find(workload_id)
    loaded.record.settings = DefaultSettings()
    loaded.record.controls = Controls()
    loaded.record.deleted = True
    transaction.store.erase_log(workload_id)
    _forget(transaction, loaded, "delete")
    return loaded.record


def change_controls(transaction: Transaction, change: ControlChange) -> Controls:
    """Returns the controls as they now stand. Repeating a change does nothing."""
    _check(change)
    if change.size_bytes:
        change = replace(change, size_bytes=nearest_power_of_two(change.size_bytes))
    if change.workload_id is None:
        return _change_fleet(transaction, change)
    return _change_workload(transaction, transaction.find(change.workload_id), change)


def _check(change: ControlChange) -> None:
    if change.workload_id is None and change.control not in _FOR_THE_FLEET:
        raise InvalidInputError(f"control: {change.control} needs a workload, and is not for the fleet")
    if change.control in _NEEDING_AN_ACTION and change.action is None:
        raise InvalidInputError(f"action: {change.control} needs an action")
    if change.control is Control.BAN and change.action is Action.DEFAULT:
        raise InvalidInputError("action: default is always allowed, and cannot be banned")
    if change.control in _TAKING_NO_ARGUMENTS and change.arguments():
        raise InvalidInputError(f"control: {change.control} takes no action, collective or size")


def _change_fleet(transaction: Transaction, change: ControlChange) -> Controls:
    before = transaction.store.fleet()
    after = _changed(before, change)
    if after != before:
        transaction.note_for_fleet(change.control, **change.arguments())
        transaction.save_fleet(after)
    return after


def _change_workload(transaction: Transaction, loaded: LoadedWorkload, change: ControlChange) -> Controls:
    before = loaded.record.controls
    after = _changed(before, change)
    if change.control is Control.FREEZE and before.frozen is None:
        after.frozen = list(proven_leaders(loaded, transaction.fleet))
    if after != before:
        loaded.record.controls = after
        transaction.note(loaded, change.control, **change.arguments())
        transaction.snapshot(loaded)
    return after


def _changed(before: Controls, change: ControlChange) -> Controls:
    """A copy with the change made. A freeze needs the evidence, and is left to the caller."""
    after = before.model_copy()
    match change.control:
        case Control.UNFREEZE:
            after.frozen = None
        case Control.PIN:
            elsewhere = [pin for pin in before.pins if not change.has_scope_of(pin)]
            after.pins = [*elsewhere, change.rule()]
        case Control.UNPIN:
            after.pins = [pin for pin in before.pins if not change.lifts(pin)]
        case Control.BAN if change.rule() not in before.bans:
            after.bans = [*before.bans, change.rule()]
        case Control.UNBAN:
            after.bans = [ban for ban in before.bans if not change.lifts(ban)]
        case Control.CLEAR:
            after.failed = [failure for failure in before.failed if not change.lifts(failure)]
        case Control.OFF:
            after.off = True
        case Control.ON:
            after.off = False
    if max(len(after.pins), len(after.bans)) > MAX_RULES:
        raise InvalidInputError(f"over the limit of {MAX_RULES} pins or bans")
    return after


def _forget(transaction: Transaction, loaded: LoadedWorkload, event: str) -> None:
    record = loaded.record
    loaded.policy = policies.create(record.settings)
    loaded.awaiting_reward.clear()
    transaction.store.replace_imported(record.id, Counter())
    transaction.note(loaded, event)
    record.since = record.version  # The event's stamp.
    record.decisions = 0
    record.rewards = 0
    transaction.summarise(loaded)
