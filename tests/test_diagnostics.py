"""`GradientMonitor` against a loop over examples, and what the figures hold."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from matplotlib import pyplot
from oracle import per_example
from scipy import stats

import tfprobopt
from tfprobopt.ops import diagnostics

random = np.random.default_rng(0)
X = random.normal(size=(96, 4)).astype("float32")
Y = X[:, :1] + 0.5 * random.normal(size=(96, 1)).astype("float32")
ODD = r"_a $\frac{b$ %"


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def network(optimizer):
    inner = keras.Sequential([layers.Dense(3, "tanh", name="head")], name="base")
    model = keras.Sequential([keras.Input((4,)), inner, layers.Dense(1, name="head")])
    model.compile(optimizer, "mse")
    return model


def monitor(model, y=Y, every=2, **options):
    callbacks = [tfprobopt.GradientMonitor(every)]
    return model.fit(X, y, shuffle=False, verbose=2, callbacks=callbacks, **options).history


def rendered(figure):
    figure.savefig(io.BytesIO(), format="svg")
    return figure


def test_ratios_and_noise_scale_are_those_of_every_nth_batch(capsys):
    model = network(keras.optimizers.SGD(0.0))
    batches = [per_example(model, X[i : i + 32], Y[i : i + 32])[1] for i in (0, 64)]

    def ratio(part):
        signals = [sum((g.mean(0) ** 2).sum() for g in batch[part]) for batch in batches]
        noises = [sum(g.var(0, ddof=1).sum() / 32 for g in batch[part]) for batch in batches]
        return np.mean(np.divide(signals, noises)) - 1

    logs = monitor(model)
    assert logs["snr/base/head"] == pytest.approx([ratio(slice(2))], rel=1e-4)
    assert logs["snr/head"] == pytest.approx([ratio(slice(2, 4))], rel=1e-4)
    assert logs["noise_scale"] == pytest.approx([32 / ratio(slice(4))], rel=1e-4)
    assert "noise_scale" in (bar := capsys.readouterr().out) and "snr" not in bar
    (suggested,) = logs["suggested_batch_size"]
    assert np.log2(suggested) % 1 == 0 and 0.7 < suggested / logs["noise_scale"][0] < 1.42


def test_under_batch_normalization_the_ratio_is_that_of_independent_batches():
    x = random.normal(3, 1, size=(6400, 20)).astype("float32")
    y = x[:, :1] - 3 + random.normal(size=(6400, 1)).astype("float32")
    stack = [
        layers.Dense(8, name="first", bias_regularizer="l2"),
        layers.BatchNormalization(),
        layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((20,)), *stack])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    before = stack[1].moving_mean.numpy()
    callbacks = [tfprobopt.GradientMonitor(1)]
    logs = model.fit(x, y, 64, verbose=0, callbacks=callbacks).history
    moved = (stack[1].moving_mean - before) / np.mean(stack[0](x), 0)
    np.testing.assert_allclose(np.median(moved), 1 - 0.99**100, rtol=0.03)  # one update a step

    @tf.function
    def gradient(inputs, targets):
        loss = tf.reduce_mean((model(inputs, training=True) - targets) ** 2)
        return tf.gradients(loss, stack[0].kernel.value)[0]

    samples = np.array(list(map(gradient, np.split(x, 100), np.split(y, 100))))
    expected = np.sum(samples.mean(0) ** 2) / samples.var(0).sum()
    assert logs["snr/first"] == pytest.approx([expected], rel=0.25)


def test_the_shape_of_a_mean_matches_scipy():
    values = random.exponential(size=50) + 3
    powers = tf.constant([np.mean(values**power) for power in range(1, 5)])
    expected = stats.skew(values) / np.sqrt(50), stats.kurtosis(values) / 50
    np.testing.assert_allclose(diagnostics.shape_of_mean(powers, 50), expected, rtol=1e-8)


def test_one_outlier_a_batch_is_not_gaussian():
    model, spoiled = network(keras.optimizers.SGD(0.0)), Y.copy()
    spoiled[0] = 1e4
    assert monitor(model, batch_size=96)["gaussian_fraction"] == [1]
    assert monitor(model, spoiled, batch_size=96)["gaussian_fraction"] == [0]


def test_history_shows_what_was_logged_and_marks_the_stop():
    history = keras.callbacks.History()
    history.set_model(keras.Model())
    history.set_params({"epochs": 50})
    history.on_train_begin()
    for epoch in range(4, 10):
        logs = {"loss": 1 / epoch, "step_size": 0.1, "eb_criterion": np.nan, "kept_epoch": 7}
        history.on_epoch_end(epoch, logs)
    figure = rendered(tfprobopt.plot.history(history))

    assert [a.get_ylabel().split()[0] for a in figure.axes] == ["Loss", "Step", "Stopping"]
    curve, stop, kept = figure.axes[0].lines
    np.testing.assert_allclose(curve.get_xydata(), [(e + 1, 1 / e) for e in range(4, 10)])
    assert (stop.get_xdata()[0], kept.get_xdata()[0]) == (10, 7)
    assert len(tfprobopt.plot.history({"loss": [1.0]}).axes) == 1


def test_signal_to_noise_has_a_row_for_each_layer_under_its_own_name():
    logs = {f"snr/{ODD}": [0.0, 5.0], "snr/b": [np.nan, 1.0], "loss": [1, 1]}
    axes = rendered(tfprobopt.plot.signal_to_noise(logs)).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == [ODD, "b"]
    assert axes.collections[0].get_array()[:, 1].tolist() == [5, 1]
    with pytest.raises(ValueError, match="GradientMonitor"):
        tfprobopt.plot.signal_to_noise({"loss": [1.0]})


def test_a_drawn_search_is_the_one_that_training_takes_next():
    model = network(tfprobopt.ProbLineSearchSGD(rule="published", initial_step_size=0.01))
    batches = tf.data.Dataset.from_tensors((X, Y))
    weights = model.get_weights()
    top, bottom = rendered(tfprobopt.plot.line_search(model, batches)).axes
    steps, losses = top.containers[0].lines[0].get_xydata().T

    assert model.optimizer.iterations.numpy() == 0
    np.testing.assert_array_equal(model.get_weights()[0], weights[0])
    trained = [model.train_on_batch(X, Y) for _ in steps]
    assert len(steps) > 2
    np.testing.assert_allclose(losses, trained, rtol=1e-5)
    assert steps[-1] == pytest.approx(float(model.optimizer.learning_rate))
    assert np.interp(steps[-1], *bottom.lines[0].get_xydata().T) > 0.3
    with pytest.raises(ValueError, match="SGD, has no line search"):
        tfprobopt.plot.line_search(network("sgd"), X, Y)


def test_histograms_and_both_gaussians_have_the_spread_of_the_batches():
    model = keras.Sequential([layers.Dense(1, use_bias=False, name=ODD)])
    model.compile(loss=lambda y, prediction: prediction, run_eagerly=True)  # the gradient is x
    x = random.normal(3, 2, size=(20_000, 1))
    (axes,) = rendered(tfprobopt.plot.gradient_histograms(model, x, x, batch_size=100)).axes
    assert axes.get_title() == ODD
    for line in axes.lines:
        grid, density = line.get_xydata().T
        assert grid[density.argmax()] == pytest.approx(3, abs=0.1)
        assert density.max() == pytest.approx(stats.norm.pdf(0, scale=0.2), rel=0.25)
    assert len(axes.lines) == 2
