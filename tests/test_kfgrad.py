import sys

import keras
import numpy as np
import pytest
import subjects
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given
from hypothesis import strategies as st
from oracle import per_example

import tfprobopt
from tfprobopt.filters import full_covariance_update
from tfprobopt.filters import gradient as kfgrad
from tfprobopt.linesearch.directions import DIRECTIONS, base

seeds = st.integers(0, 10**6)
tfd = tfp.distributions


def covariance(random, size=3):
    root = random.normal(size=(size, size))
    return root @ root.T + 0.1 * np.eye(size)


def test_the_full_filter_matches_tensorflow_probability():
    random = np.random.default_rng(0)
    prior, noise, diffusion = (covariance(random) for _ in range(3))
    observations = random.normal(size=(8, 3))

    def normal(matrix):
        return tfd.MultivariateNormalTriL(np.zeros(3), np.linalg.cholesky(matrix))

    eye = tf.linalg.LinearOperatorIdentity(3, dtype=tf.float64)
    model = tfd.LinearGaussianStateSpaceModel(
        8, eye, normal(0.4 * diffusion), eye, normal(noise), normal(prior + 0.4 * diffusion)
    )
    expected = model.forward_filter(observations)
    belief = np.zeros(3), prior
    for y, mean, spread in zip(observations, expected.filtered_means, expected.filtered_covs):
        belief = full_covariance_update(*belief, y, noise, diffusion, 0.4)
        np.testing.assert_allclose(belief[0], mean, atol=1e-9)
        np.testing.assert_allclose(belief[1], spread, atol=1e-9)


def observe(belief, y, noise, distance, first=False):
    arguments = [tf.constant(y)], [tf.constant(noise)], tf.constant(distance, tf.float64)
    return kfgrad.observe(belief, *arguments, tf.constant(first), scalar=False)[0]


@given(seeds)
def test_the_diagonal_filter_is_the_full_one_on_diagonal_matrices(seed):
    random = np.random.default_rng(seed)
    mean, y = random.normal(size=(2, 3))
    variance, noise, diffusion = random.uniform(0.1, 2, (3, 3))
    belief = kfgrad.Belief(*([tf.constant(part)] for part in (mean, variance, noise, diffusion)))
    found = observe(belief, y, noise, 0.3)
    expected = full_covariance_update(
        mean, np.diag(variance), y, np.diag(noise), np.diag(diffusion), 0.3
    )
    np.testing.assert_allclose(found.mean[0], expected[0])
    np.testing.assert_allclose(np.diag(found.variance[0]), expected[1], atol=1e-12)


@given(seeds, st.floats(0.05, 0.95))
def test_lemmas_1_and_2_a_constant_gain_is_adams_numerator_and_momentum(seed, beta):
    gradients = np.random.default_rng(seed).normal(size=(6, 2)).astype("float32")
    weights = [keras.Variable(np.zeros(2, "float32")) for _ in range(2)]
    adam, momentum = keras.optimizers.Adam(beta_1=beta), keras.optimizers.SGD(0.1, momentum=beta)
    mean, position = tf.zeros(2), 0
    for gradient in gradients:
        adam.apply([tf.constant(gradient)], weights[:1])
        momentum.apply([tf.constant(gradient)], weights[1:])
        mean = kfgrad.correct(mean, gradient, 1 - beta)
        position -= 0.1 / (1 - beta) * mean
        np.testing.assert_allclose(mean, adam.variables[2], atol=1e-6)
        np.testing.assert_allclose(position, weights[1], atol=1e-5)


@given(seeds)
def test_lemma_3_without_noise_the_mean_is_the_gradient(seed):
    gradients = np.random.default_rng(seed).normal(size=(5, 3))
    belief = kfgrad.Belief(*[[tf.zeros(3, tf.float64)]] * 4)
    belief = observe(belief, gradients[0], np.zeros(3), 0.0, first=True)
    for distance, gradient in enumerate(gradients[1:]):
        belief = observe(belief, gradient, np.zeros(3), float(distance))
        np.testing.assert_array_equal(belief.mean[0], gradient)


@pytest.mark.parametrize("seed", range(3))
def test_the_filter_beats_its_observations(seed):
    random = np.random.default_rng(seed)
    truths = np.cumsum(0.1 * random.normal(size=(200, 50)), 0)
    belief, errors = kfgrad.Belief(*[[tf.zeros(50, tf.float64)]] * 4), []
    for index, truth in enumerate(truths):
        belief = observe(belief, truth + random.normal(size=50), np.ones(50), 1.0, index == 0)
        errors.append(np.mean((belief.mean[0] - truth) ** 2))
    assert np.mean(errors[100:]) < 0.4


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("covariance", ["scalar", "diagonal"])
def test_the_optimizer_follows_the_algorithm(covariance):
    random = np.random.default_rng(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "tanh")])
    model.compile(tfprobopt.KFGrad(0.3, covariance), "mse")
    pool = np.mean if covariance == "scalar" else np.asarray

    def flat(arrays):
        return np.concatenate([np.ravel(array) for array in arrays])

    mean = None
    for _ in range(6):
        x, y = random.normal(size=(5, 3)), random.normal(size=(5, 2))
        samples = np.concatenate([g.reshape(5, -1) for g in per_example(model, x, y)[1]], 1)
        gradient, measured = samples.mean(0), pool(samples.var(0, ddof=1) / 5)
        if mean is None:
            gain, mean, variance, noise, diffusion = (
                0.05,
                0.05 * gradient,
                measured,
                measured,
                100 * measured,
            )
        else:
            distance, noise = 0.3 * np.linalg.norm(mean), 0.95 * noise + 0.05 * measured
            prior = variance + distance * np.maximum(diffusion, 0)
            gain = prior / (prior + noise)
            diffusion = (
                0.95 * diffusion
                + 0.05 * (pool((gradient - mean) ** 2) - variance - noise) / distance
            )
            mean, variance = mean + gain * (gradient - mean), (1 - gain) * prior
        expected = flat(model.get_weights()) - 0.3 * mean
        history = model.fit(x, y, verbose=0).history
        np.testing.assert_allclose(flat(model.get_weights()), expected, atol=1e-9)
        assert history["kalman_gain"] == pytest.approx([np.mean(gain)])

    posterior = model.optimizer.gradient_posterior()
    assert all(isinstance(part, tfd.Normal) for part in posterior)
    np.testing.assert_allclose(flat(part.mean() for part in posterior), mean)
    np.testing.assert_allclose(flat(part.variance() for part in posterior), variance)


def test_posteriors_say_what_they_need(monkeypatch):
    with pytest.raises(ValueError, match="Train with it first"):
        tfprobopt.KFGrad().gradient_posterior()
    monkeypatch.setitem(sys.modules, "tensorflow_probability", None)
    with pytest.raises(ImportError, match="pip install"):
        tfprobopt.AdaBayes().weight_posterior()


@pytest.mark.parametrize("gradient, filtered", [([1.0, 2.0], True), ([-1.0, 2.0], False)])
def test_the_search_takes_the_filtered_gradient_only_if_it_descends(gradient, filtered):
    small, large, (count,) = ([tf.constant(value, tf.float64)] for value in (0.01, 1.0, 3.0))
    slots = kfgrad.Belief([tf.constant([1.0, 0.0])], small, large, small)
    inputs = base.Inputs([tf.constant(gradient)], [tf.ones(2)], lambda: [tf.zeros(2)], count)
    direction, belief = DIRECTIONS["kfgrad"].update(slots, inputs)
    np.testing.assert_allclose(belief.mean[0], [1, 0], atol=0.03)
    np.testing.assert_array_equal(direction[0], belief.mean[0] if filtered else gradient)


def test_the_search_along_the_filtered_gradient_trains_and_resumes(tmp_path):
    subject = subjects.Subject(lambda: tfprobopt.ProbLineSearch(direction="kfgrad"))
    model = subject.model()
    first = subject.fit(model)["loss"][0]
    model.save(tmp_path / "model.keras")
    history = subject.fit(model, epochs=10)
    assert history["loss"][-1] < 0.3 * first
    assert subject.fit(keras.models.load_model(tmp_path / "model.keras"), epochs=10) == history
