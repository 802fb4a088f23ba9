"""AdaBayes against its equations in the paper's units, and against its limits."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfprobopt

pytestmark = pytest.mark.usefixtures("float64")
SIZE = 4
GRADIENTS = np.random.default_rng(0).normal(size=(12, 3))


def train(optimizer, gradients=GRADIENTS):
    """Returns the weights after a step on each of the given mean gradients, from ones."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile(optimizer, lambda _, output: output)
    x = np.repeat(gradients, SIZE, 0)
    model.fit(x, x[:, :1], batch_size=SIZE, shuffle=False, verbose=0)
    return model.get_weights()[0][:, 0]


def debiased(values, decay):
    mean = 0
    for step, value in enumerate(values, 1):
        mean = decay * mean + (1 - decay) * value
        yield mean / (1 - decay**step)


@pytest.mark.parametrize("fixed_point", [False, True])
def test_follows_the_equations_under_a_schedule(fixed_point):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.03, 1, 0.9)
    optimizer = (tfprobopt.AdaBayesFP if fixed_point else tfprobopt.AdaBayes)(
        schedule, 0.2, weight_decay=0.5
    )
    summed = SIZE * GRADIENTS
    weights, variance = np.ones(3), 0.2 / SIZE
    for step, (g, m, v) in enumerate(
        zip(summed, debiased(summed, 0.9), debiased(summed**2, 0.999))
    ):
        eta, prior = 0.03 * 0.9**step, 0.2 * 0.9**step / SIZE
        if fixed_point:
            variance = 1 / (1 / (2 * prior) + np.sqrt(1 / (4 * prior**2) + (v + 1e-8) / eta**2))
        else:
            variance += (prior - variance) * (1 - np.exp(-(eta**2) / prior))
            variance /= 1 + variance * g**2
        weights = (1 - 0.5 * eta) * (weights - variance * m)
    np.testing.assert_allclose(train(optimizer), weights, atol=1e-7)

    (posterior,) = optimizer.weight_posterior()
    np.testing.assert_allclose(posterior.mean()[:, 0], weights, atol=1e-7)
    # The fixed point is that of the coming step, whose rate is 10% lower.
    np.testing.assert_allclose(posterior.variance()[:, 0], variance * 0.9**fixed_point, rtol=1e-5)


@pytest.mark.parametrize(
    "kind, rate, scale",
    [
        (tfprobopt.AdaBayesFP, 1e6, 1.0),
        (tfprobopt.AdaBayesFP, 0.001, 1e-8),
        (tfprobopt.AdaBayes, 0.001, 1e-6),
    ],
)
def test_the_sgd_limits(kind, rate, scale):
    options = {"epsilon": 0.0} if kind is tfprobopt.AdaBayesFP else {}
    found = train(kind(rate, 0.1, weight_decay=None, **options), scale * GRADIENTS)
    np.testing.assert_allclose((1 - found) / scale, 0.1 * sum(debiased(GRADIENTS, 0.9)), atol=1e-6)


def test_the_adamw_limit():
    found = train(tfprobopt.AdaBayesFP(0.01, 1e8, weight_decay=0.2, epsilon=0.0))
    weights, adam = keras.Variable(np.ones(3)), keras.optimizers.Adam(0.01, epsilon=0.0)
    for gradient in GRADIENTS:
        adam.apply([tf.constant(gradient)], [weights])
        weights.assign(weights * (1 - 0.01 * 0.2))  # the paper decays after the step
    np.testing.assert_allclose(found, weights, atol=1e-6)  # Keras's Adam has float32 constants


def test_without_diffusion_the_precision_adds_up_the_squared_gradients():
    optimizer = tfprobopt.AdaBayes(1e-9, 0.1, weight_decay=None)
    train(optimizer)
    precision = 1 / optimizer.weight_posterior()[0].variance()[:, 0]
    np.testing.assert_allclose(
        precision, SIZE / 0.1 + np.sum((SIZE * GRADIENTS) ** 2, 0), rtol=1e-6
    )


def test_the_sgd_rate_belongs_to_the_peak_of_a_warm_up():
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, 1000, warmup_target=0.002, warmup_steps=77
    )
    optimizer = tfprobopt.AdaBayes(schedule, sgd_learning_rate=0.1)
    assert optimizer.sgd_ratio == pytest.approx(50)
    assert np.isfinite(train(optimizer)).all()
