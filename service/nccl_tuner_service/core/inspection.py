"""What a workload has measured and learned, in terms fit to show. What has not been measured is None."""

import math
from dataclasses import dataclass

from nccl_tuner.bandwidth import algbw_from_time, bus_factor
from nccl_tuner.context import Context
from nccl_tuner.learning.evidence import gains
from nccl_tuner.learning.evidence.gains import Gain
from nccl_tuner.learning.evidence.proof import LEAST_COMPARISONS, Advantage, Proof
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.vocabulary import ACTIONS, Action, Collective, mask_of
from nccl_tuner_service.controls import Controls, apply_controls
from nccl_tuner_service.core.loading import LoadedWorkload

NEAR_TIE = 0.01  # A leader is settled only if no other action looks faster by more than this.
RULED_OUT = 0.05  # `default` is settled once no other action can be faster by this much.
NO_GAIN = Gain(0.0, 0.0, 0.0)


@dataclass
class ActionView:
    """One action at one size. The measurements are recent means, or null if there are none. Stalls count only if they
    follow this action."""

    action: Action
    preference: float | None
    """Null if the action is not allowed at present."""
    probability: float
    decisions: int
    """With probes."""
    rewards: int
    comparisons: int
    """How many recent times of it were taken beside one of `default`."""
    time_us: float | None
    algbw: float | None
    busbw: float | None


@dataclass
class SizeView:
    """One size, with any near it that never recur, under its latest `allowed`."""

    collective: Collective
    size_bytes: int
    calls: int
    """How many real collectives all of its requests have stood for."""
    leader: Action
    """The best action so far, or the one that a control imposes. It is a bet until it is settled."""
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


class _Standing:
    """How the leader stands at one site."""

    def __init__(
        self, loaded: LoadedWorkload, fleet: Controls, collective: Collective, proof: Proof, site: Site
    ) -> None:
        self.loaded = loaded
        self.proof = proof
        self.site = site
        if site.offered:
            mask = site.offered.mask
        elif site.demands:
            mask = site.demands[-1].mask
        else:
            mask = mask_of(collective, [*mask_of(collective), *site.present.cells])
        ruling = apply_controls(Context(collective, site.typical_size(), mask), loaded.record.controls, fleet)
        self.context = ruling.context
        self.imposed = ruling.action
        self.leader = ruling.action or loaded.policy.leader(ruling.context)
        self.advantage = proof.advantage(site, self.leader)

    def share(self) -> gains.Share:
        return gains.share(self.proof.series, self.site, self.advantage)

    def gain(self) -> Gain | None:
        if self.advantage:
            return gains.gain([self.share()])
        return NO_GAIN if self.settled() else None

    def settled(self) -> bool:
        rivals = [action for action in self.context.mask if action not in (Action.DEFAULT, self.leader)]
        advantages = [self.proof.advantage(self.site, action) for action in rivals]
        if self.leader is Action.DEFAULT:
            return bool(rivals) and all(map(_is_ruled_out, advantages))
        if not self.advantage or not self.advantage.proven:
            return False
        return all(other.estimate < self.advantage.estimate + NEAR_TIE for other in advantages if other)


def inspect(loaded: LoadedWorkload, fleet: Controls) -> Findings:
    standings = _standings(loaded, fleet)
    all_series = loaded.policy.evidence.values()
    account = gains.lifetime(all_series)
    return Findings(
        gain=_overall_gain(standings),
        net_gain=account.untuned_us / account.spent_us - 1 if account else None,
        exploring_cost=account.spent_us / account.best_us - 1 if account else None,
        changes=sum(series.changes + series.level.moves for series in all_series),
        sizes=[_size_view(standing) for standing in standings],
    )


def overall_gain(loaded: LoadedWorkload, fleet: Controls) -> Gain | None:
    return _overall_gain(_standings(loaded, fleet))


def _standings(loaded: LoadedWorkload, fleet: Controls) -> list[_Standing]:
    loaded.policy.refresh()
    standings = []
    for collective in Collective:
        series = loaded.policy.evidence.get(collective)
        if series:
            proof = Proof(series)
            sites = [site for _, site in sorted(series.sites.items()) if site.known()]
            standings += [_Standing(loaded, fleet, collective, proof, site) for site in sites]
    return standings


def _overall_gain(standings: list[_Standing]) -> Gain | None:
    if any(standing.advantage for standing in standings):
        return gains.gain(standing.share() for standing in standings)
    return NO_GAIN if standings and all(standing.settled() for standing in standings) else None


def _is_ruled_out(advantage: Advantage | None) -> bool:
    return advantage is not None and advantage.comparisons >= LEAST_COMPARISONS and advantage.high < RULED_OUT


def _size_view(standing: _Standing) -> SizeView:
    policy = standing.loaded.policy
    context = standing.context
    site = standing.site
    series = standing.proof.series
    preferences = dict(zip(context.mask, policy.preferences(context), strict=True))
    if standing.imposed:
        probabilities = {standing.imposed: 1.0}
    else:
        probabilities = dict(zip(context.mask, policy.probabilities(context), strict=True))
    times_us = {action: time_us * math.exp(series.level.value) for action, time_us in series.times_us(site).items()}
    to_bus = bus_factor(context.collective, standing.loaded.record.workload.ranks)

    def view(action: Action) -> ActionView:
        time_us = times_us.get(action)
        algbw = time_us and algbw_from_time(context.size_bytes, time_us)
        return ActionView(
            action=action,
            preference=preferences.get(action),
            probability=probabilities.get(action, 0.0),
            decisions=site.tally(action).decisions,
            rewards=site.tally(action).rewards,
            comparisons=len(site.present.comparisons.get(action, ())),
            time_us=time_us,
            algbw=algbw,
            busbw=algbw and algbw * to_bus,
        )

    listed = {*preferences, *times_us, *(action for action, tally in site.tallies.items() if tally.decisions)}
    return SizeView(
        collective=context.collective,
        size_bytes=context.size_bytes,
        calls=site.calls,
        leader=standing.leader,
        settled=standing.settled(),
        gain=standing.gain(),
        actions=[view(action) for action in ACTIONS if action in listed],
    )
