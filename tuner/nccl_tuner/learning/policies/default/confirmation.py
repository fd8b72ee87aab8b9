"""Whether a leader is worth comparing with `default` again, for no other reason than to prove it."""

from nccl_tuner.learning.evidence.proof import LEAST_COMPARISONS, LEAST_GAIN, Proof
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import COMPARISONS_KEPT, Site
from nccl_tuner.learning.policies.default.actor import Actor
from nccl_tuner.vocabulary import Action

LEAST_WORTH = 0.02  # A smaller gain is not worth proving.
DEVIATIONS = 5.0  # About the margin of the proof after one comparison, in deviations of a time.
SHOWN_SHARE = 0.35  # The share of a gain that the low end of its interval should show.
FIRST_COST_SHARE = 0.03  # On decisions, the first few comparisons may cost this share of a site's time so far,
COST_SHARE = 0.006  # and more of them this share.
SETTLING_ROUNDS = 100.0  # A regime that follows a change may not last, so on decisions it is given this long first.


def worth_proving(proof: Proof, site: Site, actor: Actor, leader: Action) -> bool:
    """Until much of its gain is proven, or no more comparisons can be kept."""
    made = len(site.present.comparisons.get(leader, ()))
    if actor.lead_over_default(leader) < LEAST_WORTH or made >= COMPARISONS_KEPT:
        return False
    # A proof takes time, and stays much the same until `default` has run again.
    standing = (leader, site.tally(Action.DEFAULT).rewards)
    if standing == actor.proven:
        return False
    advantage = proof.advantage(site, leader)
    if advantage and advantage.low > max(LEAST_GAIN, SHOWN_SHARE * advantage.estimate):
        actor.proven = standing
        return False
    return True


def worth_comparing(proof: Proof, site: Site, actor: Actor, leader: Action) -> bool:
    """On decisions, where each comparison runs the job's own data on the slower choice."""
    series = proof.series
    age = series.now if series.returned else series.now - series.changed
    if leader is Action.DEFAULT or (series.changes and age < min(SETTLING_ROUNDS, series.changed)):
        return False
    # Where rewards are lost or out of order, runs of `default` may never make a comparison. They cost the same.
    made = max(len(site.present.comparisons.get(leader, ())), actor.confirmations // 2)
    # A job that starts from an import has nothing else to pay for, so it is in no more hurry than a noisy one.
    share = COST_SHARE if made > LEAST_COMPARISONS or _was_taught(site) else FIRST_COST_SHARE
    if (made + 1) * actor.lead_over_default(leader) > share * min(age, series.now - site.born):
        return False
    provable = comparisons_needed(series, site, actor, leader) < COMPARISONS_KEPT
    return provable and worth_proving(proof, site, actor, leader)


def comparisons_needed(series: Series, site: Site, actor: Actor, leader: Action) -> float:
    """Roughly, to prove the leader, if its gain is what the critic believes."""
    return series.noise_in(site) * (DEVIATIONS / max(actor.lead_over_default(leader), LEAST_WORTH)) ** 2


def _was_taught(site: Site) -> bool:
    return any(cell.imported for regime in (site.present, site.former) for cell in regime.cells.values())
