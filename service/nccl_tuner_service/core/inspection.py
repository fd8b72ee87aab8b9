"""What a workload has measured and learned, in terms fit to show."""

import math
from dataclasses import dataclass

from nccl_tuner.bandwidth import algbw_from_time, bus_factor
from nccl_tuner.learning.evidence.appraisal import Appraisal, Gain, gain, net_gain
from nccl_tuner.vocabulary import ACTIONS, Action, Collective
from nccl_tuner_service.controls import Controls, Ruling
from nccl_tuner_service.core.live import LoadedWorkload


@dataclass
class ActionView:
    """One action at one size. The measurements are recent means without stalls, or null if there are none."""

    action: Action
    preference: float | None
    """Null if the action is not allowed at present."""
    probability: float
    decisions: int
    rewards: int
    time_us: float | None
    algbw: float | None
    busbw: float | None


@dataclass
class SizeView:
    """The sizes nearest to one power of two, under their latest `allowed`."""

    collective: Collective
    size_bytes: int
    leader: Action
    """The best action so far, or the one that a control imposes."""
    settled: bool
    gain: Gain | None
    actions: list[ActionView]


@dataclass
class Findings:
    gain: Gain | None
    net_gain: float | None
    exploring_cost: float | None
    changes: int
    sizes: list[SizeView]


def inspect(loaded: LoadedWorkload, fleet: Controls) -> Findings:
    appraisals, all_series = _appraisals(loaded), loaded.policy.evidence.values()
    sizes = [
        _size(loaded, fleet, collective, appraisal, index)
        for collective, appraisal in appraisals.items()
        for index, bucket in sorted(appraisal.series.buckets.items())
        if bucket.known()
    ]
    runs = sum(action.rewards for size in sizes for action in size.actions)
    return Findings(
        gain=overall_gain(loaded, fleet, appraisals),
        net_gain=net_gain(*appraisals.values()),
        exploring_cost=sum(series.time_lost() for series in all_series) / runs if runs else None,
        changes=sum(series.changes for series in all_series),
        sizes=sizes,
    )


def overall_gain(
    loaded: LoadedWorkload, fleet: Controls, appraisals: dict[Collective, Appraisal] | None = None
) -> Gain | None:
    shares = []
    for collective, appraisal in (appraisals or _appraisals(loaded)).items():
        measured = (index for index, bucket in sorted(appraisal.series.buckets.items()) if bucket.cells)
        leaders = {index: _leader(loaded, loaded.ruling(collective, index, fleet)) for index in measured}
        if known := {index: leader for index, leader in leaders.items() if leader in appraisal.belief.actions}:
            shares.append(appraisal.share(known))
    return gain(*shares) if shares else None


def _appraisals(loaded: LoadedWorkload) -> dict[Collective, Appraisal]:
    return {c: Appraisal(series) for c in Collective if (series := loaded.policy.evidence.get(c))}


def _leader(loaded: LoadedWorkload, ruling: Ruling) -> Action:
    return ruling.action or loaded.policy.leader(ruling.context)


def _size(
    loaded: LoadedWorkload, fleet: Controls, collective: Collective, appraisal: Appraisal, index: int
) -> SizeView:
    policy, bucket = loaded.policy, appraisal.series.buckets[index]
    context, imposed = ruling = loaded.ruling(collective, index, fleet)
    preferences = dict(zip(context.mask, policy.preferences(context), strict=True))
    probabilities = dict(zip(context.mask, policy.probabilities(context), strict=True))
    probabilities = {imposed: 1.0} if imposed else probabilities
    estimates = appraisal.series.estimates(bucket, bucket.cells)

    drawn = {action for action, tally in bucket.tallies.items() if tally.decisions or action in estimates}

    def view(action: Action) -> ActionView:
        time_us = math.exp(estimates[action][0]) if action in estimates else None
        algbw = time_us and algbw_from_time(context.size_bytes, time_us)
        return ActionView(
            action=action,
            preference=preferences.get(action),
            probability=probabilities.get(action, 0.0),
            decisions=bucket.tally(action).decisions,
            rewards=bucket.tally(action).rewards,
            time_us=time_us,
            algbw=algbw,
            busbw=algbw and algbw * bus_factor(collective, loaded.record.workload.ranks),
        )

    leader = _leader(loaded, ruling)
    return SizeView(
        collective=collective,
        size_bytes=context.size_bytes,
        leader=leader,
        settled=appraisal.settled(index, leader, context.mask),
        gain=gain(appraisal.share({index: leader})) if bucket.cells and leader in appraisal.belief.actions else None,
        actions=[view(action) for action in ACTIONS if action in preferences or action in drawn],
    )
