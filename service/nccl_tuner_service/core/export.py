"""What a job with no service should run: only what has been proven to beat `default`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from nccl_tuner.context import Context
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning.evidence import gains
from nccl_tuner.learning.evidence.gains import Gain
from nccl_tuner.learning.evidence.proof import LEAST_COMPARISONS, LEAST_GAIN
from nccl_tuner.vocabulary import Action, Collective, Protocol, mask_of
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls, apply_controls
from nccl_tuner_service.core.claims import Claims, Verdict, claims_of
from nccl_tuner_service.core.loading import LoadedWorkload

PROMISING = 0.02  # An action that is not proven is mentioned if it looks at least this much faster.


@dataclass
class Row:
    """An action for a range of sizes, bounds included."""

    workload_id: str
    collective: Collective
    nodes: int
    ranks: int
    min_bytes: int
    max_bytes: int
    action: Action
    gain: Gain


@dataclass
class LaunchChoice:
    """One action for every size of a collective, for `NCCL_ALGO` and `NCCL_PROTO`."""

    collective: Collective
    action: Action
    gain: Gain


class Tables(NamedTuple):
    rows: list[Row]
    launch: list[LaunchChoice]
    omissions: list[str]
    unproven: list[str]


def export(workloads: Sequence[LoadedWorkload], fleet: Controls) -> Tables:
    _refuse_rivals(workloads, fleet)
    found = [claims for loaded in workloads for claims in claims_of(loaded, fleet)]
    found.sort(key=lambda claims: list(Collective).index(claims.collective))
    return Tables(
        rows=[row for claims in found for row in _rows(claims)],
        launch=_launch_choices(found, [fleet, *(loaded.record.controls for loaded in workloads)]),
        omissions=list(dict.fromkeys(reason for claims in found for reason in _omissions(claims))),
        unproven=list(dict.fromkeys(advice for claims in found for advice in _unproven(claims))),
    )


def _rows(claims: Claims) -> Iterator[Row]:
    """Spans that touch and have one winner make one row."""
    runs: list[tuple[Action, list[Verdict]]] = []
    for verdict in claims.verdicts:
        if verdict.winner is None:
            continue
        action, verdicts = runs[-1] if runs else (None, [])
        if action is verdict.winner and verdicts[-1].span.max_bytes + 1 == verdict.span.min_bytes:
            verdicts.append(verdict)
        else:
            runs.append((verdict.winner, [verdict]))

    workload = claims.record.workload
    for action, verdicts in runs:
        yield Row(
            workload_id=claims.record.id,
            collective=claims.collective,
            nodes=workload.nodes,
            ranks=workload.ranks,
            min_bytes=verdicts[0].span.min_bytes,
            max_bytes=verdicts[-1].span.max_bytes,
            action=action,
            gain=gains.gain(gains.share(claims.series, each.span.site, each.proven[action]) for each in verdicts),
        )


def _omissions(claims: Claims) -> Iterator[str]:
    """Why a proven winner is missing, so that nobody takes its absence for a lack of gain."""
    for verdict in claims.verdicts:
        fastest = next(iter(verdict.proven), None)
        if fastest is verdict.winner:
            continue
        if fastest in verdict.span.offered:
            reason = "an operator's control or a failure overrules it"
        else:
            reason = "it is not in a job's latest `allowed` there"
        yield f"{fastest} is faster for {claims.collective} at some sizes, but {reason}"


def _unproven(claims: Claims) -> Iterator[str]:
    """What to measure to get a row that is still missing."""
    for verdict in claims.verdicts:
        times_us = claims.series.times_us(verdict.span.site)
        if verdict.winner or Action.DEFAULT not in times_us:
            continue
        fastest = min((action for action in times_us if action in verdict.usable), key=times_us.__getitem__)
        if times_us[fastest] * (1 + PROMISING) < times_us[Action.DEFAULT]:
            yield (
                f"{fastest} looks faster for {claims.collective} at some sizes, but needs more times taken beside "
                f"default's: at least {LEAST_COMPARISONS}, and more if they are noisy"
            )


def _refuse_rivals(workloads: Sequence[LoadedWorkload], fleet: Controls) -> None:
    """A row knows only nodes and ranks, so it would also govern another workload of that shape."""
    rivals: dict[str, Workload] = {}
    for one, other in permutations(workloads, 2):
        first = one.record.workload
        second = other.record.workload
        if (first.nodes, first.ranks) != (second.nodes, second.ranks):
            continue
        if any(_objects(other, claims, fleet) for claims in claims_of(one, fleet)):
            rivals |= {one.record.id: first, other.record.id: second}
    if rivals:
        listed = "; ".join(
            f"{id_} ({each.name}, nodes={each.nodes}, ranks={each.ranks}, fingerprint={dict(each.fingerprint)})"
            for id_, each in rivals.items()
        )
        raise InvalidInputError(f"these workloads would claim the same rows, so choose by id: {listed}")


def _objects(other: LoadedWorkload, claims: Claims, fleet: Controls) -> bool:
    """Whether the other workload uses a size that these claims have a winner for, or withholds that winner."""
    series = other.policy.evidence.get(claims.collective)
    for verdict in claims.verdicts:
        if verdict.winner is None:
            continue
        octave = series.octaves.get(verdict.span.octave) if series else None
        if series and octave and any(series.sites[size_bytes].known() for size_bytes in octave.sites):
            return True
        context = Context(claims.collective, verdict.span.site.size_bytes, (Action.DEFAULT, verdict.winner))
        if verdict.winner not in apply_controls(context, other.record.controls, fleet).context.mask:
            return True
    return False


def _launch_choices(found: Sequence[Claims], controls: Sequence[Controls]) -> list[LaunchChoice]:
    """The variables govern every communicator and datatype with no fallback, so only pairs that are safe everywhere
    will do. They also turn LL128 off for all collectives, so none that might be using it may go without a choice."""
    choices = []
    for collective in Collective:
        alike = [claims for claims in found if claims.collective is collective]
        verdicts = [verdict for claims in alike for verdict in claims.verdicts]
        rules = [rule for each in controls for rule in each.bans + each.failed]
        withheld = {rule.action for rule in rules if rule.collective in (None, collective)}
        safe = set(mask_of(collective)).intersection(*(verdict.usable for verdict in verdicts)) - withheld

        options = [_everywhere(alike, action) for action in sorted(safe)] if verdicts else []
        proven = [option for option in options if option and option.gain.low > LEAST_GAIN]
        if proven:
            choices.append(max(proven, key=lambda option: option.gain.estimate))
        elif any(_may_use_ll128(verdict) for verdict in verdicts):
            return []
    return choices


def _everywhere(alike: Sequence[Claims], action: Action) -> LaunchChoice | None:
    """None unless the action has been compared with `default` at every size in use."""
    shares = []
    for claims in alike:
        for site in claims.series.sites.values():
            advantage = claims.proof.advantage(site, action)
            if advantage:
                shares.append(gains.share(claims.series, site, advantage))
            elif site.known():
                return None
    return LaunchChoice(alike[0].collective, action, gains.gain(shares))


def _may_use_ll128(verdict: Verdict) -> bool:
    site = verdict.span.site
    seen = site.offered.mask if site.offered else site.present.cells
    return any(action.protocol is Protocol.LL128 for action in seen)
