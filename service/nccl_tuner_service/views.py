"""The API's replies in words and tables, for both `nccl-tuner status` and the dashboard."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from nccl_tuner.replies import ActionView, Controls, Detail, Event, Gain, Rule, SizeView, Summary
from nccl_tuner.vocabulary import Action
from nccl_tuner_offline.reports.blocks import Block, Table, interval, percent
from nccl_tuner_offline.units import size

SUMMARY_COLUMNS = (">nodes", ">ranks", "fingerprint", "policy", ">rewards")


def summary_cells(summary: Summary) -> list[object]:
    """What every list of workloads shows, under `SUMMARY_COLUMNS`."""
    return [summary.nodes, summary.ranks, _pairs(summary.fingerprint), _state(summary), summary.rewards]


def controls(in_force: Controls, subject: str = "This workload") -> Iterator[str]:
    if in_force.off:
        yield f"{subject} is switched off: every answer is default."
    if in_force.frozen is not None:
        yield f"{subject} is frozen."
    if in_force.pins:
        yield f"{subject} pins {_rules(in_force.pins)}."
    if in_force.bans:
        yield f"{subject} bans {_rules(in_force.bans)}."
    if in_force.failed:
        yield f"{subject} withholds, after a failure, {_rules(in_force.failed)}."


def fleet_controls(in_force: Controls) -> Iterator[str]:
    return controls(in_force, "The fleet")


def headline(detail: Detail) -> Iterator[Block]:
    yield f"{detail.id}: nodes={detail.nodes} ranks={detail.ranks} {_pairs(detail.fingerprint)}".rstrip()
    counts = f"Decisions: {detail.decisions}. Rewards: {detail.rewards}. Changes of timing: {detail.changes}."
    yield f"Policy: {detail.policy.name}. {counts}"
    yield f"Gain over default, in the total time of all sizes: {overall_gain(detail.gain)}."
    if detail.net_gain is not None and detail.exploring_cost is not None:
        net_gain = percent(detail.net_gain, signed=True)
        cost = percent(detail.exploring_cost)
        yield f"So far, net of exploring: {net_gain}. Exploring has cost {cost} of the collective time."
    barred = dict.fromkeys(action for view in detail.sizes for action in _faster_but_barred(view))
    if barred:
        yield f"Measured faster than the leader at some size, but not allowed at present: {', '.join(barred)}."
    yield from controls(detail.controls)


def overall_gain(gain: Gain | None) -> str:
    if gain is None:
        return "not measured"
    return "none: every other action is ruled out" if gain.low == gain.high else interval(gain)


def sizes(views: Iterable[SizeView]) -> Table:
    columns = ["collective", ">size", "leader", ">busbw", ">rewards", ">gain (95% interval)", "settled"]
    return Table(columns, [_size_row(view) for view in views])


def events(newest_first: Iterable[Event]) -> Table:
    rows = [
        [clock(event.time), event.workload_id or "fleet", event.what, _pairs(event.detail)] for event in newest_first
    ]
    return Table(["time (UTC)", "workload", "event", "detail"], rows)


def clock(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def action_at(view: SizeView, action: Action) -> ActionView:
    """A size always lists its leader and `default`."""
    return next(listed for listed in view.actions if listed.action is action)


def _pairs(fields: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items())


def _state(summary: Summary) -> str:
    """The policy's name, and a word for each kind of control that is in force."""
    in_force = {
        "off": summary.controls.off,
        "frozen": summary.controls.frozen is not None,
        "pins": summary.controls.pins,
        "bans": summary.controls.bans,
        "failed": summary.controls.failed,
    }
    words = [word for word, present in in_force.items() if present]
    return ", ".join([summary.policy.name, *words])


def _rules(rules: Iterable[Rule]) -> str:
    return "; ".join(_rule(rule) for rule in rules)


def _rule(rule: Rule) -> str:
    text = str(rule.action)
    if rule.collective:
        text += f" for {rule.collective}"
    if rule.size_bytes:
        text += f" near {size(rule.size_bytes)}"
    return text


def _faster_but_barred(view: SizeView) -> Iterator[Action]:
    leader_us = action_at(view, view.leader).time_us
    if leader_us is None:
        return
    for rival in view.actions:
        barred = rival.preference is None
        if barred and rival.time_us and rival.time_us < leader_us:
            yield rival.action


def _size_row(view: SizeView) -> list[object]:
    busbw = action_at(view, view.leader).busbw
    return [
        view.collective,
        size(view.size_bytes),
        view.leader,
        f"{busbw:.4g}" if busbw else "",
        sum(action.rewards for action in view.actions),
        interval(view.gain) if view.gain and view.leader is not Action.DEFAULT else "",
        "yes" if view.settled else "no",
    ]
