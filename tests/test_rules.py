"""Every rule, from one table of cases, against a loop over examples."""

import layer_cases
import numpy as np
import pytest
import tensorflow as tf
from oracle import assert_close, per_example

import tfprobopt
from tfprobopt.moments import terms
from tfprobopt.training.models import loss_is_summed

pytestmark = pytest.mark.usefixtures("float64")
CASES = layer_cases.cases()
EXACT = [name for name, case in CASES.items() if not case.fallback]
FALLBACK = [name for name, case in CASES.items() if case.fallback]


def expected_coverage(name, model):
    marks = CASES[name].fallback
    return [not any(mark in w.path for mark in marks) for w in model.trainable_weights]


def traced_statistics(model, x, y, direction, jit_compile=False):
    """As in `fit`: in a graph that does not know the batch size."""
    specs = [tf.TensorSpec([None, *array.shape[1:]], array.dtype) for array in (x, y)]

    @tf.function(input_signature=[*specs, tf.TensorSpec([], tf.int32)], jit_compile=jit_compile)
    def compute(x, y, seed):
        summed = loss_is_summed(model)
        with tfprobopt.Recording((x, y), model, summed=summed, seed=seed) as recording:
            with tf.GradientTape() as tape:
                loss = model.compute_loss(x, y, model(x, training=True))
            tape.gradient(loss, model.trainable_weights)
        found = recording.statistics(model.trainable_weights)
        return found.gradient_noise, found.slope_noise(direction), found.loss_noise, found.exact

    return lambda seed=0: compute(x, y, seed)


def random_direction(model):
    random = np.random.default_rng(2)
    return [tf.constant(random.normal(size=w.shape), w.dtype) for w in model.trainable_weights]


def slopes(gradients, direction):
    return sum(np.tensordot(g, d, d.ndim) for g, d in zip(gradients, map(np.array, direction)))


@pytest.mark.parametrize("name", CASES)
def test_gradient_statistics_match_a_loop(name):
    model, x, y = layer_cases.make(name)
    losses, gradients = per_example(model, x, y)
    found = tfprobopt.gradient_statistics(model, x, y)
    reduce = np.sum if loss_is_summed(model) else np.mean

    assert found.exact == expected_coverage(name, model)
    assert_close(found.loss, reduce(losses))
    assert_close(found.loss_variance, losses.var(ddof=1))
    for mean, variance, expected in zip(found.gradients, found.gradient_variances, gradients):
        assert_close(mean, reduce(expected, 0))
        assert_close(variance, expected.var(0, ddof=1))


def check_traced(name, size=layer_cases.BATCH, jit_compile=False):
    model, x, y = layer_cases.make(name, size)
    losses, gradients = per_example(model, x, y)
    direction = random_direction(model)
    noises, slope_noise, loss_noise, exact = traced_statistics(
        model, x, y, direction, jit_compile
    )()

    assert all(exact)
    assert_close(loss_noise * size, losses.var(ddof=1))
    assert_close(slope_noise * size, slopes(gradients, direction).var(ddof=1))
    for noise, expected in zip(noises, gradients):
        assert_close(noise * size, expected.var(0, ddof=1))


@pytest.mark.parametrize("name", EXACT)
def test_traced_moments_and_slopes_match_a_loop(name):
    check_traced(name)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", ["conv2d", "positions", "lstm"])
def test_chunks_that_do_not_divide_the_batch(name, jit_compile, monkeypatch):
    monkeypatch.setattr(terms, "_WORKSPACE", {"conv2d": 2500}.get(name, 120))
    check_traced(name, size=7, jit_compile=jit_compile)


@pytest.mark.parametrize("name", FALLBACK)
def test_fallback_is_unbiased(name):
    size, draws = 7, 1000
    model, x, y = layer_cases.make(name, size)
    _, gradients = per_example(model, x, y)
    direction = random_direction(model)
    compute = traced_statistics(model, x, y, direction)
    noises, slope_noises, _, exact = zip(*map(compute, range(draws)))

    def assert_unbiased(samples, expected):
        samples = size * np.array(samples)
        error = 5 * samples.std(0) / np.sqrt(draws) + 1e-5 * np.max(expected)
        assert np.all(np.abs(samples.mean(0) - expected) <= error)

    assert [bool(flag) for flag in exact[0]] == expected_coverage(name, model)
    assert_unbiased(slope_noises, slopes(gradients, direction).var(ddof=1))
    for samples, expected in zip(zip(*noises), gradients):
        assert_unbiased(samples, expected.var(0, ddof=1))
