import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydantic import ValidationError

from nccl_tuner.learning.policies.textbook import GradientBandit, TextbookSettings

vectors = arrays(float, 5, elements=st.floats(-5, 5))
masks = arrays(bool, 5).filter(np.any)


@pytest.mark.parametrize(
    ("step_size", "baseline", "share"), [(0.1, "mean", 86), (0.4, "mean", 74), (0.1, "none", 50), (0.4, "none", 28)]
)
def test_the_ten_armed_testbed_gives_figure_2_5(step_size, baseline, share):
    rng, runs = np.random.default_rng(0), 2000
    settings = TextbookSettings(step_size=step_size, baseline=baseline)
    values, bandit, optimal = rng.normal(4, 1, (runs, 10)), GradientBandit(np.zeros((runs, 10))), []
    for _ in range(1000):
        actions = (bandit.probabilities(settings).cumsum(axis=1) > rng.random((runs, 1))).argmax(axis=1)
        bandit.update(settings, actions, rng.normal(values[np.arange(runs), actions]))
        optimal.append(np.mean(actions == values.argmax(axis=1)))
    assert 100 * np.mean(optimal[-20:]) == pytest.approx(share, abs=3)


@given(vectors, vectors, masks, st.floats(-100, 100), st.floats(0.5, 4))
def test_the_expected_update_is_the_gradient_for_any_constant_baseline(preferences, values, allowed, b, tau):
    settings = TextbookSettings(step_size=1, baseline="constant", baseline_value=b, temperature=tau)

    def chances(at):
        return GradientBandit(at).probabilities(settings, allowed)

    expected = np.zeros(5)
    for action in np.flatnonzero(allowed):
        bandit = GradientBandit(preferences.copy())
        bandit.update(settings, action, values[action], allowed)
        expected += chances(preferences)[action] * (bandit.preferences - preferences)
    gradient = [(chances(preferences + d) - chances(preferences - d)) @ values / 2e-5 for d in 1e-5 * np.eye(5)]
    assert expected == pytest.approx(tau * np.array(gradient), abs=1e-6)


@given(vectors, st.floats(-1e6, 1e6))
def test_shifting_all_preferences_changes_nothing(preferences, shift):
    settings = TextbookSettings(baseline="none")
    plain, shifted = GradientBandit(preferences.copy()), GradientBandit(preferences + shift)
    for bandit in (plain, shifted):
        bandit.update(settings, 2, 3.0)
    assert shifted.probabilities(settings) == pytest.approx(plain.probabilities(settings), abs=1e-8)


@given(arrays(float, 5, elements=st.floats(allow_nan=False, allow_infinity=False)), masks, st.floats(1e-6, 1e6))
def test_extreme_preferences_give_a_distribution_over_the_mask(preferences, allowed, tau):
    chances = GradientBandit(preferences).probabilities(TextbookSettings(temperature=tau), allowed)
    assert chances.sum() == pytest.approx(1)
    assert not chances[~allowed].any()


@pytest.mark.parametrize(
    ("settings", "baseline"),
    [
        ({"baseline": "mean"}, 5),
        ({"baseline": "exponential", "baseline_step": 0.25}, 3.5),
        ({"baseline": "constant", "baseline_value": 7}, 7),
        ({"baseline": "none"}, 0),
    ],
)
def test_the_baseline_moves_before_the_preferences(settings, baseline):
    settings, bandit = TextbookSettings(**settings), GradientBandit(np.zeros(2))
    bandit.update(settings, 0, 2.0)
    bandit.preferences[:] = 0
    bandit.update(settings, 0, 8.0)
    assert bandit.preferences == pytest.approx(0.1 * (8 - baseline) * np.array([0.5, -0.5]))


def test_a_decaying_step_follows_robbins_monro():
    bandit = GradientBandit(np.zeros(2), steps=15)
    bandit.update(TextbookSettings(step_size=1, decay=0.75, baseline="none"), 0, 1.0)
    assert bandit.preferences[0] == pytest.approx(0.5 / 8)
    with pytest.raises(ValidationError, match="Robbins"):
        TextbookSettings(decay=0.5)
