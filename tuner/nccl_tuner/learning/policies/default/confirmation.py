"""Whether a leader is worth comparing with `default` again, for no other reason than to prove it."""

from nccl_tuner.learning.evidence.proof import LEAST_COMPARISONS, LEAST_GAIN, Proof
from nccl_tuner.learning.evidence.site import COMPARISONS_KEPT, Site
from nccl_tuner.learning.policies.default.actor import Actor
from nccl_tuner.vocabulary import Action, Mask

LEAST_WORTH = 0.02  # A smaller gain is not worth proving.
COST_SHARE = 0.006  # Beyond the least number of comparisons, they may cost this share of a site's time.
SETTLING_ROUNDS = 100.0  # A regime that follows a change may not last, so it is given this long first.


def worth_proving(proof: Proof, site: Site, actor: Actor, mask: Mask, planning: bool) -> bool:
    leader = actor.leader(mask)
    believed = actor.values[leader.number] - actor.values[0]
    if leader is Action.DEFAULT or believed < LEAST_WORTH:
        return False
    series = proof.series
    age = series.now if series.returned else series.now - series.changed
    if not planning and series.changes and age < min(SETTLING_ROUNDS, series.changed):
        return False
    advantage = proof.advantage(site, leader)
    if advantage is None or advantage.comparisons < LEAST_COMPARISONS:
        return True
    if advantage.proven:
        return False
    margin = advantage.high - advantage.estimate
    needed = advantage.comparisons * (margin / (believed - LEAST_GAIN)) ** 2
    affordable = planning or len(site.present.comparisons[leader]) * believed < COST_SHARE * age
    return affordable and needed < COMPARISONS_KEPT
