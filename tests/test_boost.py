"""Each tensor's boost, on slopes that are made up and on a network that is mostly noise."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from test_surrogate import scalar

import tfprobopt
from tfprobopt.linesearch.default import boost

CONSTANTS = tfprobopt.ProbLineSearchRMSprop().method.constants
observe = tf.function(lambda *arguments: boost.observe(CONSTANTS, *arguments))


def boosts(slopes, descents=None):
    """Returns each step's factors, for rows of slopes."""
    state, found = boost.init(slopes.shape[1]), []
    for row, descent in zip(slopes, np.ones(len(slopes)) if descents is None else descents):
        state = observe(state, tf.constant(row), scalar(descent))
        found.append(boost.factors(state, scalar(np.inf)).numpy())
    return np.array(found)


@pytest.mark.parametrize("correlated", [False, True])
def test_spread_noise_is_boosted_to_equal_shares_of_the_wanted_slope(correlated):
    sizes = np.geomspace(0.0015, 0.003, 8) * (1 if correlated else 3)
    slopes = sizes * np.random.default_rng(0).normal(size=(300, 1 if correlated else 8))
    boosted = (boosts(slopes)[:-1] * slopes[1:])[100:] / (0.1 + 12 / np.arange(130, 329))[:, None]
    assert boosted.sum(1).std() == pytest.approx(1, rel=0.5)  # chance agreement adds some
    assert boosted.std(0).max() < 1.4 * boosted.std(0).min()


def test_noise_that_only_whitening_has_spread_earns_no_boost():
    slopes = np.tile([[0.015], [-0.015]], (10, 4))  # R is 278
    constants, state = tfprobopt.ProbLineSearchSOAP().method.constants, boost.init(4)
    for row in slopes:
        state = boost.observe(constants, state, tf.constant(row), scalar(1))
    assert boost.factors(state, scalar(np.inf)).numpy().max() < 1.2 < 3 < boosts(slopes)[-1].min()


def test_where_the_noise_is_sharp_only_a_tensor_that_agrees_is_boosted():
    slopes = np.random.default_rng(0).normal(size=(200, 3)) * [0.4, 1e-3, 1e-3] + [0, 0, 2e-3]
    found = boosts(slopes)
    assert np.median(found[:, :2], 0).max() < 1.3
    assert found[20, 2] > 4 and found[-1, 2] > 20


@given(st.integers(0, 10**6), st.floats(0, 30))
def test_any_slopes_give_factors_within_the_range(seed, decades):
    random = np.random.default_rng(seed)
    values = 10 ** random.uniform(-decades, decades, (12, 4)) * random.integers(-1, 2, (12, 4))
    found = boosts(values[:, :3], values[:, 3])
    assert np.all((found >= 1) & (found < 30.001))


def test_a_deep_normalized_network_finds_its_scale_as_soon_as_adam():
    """Its gradients are mostly noise in many directions, as a pretrained ResNet's on new data."""
    random = np.random.default_rng(0)
    y = random.integers(8, size=2400)
    x = 0.7 * random.normal(size=(8, 32))[y] + random.normal(size=(len(y), 32))

    def test_loss(optimizer):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((32,))])
        for _ in range(11):
            model.add(keras.layers.Dense(128, use_bias=False))
            model.add(keras.layers.BatchNormalization(momentum=0.8))
            model.add(keras.layers.ReLU())
        model.add(keras.layers.Dense(8, "softmax"))
        model.compile(optimizer, "sparse_categorical_crossentropy")
        model.fit(x[:1920], y[:1920], 32, shuffle=False, verbose=0)
        return model.evaluate(x[1920:], y[1920:], verbose=0)

    assert test_loss(tfprobopt.ProbLineSearchRMSprop()) < 1.15 * test_loss(keras.optimizers.Adam())


def test_a_few_small_slopes_earn_no_leap():
    found = boosts(np.tile([[1e-4], [-1e-4]], (12, 4))).max(1)
    assert found[4] < 2.5 and np.max(found[1:] / found[:-1]) < 1.5 and found[-1] > 25
