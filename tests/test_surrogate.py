"""The surrogate and its probabilities, against a Gaussian process built from first principles."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from tfprobopt.linesearch import surrogate
from tfprobopt.linesearch.backtracking import trials
from tfprobopt.linesearch.wolfe import Conditions, first_trial_decrease, wolfe_probability

seeds = st.integers(0, 10**6)


def scalar(value):
    return tf.constant(value, tf.float64)


def white_noise_covariance(a, b):
    """Entries are (position, order); value and slope are integrals of one white noise."""
    (s, p), (t, q) = a, b
    return integrate.quad(lambda u: (s - u) ** (1 - p) * (t - u) ** (1 - q), -10, min(s, t))[0]


def oracle(observed, data, noise, queries):
    def gram(rows, columns):
        return np.array([[white_noise_covariance(a, b) for b in columns] for a in rows])

    gain = np.linalg.solve(gram(observed, observed) + np.diag(noise), gram(observed, queries)).T
    return gain @ data, gram(queries, queries) - gain @ gram(observed, queries)


def random_line(seed):
    """Returns a surrogate, and the oracle's belief as a function of positions."""
    random = np.random.default_rng(seed)
    count = random.integers(1, 5)
    noises = 10 ** random.uniform(-3, 0, 2)
    positions, values, slopes = random.uniform(0.1, 4, count), *random.normal(size=(2, count))
    observations = trials.begin(*map(scalar, noises)).observations
    for row in zip(positions, values, slopes):
        observations = observations.append(*map(scalar, row))

    def entries(points):
        return [(point, order) for order in (0, 1) for point in points]

    data, noise = np.r_[0, values, -1, slopes], np.repeat(noises, count + 1)
    return surrogate.condition(observations), lambda points: oracle(
        entries([0, *positions]), data, noise, entries(points)
    )


@given(seeds)
def test_posterior(seed):
    fitted, belief = random_line(seed)
    points = [0.0, 0.7, 2.0, 6.0]
    for found, expected in zip(surrogate.predict(fitted, scalar(points)), belief(points)):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@given(seeds)
def test_cubic_minima_are_the_means_local_minima(seed):
    fitted, _ = random_line(seed)
    grid = np.linspace(0, np.max(fitted.observations.positions), 4001)
    mean = surrogate.predict(fitted, scalar(grid[:, None]))[0].numpy()
    expected = grid[1:][(mean[:-1, 1] < 0) & (mean[1:, 1] >= 0)]
    minima, found = surrogate.cubic_minima(fitted)
    np.testing.assert_allclose(minima[found], expected, atol=2e-3)


@given(st.floats(-3, 3), st.floats(0.01, 4), st.floats(-3, 3))
def test_expected_improvement(mean, variance, best):
    belief = stats.norm(mean, np.sqrt(variance))
    low, high = belief.ppf([1e-14, 1 - 1e-14])
    expected, _ = integrate.quad(
        lambda f: (best - f) * belief.pdf(f), low, np.clip(best, low, high)
    )
    found = surrogate.expected_improvement(*map(scalar, (mean, variance, best)))
    assert float(found) == pytest.approx(expected, abs=1e-7)


@given(seeds, st.floats(0.2, 5), st.sampled_from([0.5, None]), st.floats(0, 1))
def test_wolfe_probability_matches_sampling(seed, t, c2, slack):
    fitted, belief = random_line(seed)
    mean, covariance = belief([0, t])
    start, end, start_slope, slope = (
        np.random.default_rng(0).multivariate_normal(mean, covariance, 100_000).T
    )
    decrease = end <= start + 0.05 * t * start_slope + slack
    curvature = slope - 0.5 * start_slope
    limit = abs(mean[2]) + 2 * np.sqrt(covariance[2, 2])

    found = wolfe_probability(fitted, scalar(t), Conditions(0.05, c2, 0.3, slack))
    assert float(found.decrease) == pytest.approx(decrease.mean(), abs=0.008)
    both = decrease & (curvature >= 0) & (curvature <= limit) if c2 else decrease
    assert float(found.both) == pytest.approx(both.mean(), abs=0.008)


def test_a_broken_surrogate_accepts_nothing():
    observations = trials.begin(scalar(np.inf), scalar(np.nan)).observations
    found = wolfe_probability(
        surrogate.condition(observations), scalar(1.0), Conditions(0.05, 0.5, 0.3)
    )
    assert list(map(float, found)) == [0, 0]


@given(st.floats(-3, 3), st.floats(-3, 3), st.floats(-12, 4), st.floats(-12, 1), st.floats(0, 1))
def test_the_first_trials_chance_of_a_decrease(value, slope, value_noise, slope_noise, slack):
    ends, data = [(0, 0), (1, 0), (0, 1), (1, 1)], np.array([0, value, -1, slope])
    noise = 10.0 ** np.array([value_noise, slope_noise])
    mean, covariance = oracle(ends, data, np.repeat(noise, 2), ends)
    decrease = np.array([1, -1, 0.05, 0])
    deviation = np.sqrt(max(decrease @ covariance @ decrease, 1e-30))
    parts = np.array([0.0, 1]), data[:2], data[2:], 2, *noise
    conditions = Conditions(0.05, None, None, tf.constant(slack, tf.float64))
    found = first_trial_decrease(surrogate.Observations(*map(tf.constant, parts)), conditions)
    # Without noise, a margin of zero is decided by rounding.
    bounds = stats.norm.cdf((decrease @ mean + slack + np.array([-1e-6, 1e-6])) / deviation)
    assert bounds[0] - 1e-3 <= found <= bounds[1] + 1e-3
