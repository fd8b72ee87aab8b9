import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nccl_tuner.context import Context
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies.ppo import PpoPolicy, clipped_gradient
from nccl_tuner.vocabulary import Collective, mask_of


@given(arrays(float, 4, elements=st.floats(-2, 2)), st.floats(0.05, 1), st.floats(-2, 2), st.sampled_from([None, 0.2]))
def test_the_update_is_the_gradient_of_the_clipped_objective(logits, old, advantage, clip):
    def ratio(at):
        return np.exp(at[1]) / np.exp(at).sum() / old

    def objective(at):
        clipped = np.clip(ratio(at), 1 - clip, 1 + clip) if clip else ratio(at)
        return min(ratio(at) * advantage, clipped * advantage)

    assume(abs(abs(ratio(logits) - 1) - 0.2) > 1e-3)
    numerical = [(objective(logits + d) - objective(logits - d)) / 2e-6 for d in 1e-6 * np.eye(4)]
    taken = np.arange(4)[None] == 1
    gradient = clipped_gradient(logits[None], taken, np.array([old]), np.array([advantage]), clip)
    assert gradient[0] == pytest.approx(numerical, abs=1e-6)


def test_what_is_learned_at_one_size_carries_to_its_neighbour():
    policy, rng, mask = PpoPolicy(), np.random.default_rng(0), mask_of(Collective.ALLREDUCE)
    for _ in range(400):
        (choice,) = policy.decide([Context(Collective.ALLREDUCE, 2**24, mask)], rng)
        policy.learn([Observation(choice, 100.0 if choice.action == "tree/simple" else 200.0)])
    assert policy.probabilities(Context(Collective.ALLREDUCE, 2**25, mask))[mask.index("tree/simple")] > 0.8
