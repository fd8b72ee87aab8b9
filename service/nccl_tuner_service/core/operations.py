"""What operators do. Each change is an event, and none alters the answer to a key: ranks may still be asking for it."""

from collections import Counter
from typing import NamedTuple

from nccl_tuner.context import locate
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.policies import DefaultSettings, PolicySettings
from nccl_tuner.vocabulary import Action, Collective, Control
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls, Rule
from nccl_tuner_service.core.live import Live
from nccl_tuner_service.core.session import Session
from nccl_tuner_service.records import WorkloadRecord

MOST_RULES = 256
_FOR_THE_FLEET = (Control.BAN, Control.UNBAN, Control.OFF, Control.ON)
_WITH_AN_ACTION = (Control.PIN, Control.BAN)
_WHOLESALE = (Control.FREEZE, Control.UNFREEZE, Control.OFF, Control.ON)


class Order(NamedTuple):
    control: Control
    workload_id: str | None
    """None for the fleet."""
    action: Action | None = None
    collective: Collective | None = None
    size_bytes: int | None = None

    def names(self, entry: Rule) -> bool:
        """Whether this order lifts the rule. What it leaves unsaid matches anything."""
        return all(wanted in (None, own) for wanted, own in zip(self[2:], dict(entry).values(), strict=True))


def set_policy(session: Session, workload: Workload, settings: PolicySettings) -> WorkloadRecord:
    """A new policy starts with the old one's measurements. The same settings again change nothing."""
    live = session.open(workload)
    if settings != live.record.settings:
        evidence = live.policy.evidence
        live.record.settings, live.policy = settings, policies.create(settings)
        live.policy.evidence = evidence
        session.note(live, "policy", **settings.model_dump())
        session.snapshot(live)
    return live.record


def reset(session: Session, workload_id: str) -> WorkloadRecord:
    return _start_again(session, session.find_to_forget(workload_id), "reset")


def delete(session: Session, workload_id: str) -> WorkloadRecord:
    """The row stays, marked as deleted, so that the workload's stamps keep rising if it comes back."""
    live = session.find_to_forget(workload_id)
    live.record.settings, live.record.controls, live.record.deleted = DefaultSettings(), Controls(), True
    session.store.erase_log(workload_id)
    return _start_again(session, live, "delete")


def control(session: Session, order: Order) -> Controls:
    """Returns the controls as they now stand. Repeating an order changes nothing."""
    _check(order)
    order = order._replace(size_bytes=order.size_bytes and 2 ** locate(order.size_bytes)[0])
    live = session.find(order.workload_id) if order.workload_id else None
    before = live.record.controls if live else session.store.fleet()
    after = _obey(order, before.model_copy(), session, live)
    if max(len(after.pins), len(after.bans)) > MOST_RULES:
        raise InvalidInputError(f"over the limit of {MOST_RULES} pins or bans")
    if after != before:
        session.note(live, order.control, **{name: v for name, v in list(order._asdict().items())[2:] if v})
        if live:
            live.record.controls = after
            session.snapshot(live)
        else:
            session.store.save_fleet(after)
            session.fleet = after
    return after


def _check(order: Order) -> None:
    if order.workload_id is None and order.control not in _FOR_THE_FLEET:
        raise InvalidInputError(f"control: {order.control} needs a workload, and is not for the fleet")
    if order.control in _WITH_AN_ACTION and order.action is None:
        raise InvalidInputError(f"action: {order.control} needs an action")
    if order.control is Control.BAN and order.action is Action.DEFAULT:
        raise InvalidInputError("action: default is always allowed, and cannot be banned")
    if order.control in _WHOLESALE and any(order[2:]):
        raise InvalidInputError(f"control: {order.control} takes no action, collective or size")


def _obey(order: Order, controls: Controls, session: Session, live: Live | None) -> Controls:
    named = (
        [Rule(action=order.action, collective=order.collective, size_bytes=order.size_bytes)] if order.action else []
    )
    match order.control:
        case Control.FREEZE if live and controls.frozen is None:
            controls.frozen = _leaders(live, session.fleet)
        case Control.UNFREEZE:
            controls.frozen = None
        case Control.PIN:
            controls.pins = [pin for pin in controls.pins if (pin.collective, pin.size_bytes) != order[3:]] + named
        case Control.UNPIN:
            controls.pins = [pin for pin in controls.pins if not order.names(pin)]
        case Control.BAN if named[0] not in controls.bans:
            controls.bans = controls.bans + named
        case Control.UNBAN:
            controls.bans = [ban for ban in controls.bans if not order.names(ban)]
        case Control.CLEAR:
            controls.failed = [failure for failure in controls.failed if not order.names(failure)]
        case Control.OFF | Control.ON:
            controls.off = order.control is Control.OFF
    return controls


def _leaders(live: Live, fleet: Controls) -> list[Rule]:
    leaders = []
    for collective, series in live.policy.evidence.items():
        for index, bucket in sorted(series.buckets.items()):
            context = live.ruling(collective, index, fleet).context
            if bucket.cells and (leader := live.policy.leader(context)) is not Action.DEFAULT:
                leaders.append(Rule(action=leader, collective=collective, size_bytes=2**index))
    return leaders


def _start_again(session: Session, live: Live, why: str) -> WorkloadRecord:
    live.policy = policies.create(live.record.settings)
    live.awaited.clear()
    session.store.replace_imported(live.record.id, Counter())
    session.note(live, why)
    live.record.since, live.record.decisions, live.record.rewards = live.record.version, 0, 0
    session.snapshot(live)
    return live.record
