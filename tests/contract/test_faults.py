"""Bad batches, bad steps and interruptions never cost the weights."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from subjects import (
    ALL,
    BATCH,
    MAIN,
    OBSERVED,
    OURS,
    STEPS,
    Weights,
    assert_weights,
    layers,
    loss,
    normalized_network,
    over,
    reference,
    some,
)

import tfprobopt


@over(OURS)
def test_bad_rows_in_one_batch_of_twenty_cost_little(subject):
    x, y = subject.data(steps=40 if subject.full_batch else 200)
    spoiled = x.copy()
    spoiled[3 * BATCH :: 40 * BATCH, 0], spoiled[23 * BATCH :: 40 * BATCH, 1] = np.nan, np.inf
    model, subject = subject.traced_model(), subject.bare()
    history = subject.fit(model, spoiled, y)
    assert np.isfinite(list(history.values())).all()
    found, error = model.get_weights(), loss(model, x, y)

    clean = subject.traced_model()
    if subject.searches and not subject.full_batch:
        subject.fit(clean, x, y)
        assert error < 1.1 * loss(clean, x, y)
    else:
        # The last iterate of a constant rate is too noisy to compare; this is stricter anyway.
        sound = np.repeat(np.arange(len(x) // BATCH) % 20 != 3, BATCH)
        subject.fit(clean, x[sound], y[sound])
        assert_weights(clean, found)


@over(MAIN)
def test_a_bad_batch_reaches_no_moving_statistic_and_no_log(subject):
    x, y = subject.data()
    x[BATCH] = np.nan
    model, steps = subject.model(normalized_network), Weights()
    history = subject.fit(
        model, x, y, epochs=1, callbacks=[steps, keras.callbacks.TerminateOnNaN()]
    )
    assert len(steps.seen) == STEPS and np.isfinite(list(history.values())).all()
    np.testing.assert_equal(steps.seen[1], steps.seen[0])
    assert not np.array_equal(steps.seen[2][4], steps.seen[1][4])  # the moving mean


@over(OURS)
def test_useless_data_is_an_error_that_loses_nothing(subject):
    x, y = subject.data()
    model, subject = subject.traced_model(), subject.bare()
    subject.fit(model)
    before = model.get_weights()
    for epochs in (1, 10**6):
        with pytest.raises(FloatingPointError, match="non-finite.*every one"):
            subject.fit(model, x * np.nan, y, epochs=epochs)
        assert_weights(model, before)
    subject.fit(model)
    assert not np.array_equal(model.get_weights()[0], before[0])


@over(some("search soap"))
def test_an_overflowing_trial_is_recovered_from(subject):
    def exponential():
        return keras.Sequential(
            [*normalized_network().layers, keras.layers.Activation("exponential")]
        )

    x, y = subject.data(steps=100)
    model, subject = subject.model(exponential, {"initial_step_size": 1e3}), subject.bare()
    before = loss(model, x, y)
    subject.fit(model, x[:BATCH], y[:BATCH], epochs=1)
    started = model.get_weights()
    subject.fit(model, x[:BATCH], y[:BATCH], epochs=1)
    assert_weights(model, started)
    subject.fit(model, x, y)
    assert loss(model, x, y) < 0.8 * before


@over(OURS, searches=True)
def test_the_scale_and_sign_of_the_loss_hardly_matter(subject):
    x, y = subject.data(steps=10 if subject.full_batch else 300)
    scale, shift, results = tf.Variable(1.0), tf.Variable(0.0), []
    model = subject.model(loss=lambda y_true, y_pred: scale * (y_true - y_pred) ** 2 + shift)
    model.optimizer.build(model.trainable_weights)
    start = model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]
    for values in [(1.0, 0.0), (1e-8, 0.0), (1e8, 0.0), (1.0, -3.0)]:
        scale.assign(values[0]), shift.assign(values[1])
        model.set_weights(start[0]), model.optimizer.set_weights(start[1])
        subject.bare().fit(model, x, y, epochs=1)
        results.append(loss(model, x, y))
    assert results[1:] == pytest.approx([results[0]] * 3, rel=0.1)


@over(some("search soap", "search rmsprop", "search sgd"))
def test_unscaled_pixels(subject):
    x, y = subject.data(steps=100)
    pixels = np.clip(128 + 50 * x, 0, 255).astype("uint8")
    model = subject.model(lambda: keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)]))
    before = loss(model, pixels, y)
    subject.bare().fit(model, pixels, y, epochs=5)
    assert loss(model, pixels, y) < 0.01 * before


@over(ALL)
def test_zero_loss_and_gradient_change_nothing_and_training_goes_on(subject):
    x, y = subject.data()
    model = subject.traced_model()
    zeros = [0 * weight for weight in model.get_weights()]  # on which decay has no effect either
    start, before = model.get_weights(), loss(model, x, y)
    model.set_weights(zeros)
    subject.fit(model, x, 0 * y)
    assert_weights(model, zeros)
    if not subject.full_batch:
        model.set_weights(start)
        subject.bare().fit(model, x, y, epochs=4)
        assert loss(model, x, y) < 0.9 * before


@over(MAIN | OBSERVED | some("adabayes"))
def test_batches_of_one_example(subject):
    x, y = subject.data()
    subject = subject if subject in OBSERVED.values() else subject.bare()
    model = subject.traced_model()
    start = loss(model, x, y)
    history = subject.fit(model, x[: 3 * BATCH + 1], y[: 3 * BATCH + 1], epochs=3)
    assert np.isfinite(list(history.values())).all()
    assert loss(model, x, y) < 0.9 * start

    model = subject.traced_model()
    if subject.needs_variance:
        with pytest.raises(ValueError, match="`batch_size` of at least 2"):
            subject.fit(model, batch_size=1)
        assert loss(model, x, y) == start
    else:
        monitored = subject in OBSERVED.values()
        refusal = pytest.raises(ValueError, match="`batch_size` of at least 2")
        with refusal if monitored else contextlib.nullcontext():
            subject.fit(model, batch_size=1)
        assert loss(model, x, y) < 0.9 * start


@over(some("search soap") | OBSERVED)
@pytest.mark.parametrize("eager", [False, True])
def test_a_step_that_fails_midway_leaves_the_model_as_it_was(subject, eager):
    traces = []

    def interruptible(y_true, y_pred):
        traces.append(None)
        if eager and np.isnan(y_true).any():
            raise KeyboardInterrupt
        return (tf.debugging.check_numerics(y_true, "bad label") - y_pred) ** 2

    x, y = subject.data()
    model = subject.model(loss=interruptible, run_eagerly=eager)
    subject.fit(model, epochs=3)
    assert eager or len(traces) <= 2  # a step that creates variables is traced twice
    before, function = model.get_weights(), model.train_function
    attributes = [set(vars(owner)) for owner in (model, *model.layers, model.optimizer)]
    gradient = tf.GradientTape.gradient
    with pytest.raises((KeyboardInterrupt, tf.errors.InvalidArgumentError)):
        subject.fit(model, x, y * np.nan)

    assert_weights(model, before)
    assert model.train_function is function
    assert attributes == [set(vars(owner)) for owner in (model, *model.layers, model.optimizer)]
    assert tf.GradientTape.gradient is gradient
    assert model.layers[0].activation is keras.activations.tanh


@pytest.mark.parametrize("built", [True, False])
def test_a_failure_among_several_steps_leaves_weights_and_optimizer_in_step(built):
    subject = MAIN["search soap"].bare()
    x, y = subject.data()
    spoiled = np.r_[y[: 2 * BATCH], y[2 * BATCH :] * np.nan]

    def checked(y_true, y_pred):
        return (tf.debugging.check_numerics(y_true, "bad label") - y_pred) ** 2

    build = None if built else lambda: keras.Sequential(layers())
    model = subject.model(build, loss=checked, steps_per_execution=STEPS)
    with pytest.raises(tf.errors.InvalidArgumentError):
        subject.fit(model, x, spoiled)
    assert model.optimizer.iterations.numpy() == 0
    subject.fit(model)
    assert_weights(model, reference(MAIN["search soap"]).weights, 1e-5)


@pytest.mark.parametrize(
    "make, arguments",
    [
        (tfprobopt.ProbLineSearchSGD, {"rule": "best"}),
        (tfprobopt.ProbLineSearchSGD, {"c1": 0.1}),
        (tfprobopt.ProbLineSearchSGD, {"rule": "published", "c1": 0.6}),
        (tfprobopt.ProbLineSearchSGD, {"rule": "published", "c2": 1.0}),
        (tfprobopt.ProbLineSearchSGD, {"rule": "published", "cW": 0}),
        (tfprobopt.ProbLineSearchSGD, {"rule": "published", "extrapolation": 0.5}),
        (tfprobopt.ProbLineSearchSGD, {"initial_step_size": float("nan")}),
        (tfprobopt.ProbLineSearchSGD, {"max_step_size": 0}),
        (tfprobopt.ProbLineSearchSGD, {"initial_step_size": 1, "max_step_size": 0.1}),
        (tfprobopt.ProbLineSearchSGD, {"direction": "rmsprop"}),
        (tfprobopt.ProbLineSearchSGD, {"momentum": 0.9}),
        (tfprobopt.ProbLineSearchRMSprop, {"weight_decay": -1}),
        (tfprobopt.ProbLineSearchRMSprop, {"clipnorm": 0}),
        (tfprobopt.ProbLineSearchRMSprop, {"gradient_accumulation_steps": 2.5}),
        (tfprobopt.ProbLineSearchRMSprop, {"use_ema": True, "ema_momentum": float("nan")}),
        (tfprobopt.KFGrad, {"learning_rate": -1}),
        (tfprobopt.KFGrad, {"covariance": "full"}),
        (tfprobopt.KFHess, {"full_batch": "yes"}),
        (tfprobopt.KFHess, {"full_batch": True, "filter": "sparse"}),
        (tfprobopt.KFHess, {"full_batch": True, "memory": 1}),
        (tfprobopt.KFHess, {"full_batch": True, "filter": "dense", "memory": 5}),
        (tfprobopt.KFHess, {"full_batch": True, "weight_decay": 0.1}),
        (tfprobopt.KFHess, {"full_batch": True, "gradient_accumulation_steps": 2}),
        (tfprobopt.AdaBayes, {"sgd_learning_rate": 0}),
        (tfprobopt.AdaBayes, {"beta_1": 1}),
        (tfprobopt.AdaBayes, {"batch_size": 32}),
        (tfprobopt.AdaBayesFP, {"epsilon": -1}),
        (tfprobopt.ElementwiseEB, {"optimizer": 0.1}),
        (tfprobopt.ElementwiseEB, {"optimizer": "sgd", "smoothing": 1}),
        (tfprobopt.ElementwiseEB, {"optimizer": "sgd", "greedy": "no"}),
        (tfprobopt.EBStopping, {"criterion": "validation"}),
        (tfprobopt.EBStopping, {"start_from_epoch": -1}),
        (tfprobopt.EBStopping, {"smoothing": 0.9}),
        (tfprobopt.EBStopping, {"patience": -1}),
        (tfprobopt.EBStopping, {"mode": "up"}),
        (tfprobopt.EBStopping, {"criterion": "epoch", "monitor": "accuracy"}),
        (tfprobopt.EBStopping, {"criterion": "epoch", "restore_best_weights": True}),
        (tfprobopt.GradientMonitor, {"every": 0}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_invalid_arguments_are_refused_by_name(make, arguments):
    with pytest.raises(ValueError, match=list(arguments)[-1]):
        make(**arguments)
