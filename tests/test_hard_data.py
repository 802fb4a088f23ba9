"""The default rule on each kind of messy data, against what the data's own law allows."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import tfprobopt

BATCH = 32
SEARCHES = [
    tfprobopt.ProbLineSearchSOAP,
    tfprobopt.ProbLineSearchRMSprop,
    tfprobopt.ProbLineSearchSGD,
]
X = np.random.default_rng(0).normal(size=(4096, 8)).astype("float32")
X_TEST = np.random.default_rng(1).normal(size=(4096, 8)).astype("float32")

pytestmark = pytest.mark.parametrize("search", SEARCHES, ids=["soap", "rmsprop", "sgd"])


def network(inputs=8, outputs=1):
    stack = [keras.Input((inputs,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(outputs)]
    return keras.Sequential(stack)


@functools.cache
def _compiled(search):
    keras.utils.set_random_seed(0)
    model = network()
    model.compile(search(), "mse", steps_per_execution=50)
    model.optimizer.build(model.trainable_weights)
    return model, model.get_weights(), [v.numpy() for v in model.optimizer.variables]


def regressor(search):
    """A new model, which is traced only once."""
    model, weights, state = _compiled(search)
    model.set_weights(weights)
    model.optimizer.set_weights(state)
    return model


def train(model, x, y, steps, shuffle=True, **options):
    random, passes = np.random.default_rng(2), -(-steps * BATCH // len(x))
    order = random.permutation if shuffle else np.arange
    rows = np.concatenate([order(len(x)) for _ in range(passes)])[: steps * BATCH]
    model.fit(x[rows], y[rows].astype("float32"), BATCH, shuffle=False, verbose=0, **options)


def error(model, truth):
    return float(np.mean((model(X_TEST).numpy()[:, 0] - truth(X_TEST)) ** 2))


def kinked(x):
    return x[:, 0] + abs(x[:, 1])


def noise(scale, size=4096):
    return np.random.default_rng(3).normal(0, scale, size)


def test_a_rare_class_with_class_weights(search):
    y = np.arange(12800) % 500 == 7
    x = np.random.default_rng(0).normal(size=(len(y), 8)) + 2 * y[:, None] * (np.arange(8) < 2)
    model = network()
    model.compile(search(), keras.losses.BinaryCrossentropy(True), steps_per_execution=50)
    train(model, x, y, 800, class_weight={0: 1, 1: 499})
    test = np.r_[X_TEST, X_TEST + 2 * (np.arange(8) < 2)]
    # No classifier can do better than Φ(2) = 0.977, and default Adam reaches 0.897.
    assert roc_auc_score(np.arange(len(test)) >= len(X_TEST), model(test)[:, 0]) > 0.9


def test_batches_with_a_high_loss_count_in_full(search):
    """A constant's best value is the mean, all of which comes from one batch in four."""
    model, y = regressor(search), 100.0 * (np.arange(4096) % 128 == 0)
    train(model, np.zeros_like(X), y, 3000)
    assert float(model(np.zeros((1, 8)))[0, 0]) == pytest.approx(y.mean(), rel=0.1)


def test_targets_that_are_mostly_zero(search):
    def truth(x):
        return np.exp(x[:, 0] - 0.5)

    model = regressor(search)
    train(model, X, 100.0 * (np.random.default_rng(3).random(len(X)) < truth(X) / 100), 1250)
    assert error(model, truth) < 0.7 * truth(X_TEST).var()


def test_heavy_tailed_noise(search):
    model = regressor(search)
    train(model, X, kinked(X) + np.random.default_rng(3).standard_t(2, len(X)), 1250)
    assert error(model, kinked) < 0.25 * kinked(X_TEST).var()


@pytest.mark.parametrize("before, column", [(0, "label"), (0, "feature"), (550, "label")])
def test_one_absurd_value_costs_little(search, before, column):
    model, x, y = regressor(search), X[:BATCH].copy(), kinked(X[:BATCH])
    (y if column == "label" else x[:, 1])[0] = 1e6
    if before:
        train(model, X, kinked(X) + noise(0.2), before)
    train(model, x, y, 1)
    train(model, X, kinked(X) + noise(0.2), 600 - before)
    assert error(model, kinked) < 0.5 * 0.2**2


def test_targets_far_from_unit_scale(search):
    model = regressor(search)
    # The weights grow as fast as the bound lets them, which follows the ambition.
    train(model, X, 1000 + 300 * kinked(X), 1250 if search is SEARCHES[0] else 1000)
    assert error(model, lambda x: 1000 + 300 * kinked(x)) < 0.05 * 300**2


def test_new_data_after_a_perfect_fit(search):
    model = regressor(search)
    train(model, X[:BATCH], kinked(X[:BATCH]), 1500)
    assert model.evaluate(X[:BATCH], kinked(X[:BATCH]), verbose=0) < 1e-4
    train(model, X, kinked(X), 300)
    assert error(model, kinked) < 0.01


def test_the_task_changes_late(search):
    model = regressor(search)
    train(model, X, kinked(X) + noise(0.3), 2000)
    train(model, X, kinked(X[:, ::-1]) + noise(0.3), 200)
    assert error(model, lambda x: kinked(x[:, ::-1])) < 0.3  # from 2.7


def test_the_average_follows_a_drift(search):
    x = np.tile(X, (16, 1))[: 2000 * BATCH]
    angle, model = np.linspace(0, np.pi, len(x)), regressor(search)
    y = np.cos(angle) * x[:, 0] + np.sin(angle) * x[:, 1] + noise(0.2, len(x))
    train(model, x, y, 2000, shuffle=False)
    assert error(model, lambda x: -x[:, 0]) < 0.015  # which is a lag of 78 steps


def test_rows_sorted_by_their_target(search):
    model, y = regressor(search), kinked(X) + noise(0.3)
    train(model, X[np.argsort(y)], np.sort(y), 8 * 128, shuffle=False)
    assert error(model, kinked) < 0.18  # default Adam ends at 0.19


def test_targets_that_keep_growing_are_no_runaway(search):
    x, model = np.tile(X, (8, 1)), regressor(search)
    train(model, x, np.geomspace(1, 1e4, len(x)) * x[:, 0], 1024, shuffle=False)
    assert error(model, lambda x: 1e4 * x[:, 0]) < 1e8


@pytest.mark.parametrize("scale", [0.0, 0.1])
def test_a_start_at_the_optimum_stays_there(search, scale):
    model = regressor(search)
    y, truth = model(X).numpy()[:, 0], model(X_TEST).numpy()[:, 0]
    train(model, X, y + noise(scale) + 1e-7, 300)
    assert error(model, lambda _: truth) < 0.1 * scale**2 + 1e-9


def test_a_gan_finds_its_data(search):
    generator, critic = network(4, 2), network(2, 1)
    optimizers = {generator: search(), critic: search()}

    def update(model, batch, loss):
        with tfprobopt.training_step(model, batch, optimizers[model]):
            with tf.GradientTape() as tape:
                value = tf.reduce_mean(tf.nn.softplus(loss(*batch)))
            weights = model.trainable_weights
            optimizers[model].apply(tape.gradient(value, weights), weights)

    @tf.function
    def step(real, z):
        update(critic, (real, generator(z)), lambda a, b: tf.concat([-critic(a), critic(b)], 1))
        update(generator, (z,), lambda z: -critic(generator(z)))

    random, means = np.random.default_rng(0), []
    for index in range(1500):
        batch = random.normal([3, -2], 1, (64, 2)), random.normal(size=(64, 4))
        step(*(tf.constant(part, tf.float32) for part in batch))
        if index >= 1000 and index % 50 == 0:
            means.append(generator(X[:, :4]).numpy().mean(0))
    # The players circle their equilibrium, and rounding decides where they are at any time.
    assert np.mean(means, 0) == pytest.approx([3, -2], abs=1)
    assert np.std(means, 0).max() < 1


def test_a_step_that_blows_the_loss_up_is_undone(search):
    model = network()
    model.compile(search(initial_step_size=1e3), "mse", steps_per_execution=5)
    before = error(model, kinked)
    train(model, X, kinked(X), 5)
    assert error(model, kinked) == before
    train(model, X, kinked(X), 600)
    assert error(model, kinked) < 0.01


def test_a_loss_that_keeps_running_away_ends_the_fit_on_good_weights(search):
    sign = tf.Variable(1.0)

    def loss(y, prediction):
        wrong = tf.custom_gradient(lambda value: (value, lambda gradient: sign * gradient))
        return tf.square(y - wrong(prediction))

    model = network()
    model.compile(search(), loss, steps_per_execution=10)
    train(model, X, kinked(X) + noise(0.3), 300)
    sign.assign(-1.0)
    with pytest.raises(FloatingPointError, match="ran away.*retreated"):
        train(model, X, kinked(X) + noise(0.3), 20_000)
    assert error(model, kinked) < 0.3**2
    sign.assign(1.0)
    train(model, X, kinked(X) + noise(0.3), 300)
    assert error(model, kinked) < 0.02


def test_bad_weights_that_are_assigned_are_no_runaway(search):
    model = regressor(search)
    x = X * (np.arange(8) < 7).astype("float32")  # only the assignment moves the last row
    train(model, x, kinked(x) + noise(0.3), 300)
    model.set_weights([np.full_like(weight, 2.0) for weight in model.get_weights()])
    train(model, x, kinked(x) + noise(0.3), 100)
    np.testing.assert_allclose(model.get_weights()[0][-1], 2.0, rtol=1e-5)
