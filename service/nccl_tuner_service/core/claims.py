"""What is proven of a workload, and which of that its jobs and operators leave open."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from nccl_tuner.context import Context
from nccl_tuner.learning.evidence.proof import Advantage, Proof
from nccl_tuner.learning.evidence.spans import Span, spans
from nccl_tuner.vocabulary import Action, Collective, Mask, mask_from
from nccl_tuner_service.controls import Controls, Rule, Ruling, apply_controls
from nccl_tuner_service.core.loading import LoadedWorkload


class Verdict(NamedTuple):
    span: Span
    proven: dict[Action, Advantage]
    """The fastest first."""
    ruling: Ruling
    """What the controls make of the actions that were offered there."""

    @property
    def usable(self) -> Mask:
        return mask_from((self.ruling.action,)) if self.ruling.action else self.ruling.context.mask

    @property
    def winner(self) -> Action | None:
        return next((action for action in self.proven if action in self.usable), None)


class Claims:
    """For one collective of one workload."""

    def __init__(self, loaded: LoadedWorkload, collective: Collective, fleet: Controls) -> None:
        self.record = loaded.record
        self.collective = collective
        self.series = loaded.policy.evidence[collective]
        self.proof = Proof(self.series)
        self._fleet = fleet

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """In order of size."""
        verdicts = []
        for span in spans(self.series):
            context = Context(self.collective, span.site.size_bytes, span.offered)
            ruling = apply_controls(context, self.record.controls, self._fleet)
            verdicts.append(Verdict(span, self.proof.proven(span.site), ruling))
        return verdicts


def claims_of(loaded: LoadedWorkload, fleet: Controls) -> list[Claims]:
    return [Claims(loaded, collective, fleet) for collective in Collective if collective in loaded.policy.evidence]


def proven_leaders(loaded: LoadedWorkload, fleet: Controls) -> Iterator[Rule]:
    """What a freeze keeps to. A rule covers a whole octave, so its action must be proven at every size there."""
    for claims in claims_of(loaded, fleet):
        for octave, group in groupby(claims.verdicts, key=lambda verdict: verdict.span.octave):
            verdicts = list(group)
            for action in verdicts[0].proven:
                if all(action in verdict.proven and action in verdict.ruling.context.mask for verdict in verdicts):
                    yield Rule(action=action, collective=claims.collective, size_bytes=2**octave)
                    break
