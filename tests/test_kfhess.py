"""The Hessian filters against a brute-force Kalman filter on the full state."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import tfprobopt
from tfprobopt.filters import hessian, kronecker, limited
from tfprobopt.filters.hessian import Observation
from tfprobopt.filters.newton import NewtonFilter

seeds = st.integers(0, 10**6)


def tensors(kind, *parts):
    return kind(*(tf.constant(part, tf.float64) for part in parts))


def positive(random, size):
    root = random.normal(size=(size, size))
    return root @ root.T + np.eye(size)


def symmetric_kronecker(matrix):
    product = np.einsum("ik,jl->ijkl", matrix, matrix)
    return ((product + product.transpose(0, 1, 3, 2)) / 2).reshape(matrix.size, -1)


def brute_force(mean, covariance, intensity, gradient, step, noise):
    """Filters the state [gradient, Hessian], in which the Hessian is a Wiener process."""
    size, length = len(step), np.linalg.norm(step)
    along = np.kron(np.eye(size), step / length)
    drift = np.block([[np.zeros((size, size)), along], [np.zeros((size**2, size + size**2))]])
    # Van Loan's discretisation of the stochastic differential equation.
    diffusion = linalg.block_diag(np.zeros((size, size)), intensity)
    blocks = linalg.expm(length * np.block([[-drift, diffusion], [0 * drift, drift.T]]))
    transition = blocks[len(drift) :, len(drift) :].T
    mean = transition @ mean
    covariance = transition @ (covariance @ transition.T + blocks[: len(drift), len(drift) :])
    gain = covariance[:, :size] @ np.linalg.inv(covariance[:size, :size] + noise * np.eye(size))
    return mean + gain @ (gradient - mean[:size]), covariance - gain @ covariance[:size]


@given(seeds, st.sampled_from([0.0, 0.3]))
def test_the_symmetric_filter(seed, noise):
    random = np.random.default_rng(seed)
    mean, gradient, step = random.normal(size=(3, 3))
    curvature, spread, factor = (positive(random, 3) for _ in range(3))
    belief = tensors(hessian.SymmetricBelief, mean, curvature, 0.7, spread, factor)
    found, _ = hessian.symmetric_update(belief, tensors(Observation, gradient, step, noise))

    prior = linalg.block_diag(spread, symmetric_kronecker(factor))
    intensity = symmetric_kronecker(0.7 * np.eye(3))
    state, covariance = brute_force(
        np.r_[mean, curvature.ravel()], prior, intensity, gradient, step, noise
    )
    np.testing.assert_allclose(np.r_[found.gradient, np.ravel(found.hessian)], state, atol=1e-9)
    np.testing.assert_allclose(found.covariance, covariance[:3, :3], atol=1e-9)
    error = symmetric_kronecker(found.factor.numpy()) - covariance[3:, 3:]
    assert np.linalg.norm(error) < 0.5 * np.linalg.norm(covariance[3:, 3:])


@given(seeds)
def test_the_nonsymmetric_filter_is_exact_over_many_steps(seed):
    random = np.random.default_rng(seed)
    belief = hessian.row_prior(
        *(tf.constant(p, tf.float64) for p in (random.normal(size=3), 2.0, 0.2))
    )
    state = np.r_[belief.gradient, np.ravel(belief.hessian)]
    covariance = linalg.block_diag(0.2 * np.eye(3), np.zeros((9, 9)))
    for gradient, step in random.normal(size=(6, 2, 3)):
        belief, _ = hessian.row_update(belief, tensors(Observation, gradient, step, 0.2))
        state, covariance = brute_force(state, covariance, np.eye(9), gradient, step, 0.2)
        np.testing.assert_allclose(
            np.r_[belief.gradient, np.ravel(belief.hessian)], state, atol=1e-8
        )


@given(seeds)
def test_lemma_4_broyden_and_psb(seed):
    random = np.random.default_rng(seed)
    (mean, gradient, s), old, eye = random.normal(size=(3, 4)), positive(random, 4), np.eye(4)
    observation, r = tensors(Observation, gradient, s, 0.0), gradient - mean - old @ s

    broyden, _ = hessian.row_update(
        tensors(hessian.RowBelief, mean, old, 0, 0, 0 * s, eye), observation
    )
    np.testing.assert_allclose(broyden.hessian, old + np.outer(r, s) / (s @ s), atol=1e-9)
    psb, _ = hessian.symmetric_update(
        tensors(hessian.SymmetricBelief, mean, old, 0, 0 * eye, eye), observation
    )
    change = (np.outer(r, s) + np.outer(s, r)) / (s @ s) - (r @ s) * np.outer(s, s) / (s @ s) ** 2
    np.testing.assert_allclose(psb.hessian, old + change, atol=1e-9)
    np.testing.assert_allclose(psb.factor, eye - np.outer(s, s) / (s @ s), atol=1e-6)


@given(seeds)
def test_the_nearest_factor_is_the_leading_eigenvector(seed):
    random = np.random.default_rng(seed)
    main, left, right = positive(random, 3), positive(random, 3) / 10, positive(random, 3) / 10
    pairs = [(tf.constant(a), tf.constant(b)) for a, b in [(main, main), (-left, right)]]
    rearranged = np.outer(main, main) - (np.outer(left, right) + np.outer(right, left)) / 2
    values, vectors = np.linalg.eigh(rearranged)
    expected = np.sqrt(values[-1]) * vectors[:, -1].reshape(3, 3)
    found = kronecker.nearest_factor(pairs, tf.constant(main), tf.ones(3, tf.float64))
    np.testing.assert_allclose(found, expected * np.sign(np.trace(expected)), atol=1e-5)


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_limited_memory_equals_dense_until_something_is_dropped(noise):
    random = np.random.default_rng(0)
    start = [tf.constant(part, tf.float64) for part in (random.normal(size=15), 2.0, noise)]
    dense, small = hessian.symmetric_prior(*start), limited.prior(*start, size=7)
    for gradient, step in random.normal(size=(3, 2, 15)):
        observation = tensors(Observation, gradient, step, noise)
        dense, expected = hessian.symmetric_update(dense, observation)
        small, surprise = limited.update(small, observation)
        direction = limited.expand(small, hessian.newton_direction(small.inner, 0.0))
        np.testing.assert_allclose(direction, hessian.newton_direction(dense, 0.0), atol=1e-7)
        np.testing.assert_allclose(surprise, expected)


def test_limited_memory_is_linear_in_the_weights():
    def size(dimension):
        track = NewtonFilter("limited", 5, noisy=False).init(tf.zeros(dimension, tf.float64))
        return sum(map(np.size, tf.nest.flatten(track)))

    assert size(2 * 10**6) - size(10**6) == 5 * 10**6


@pytest.mark.parametrize("kind", ["dense", "nonsymmetric"])
def test_the_noisy_filter_learns_its_diffusion(kind):
    random, newton = np.random.default_rng(0), NewtonFilter(kind, 5, noisy=True)
    observe = tf.function(newton.observe)
    track = newton.init(tf.zeros(4, tf.float64))
    gradient, curvature = np.zeros(4), np.eye(4)
    for _ in range(600):
        step = random.normal(size=4)
        for _ in range(10):
            change = 20 * np.sqrt(np.linalg.norm(step) / 10) * random.normal(size=(4, 4))
            curvature += (change + change.T) / 2 if kind == "dense" else change
            gradient += curvature @ step / 10
        track, _ = observe(track, tensors(Observation, gradient + random.normal(size=4), step, 1.0))
    assert 12 < track.belief.diffusion < 28


def regression(dtype, width=8):
    random = np.random.default_rng(0)
    x = random.normal(size=(50, width)) * np.geomspace(1, 30, width)
    y = x @ random.normal(size=width) / 30 + random.normal(size=50)
    model = keras.Sequential(
        [keras.Input((width,), dtype=dtype), keras.layers.Dense(1, dtype=dtype)]
    )
    return model, x, y


@pytest.mark.parametrize(
    "kind, dtype",
    [
        ("limited", "float32"),
        ("limited", "float64"),
        ("dense", "float32"),
        ("nonsymmetric", "float32"),
    ],
)
def test_full_batch_solves_least_squares_and_stays_there(kind, dtype):
    model, x, y = regression(dtype)
    model.compile(
        tfprobopt.KFHess(full_batch=True, filter=kind), keras.losses.MeanSquaredError(dtype=dtype)
    )
    model.fit(np.tile(x, (300, 1)), np.tile(y, 300), batch_size=50, shuffle=False, verbose=0)
    model.fit(x, y, batch_size=50, epochs=3, shuffle=True, verbose=0)
    expected = np.linalg.lstsq(np.c_[x, np.ones(50)], y, rcond=None)[0]
    np.testing.assert_allclose(
        np.r_[model.get_weights()[0][:, 0], model.get_weights()[1]], expected, atol=3e-3
    )


def test_full_batch_refuses_noise():
    with pytest.raises(TypeError, match="full_batch"):
        tfprobopt.KFHess()
    model, x, y = regression("float32")
    before = model.get_weights()[0]
    model.compile(tfprobopt.KFHess(full_batch=True), "mse")
    with pytest.raises(ValueError, match="batches differ.*batch_size=len"):
        model.fit(x, y, batch_size=25, epochs=100, verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0], before)

    dropping = keras.Sequential([keras.layers.Dropout(0.1), model])
    dropping.compile(tfprobopt.KFHess(full_batch=True), "mse")
    with pytest.raises(ValueError, match="dropout"):
        dropping.fit(x, y, batch_size=50, verbose=0)


def test_dense_filters_refuse_large_models():
    model, _, _ = regression("float32", width=3000)
    with pytest.raises(ValueError, match='Use `filter="limited"`'):
        tfprobopt.KFHess(full_batch=True, filter="dense").build(model.trainable_weights)


@pytest.mark.parametrize("kind", ["limited", "dense", "nonsymmetric"])
def test_the_noisy_filter_trains_on_badly_scaled_data(kind):
    model, x, y = regression("float32")
    model.compile(tfprobopt.KFHess(full_batch=False, filter=kind), "mse")
    before = model.evaluate(x, y, verbose=0)
    model.fit(x, y, batch_size=10, epochs=40, verbose=0)
    assert model.evaluate(x, y, verbose=0) < 0.05 * before
