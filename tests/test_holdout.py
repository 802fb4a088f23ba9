"""The estimates and decisions of `EBStopping()`, against NumPy, plain fits and `EarlyStopping`."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from holdout_helpers import (
    ONE_FOLD,
    TEST,
    TRAIN,
    X,
    Y,
    build_linear_model,
    compute_squared_error,
    fit_model,
)
from keras import layers
from sklearn import metrics

import tfprobopt
from tfprobopt.stopping.holdout.progress import Options, Progress, Values

pytestmark = pytest.mark.filterwarnings("error:The criterion")


def fit_without(indices, data, model=None, *callbacks, **options):
    """Returns the weights after each epoch of a plain fit on the other rows."""
    rest = tuple(np.delete(array, indices, 0) for array in data)
    return fit_model(model or build_linear_model(), *callbacks, data=rest, **options)[1]


@pytest.mark.parametrize("mode", ["graph", "replicas", "run_eagerly", "steps_per_execution"])
def test_the_estimate_is_that_of_a_plain_fit_without_the_holdout(mode, strategy):
    options = {mode: 4 if "steps" in mode else True} if "_" in mode else {}
    with (strategy if mode == "replicas" else tf.distribute.get_strategy()).scope():
        model = build_linear_model(keras.optimizers.SGD(0.002, 0.5), **options)
    stopping = tfprobopt.EBStopping()
    history, _ = fit_model(model, stopping, data=ONE_FOLD, epochs=3)
    held = stopping.result.holdout_indices
    assert held.tolist() == list(range(400, 600))
    plain = fit_without(
        held, ONE_FOLD, build_linear_model(keras.optimizers.SGD(0.002, 0.5)), epochs=3
    )
    errors = [(X[held] @ kernel + bias - Y[held]) ** 2 for kernel, bias in plain]
    assert history["val_loss"] == history["estimated_test_loss"]
    assert history["val_loss"] == pytest.approx(np.mean(errors, (1, 2)), rel=1e-4)
    batch_means = errors[stopping.best_epoch].reshape(20, 10).mean(1)
    expected = batch_means.mean(), batch_means.std(ddof=1) / np.sqrt(20)
    assert stopping.result.estimates["loss"] == pytest.approx(expected, rel=1e-3)


def test_many_small_batches_are_trained_and_evaluated_in_loops():
    data, stopping = (X[:1500], Y[:1500]), tfprobopt.EBStopping()
    history, _ = fit_model(build_linear_model(metrics=["mae"]), stopping, data=data, epochs=2)
    plain = fit_without(stopping.result.holdout_indices, data, epochs=2)
    errors = np.array([X[1000:1500] @ kernel + bias - Y[1000:1500] for kernel, bias in plain])
    assert history["val_loss"] == pytest.approx(np.mean(errors**2, (1, 2)), rel=1e-4)
    assert history["val_mae"] == pytest.approx(np.mean(abs(errors), (1, 2)), rel=1e-4)


def test_few_rows_are_cross_validated():
    """Only the bias can learn, and one step on a full batch takes it to the mean."""
    x, y = X[:12], np.float32([0, 5, 2, 9, 1, 6, 3, 8, 4, 7, 11, 0.5])[:, None]
    model = keras.Sequential([keras.Input((30,)), layers.Rescaling(0.0), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    stopping = tfprobopt.EBStopping(groups=np.arange(12) // 4)
    history, _ = fit_model(model, stopping, data=x, y=y, batch_size=12, epochs=2)
    folds = np.split(np.arange(12), 3)
    expected = np.mean([np.mean((y[fold] - np.delete(y, fold).mean()) ** 2) for fold in folds])
    assert history["val_loss"] == pytest.approx([expected] * 2, rel=1e-5)
    assert len(stopping.result.holdout_indices) == 12


def test_the_shadow_follows_a_rate_that_a_callback_sets_for_each_batch():
    model = build_linear_model(loss=lambda y_true, y_pred: y_pred)

    def set_rate(batch, logs):
        model.optimizer.learning_rate = 0.5 * (batch == 3)

    setter = keras.callbacks.LambdaCallback(on_train_batch_begin=set_rate)
    # The bias has a gradient of 1, and the inputs are too small to count.
    history, _ = fit_model(
        model, tfprobopt.EBStopping(), setter, data=(X[:600] / 1e4, Y[:600]), epochs=2
    )
    assert history["val_loss"] == pytest.approx([-0.5, -1.0], abs=1e-5)


def test_metrics_and_weights_count_as_in_evaluate_and_penalties_do_not():
    def build_classifier():
        auc = keras.metrics.AUC(999, from_logits=True, name="auc")
        loss = keras.losses.BinaryCrossentropy(True)
        return build_linear_model(keras.optimizers.SGD(0.1), loss, 30, "l2", metrics=[auc])

    data = X[:600], np.float32(Y[:600] > 0), np.float32(1 + (X[:600, -1] > 0))
    stopping = tfprobopt.EBStopping(monitor="val_auc")
    history, _ = fit_model(build_classifier(), stopping, data=data, epochs=3)
    held = stopping.result.holdout_indices
    x, labels, weights = (array[held] for array in data)
    logits = [x @ k + b for k, b in fit_without(held, data, build_classifier(), epochs=3)]
    losses = [np.mean(weights[:, None] * np.logaddexp(0, z - 2 * labels * z)) for z in logits]
    assert history["val_loss"] == pytest.approx(losses, rel=1e-4)
    expected = [metrics.roc_auc_score(labels, z) for z in logits]
    assert history["val_auc"] == pytest.approx(expected, abs=0.005)
    assert stopping.best_epoch == np.argmax(history["val_auc"])


@pytest.mark.parametrize("has_own_step", [False, True])
def test_the_estimate_is_in_inference_mode(has_own_step):
    class OffsetModel(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight, training) + 100.0 * training

    class OwnStep(OffsetModel):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0], training=True))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"objective": loss}

    stack = [
        keras.Input((30,)),
        layers.Dense(1, kernel_initializer="zeros"),
        layers.GaussianNoise(1.0),
    ]
    model = (OwnStep if has_own_step else OffsetModel)(stack)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history, _ = fit_model(model, tfprobopt.EBStopping(), data=ONE_FOLD, epochs=2)
    assert history["val_loss"] == pytest.approx([np.mean(Y[400:600] ** 2)] * 2, rel=1e-5)


def test_moving_averages_are_evaluated_and_kept():
    def build_averaging_model():
        sgd = keras.optimizers.SGD(0.01, use_ema=True, ema_momentum=0.9)
        return build_linear_model(keras.optimizers.LossScaleOptimizer(sgd, 8.0))

    model, stopping, plain = (
        build_averaging_model(),
        tfprobopt.EBStopping(),
        build_averaging_model(),
    )
    history, _ = fit_model(model, stopping, data=ONE_FOLD, epochs=5)
    fit_model(plain, data=ONE_FOLD, epochs=stopping.best_epoch + 1)
    np.testing.assert_equal(model.get_weights(), plain.get_weights())
    fit_without(range(400, 600), ONE_FOLD, plain := build_averaging_model(), epochs=2)
    expected = compute_squared_error(plain.get_weights(), (X[400:600], Y[400:600]))
    assert history["val_loss"][1] == pytest.approx(expected, rel=1e-4)


def test_it_stops_an_overfit_near_the_best_epoch_and_says_so(capsys):
    data, stopping, model = (
        (X[-100:], Y[-100:]),
        tfprobopt.EBStopping(verbose=1),
        build_linear_model(),
    )
    errors = list(
        map(compute_squared_error, fit_model(build_linear_model(), data=data, epochs=40)[1])
    )
    history, weights = fit_model(model, stopping, data=data)
    best = int(np.argmin(history["val_loss"]))
    assert best == stopping.best_epoch == history["kept_epoch"][-1] - 1 < len(weights) - 1 < 40
    assert compute_squared_error(model.get_weights()) < min(1.08 * min(errors), errors[-1])
    assert history["eb_criterion"][-1] > 0.2
    value, error = stopping.result.estimates["loss"]
    assert capsys.readouterr().out == (
        f"Epoch {len(weights)}: early stopping: the model overfits, and the estimated test loss no "
        f"longer improves. Best epoch: {best + 1}, with loss {value:.4g} ± {error:.2g} on 100 "
        "held-out rows.\n"
    )


@pytest.mark.parametrize("validation_data", [None, TEST], ids=["holdout", "validation"])
@pytest.mark.parametrize(
    "options",
    [
        {"patience": 0},
        {"patience": 2, "min_delta": 0.05},
        {"patience": 2, "mode": "max"},
        {"patience": 1, "start_from_epoch": 20},
    ],
    ids=str,
)
def test_arguments_mean_what_they_do_for_keras(options, validation_data):
    ours, theirs = tfprobopt.EBStopping(**options), keras.callbacks.EarlyStopping(**options)
    validation = {"validation_data": validation_data, "validation_batch_size": 990}
    fit_model(build_linear_model(), theirs, ours, **validation)
    assert (ours.stopped_epoch, ours.best_epoch) == (theirs.stopped_epoch, theirs.best_epoch)
    assert ours.stopped_epoch > 0


def test_validation_data_are_monitored_with_no_further_step():
    calls, stopping = [], tfprobopt.EBStopping(monitor="val_loss", patience=2)

    def count_calls(y_true, y_pred):
        calls.append(None)
        return (y_true - y_pred) ** 2

    model, validation = (
        build_linear_model(loss=count_calls, run_eagerly=True),
        (X[:40], 0.3 * Y[:40]),
    )
    options = {"validation_data": validation, "validation_batch_size": 10, "validation_freq": 2}
    history, weights = fit_model(model, stopping, **options)
    assert len(calls) == len(weights) * (6 + 4 / 2)
    assert stopping.best_epoch == 2 * np.argmin(history["val_loss"]) + 1
    np.testing.assert_equal(model.get_weights(), weights[stopping.best_epoch])
    means = np.square(model(validation[0]) - validation[1]).reshape(4, 10).mean(1)
    assert stopping.result.estimates["loss"] == pytest.approx(
        (means.mean(), means.std(ddof=1) / 2), rel=1e-4
    )
    assert stopping.result.criterion == "validation" and not len(stopping.result.holdout_indices)


@pytest.mark.parametrize("monitor", ["val_loss", "estimated_test_loss"])
def test_other_callbacks_follow_the_estimates_in_any_order(monitor, tmp_path, capsys):
    model, stopping = build_linear_model(metrics=["mae"]), tfprobopt.EBStopping()
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", monitor, save_best_only=True),
        keras.callbacks.ReduceLROnPlateau(patience=2),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    history, _ = fit_model(model, *callbacks, stopping, verbose=2)
    np.testing.assert_equal(
        keras.saving.load_model(tmp_path / "best.keras").get_weights(), model.get_weights()
    )
    assert history["learning_rate"][-1] < history["learning_rate"][0]
    logged = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)
    assert logged["val_mae"].tolist() == history["val_mae"]
    printed = capsys.readouterr().out
    assert printed.count("val_loss") == len(logged) and "estimated" not in printed


def test_without_restoring_the_last_weights_stay():
    model, stopping = build_linear_model(), tfprobopt.EBStopping(restore_best_weights=False)
    history, weights = fit_model(model, stopping)
    assert history["kept_epoch"][-1] == len(weights) > stopping.best_epoch + 1
    np.testing.assert_equal(model.get_weights(), weights[-1])


def test_it_waits_longer_on_a_plateau_than_on_an_overfit():
    def count_waited_epochs(test, training, metric=None):
        progress, options = Progress(), Options("metric" if metric else "loss")
        for progress.epoch in range(1, 99):
            values = Values(*(curve(progress.epoch) for curve in (metric or test, test, training)))
            if progress.update(values, options):
                return progress.epoch - 1

    overfit = lambda t: 1 + t / 100, lambda t: 1 / t
    assert count_waited_epochs(*overfit) == 8
    assert count_waited_epochs(lambda t: 1 + t / 10, lambda t: 1 / t) == 3
    assert count_waited_epochs(lambda t: 1, lambda t: 1) == 20
    assert count_waited_epochs(lambda t: t, lambda t: 0.5 * t) == 20  # as while statistics lag
    assert count_waited_epochs(*overfit, metric=lambda t: abs(t - 9)) == 18
    assert count_waited_epochs(lambda t: 1 / t, lambda t: 1 / t, metric=lambda t: 0) is None


def test_one_epoch_trains_no_shadow_and_is_evaluated_on_batches_that_it_has_not_seen():
    model, stopping = build_linear_model(), tfprobopt.EBStopping()
    history, _ = fit_model(model, stopping, data=(X[:800], Y[:800]), epochs=1)
    weights = fit_model(build_linear_model(), data=(X[:700], Y[:700]), epochs=1)[1][0]
    expected = compute_squared_error(weights, (X[700:800], Y[700:800]))
    assert history["val_loss"] == pytest.approx([expected], rel=1e-5)
    assert stopping.best_epoch == 0 and not len(stopping.result.holdout_indices)


@pytest.mark.parametrize("is_compiled_again", [False, True])
def test_a_second_fit_on_the_same_data_keeps_the_best_epoch_of_both(is_compiled_again):
    model, stopping = build_linear_model(), tfprobopt.EBStopping()
    fit_model(model, stopping)
    weights, estimate = model.get_weights(), stopping.result.estimates["loss"]
    if is_compiled_again:
        model.compile(keras.optimizers.SGD(0.05), "mse")
    history, _ = fit_model(model, stopping)
    np.testing.assert_equal(model.get_weights(), weights)
    assert (stopping.best_epoch, history["kept_epoch"][-1]) == (-1, 0)
    assert stopping.result.estimates["loss"] == estimate


@pytest.mark.parametrize("change", ["more rows", "other targets", "other weights"])
def test_a_second_fit_ends_on_one_of_its_own_epochs_after_a_change(change):
    model, stopping, (x, y) = build_linear_model(), tfprobopt.EBStopping(), TRAIN
    fit_model(model, stopping)
    if change == "other weights":
        model.set_weights([weight + 1 for weight in model.get_weights()])
    data = {"more rows": (X[-200:], Y[-200:]), "other targets": (x, y + 5)}.get(change, TRAIN)
    error_before = compute_squared_error(model.get_weights())
    _, weights = fit_model(model, stopping, data=data, epochs=12)
    assert stopping.best_epoch >= 0
    np.testing.assert_equal(model.get_weights(), weights[stopping.best_epoch])
    assert change != "more rows" or compute_squared_error(model.get_weights()) < 0.9 * error_before


def test_a_loop_of_fits_is_one_run_that_traces_once_and_stops():
    traces = []

    def count_traces(y_true, y_pred):
        traces.append(None)
        return (y_true - y_pred) ** 2

    whole, looped, estimates = build_linear_model(), build_linear_model(loss=count_traces), []
    expected = fit_model(whole, tfprobopt.EBStopping())[0]["val_loss"]
    while not estimates or not looped.stop_training:
        estimates += fit_model(looped, tfprobopt.EBStopping(), epochs=1)[0]["val_loss"]
        if len(estimates) == 2:
            trace_count = len(traces)
    assert estimates[1:] == pytest.approx(expected[1:]) and len(traces) == trace_count
    np.testing.assert_equal(looped.get_weights(), whole.get_weights())


def test_other_callbacks_may_evaluate_and_have_the_step_made_anew():
    model = build_linear_model()
    expected = fit_model(build_linear_model(), tfprobopt.EBStopping(), epochs=3)[0]
    other = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: model.evaluate(*TRAIN, verbose=0),
        on_epoch_end=lambda *_: model.make_train_function(force=True),
    )
    assert fit_model(model, other, tfprobopt.EBStopping(), epochs=3)[0] == expected


def test_an_epoch_in_which_the_model_diverges_is_never_the_best():
    model, stopping = build_linear_model(keras.optimizers.SGD(0.001)), tfprobopt.EBStopping()

    def corrupt_weights(epoch, logs):
        if epoch == 2:
            model.set_weights([np.nan * weight for weight in model.get_weights()])

    corrupter = keras.callbacks.LambdaCallback(on_epoch_begin=corrupt_weights)
    _, weights = fit_model(model, stopping, corrupter, epochs=5)
    assert stopping.best_epoch == 1
    np.testing.assert_equal(model.get_weights(), weights[1])


def test_batches_whose_loss_is_undefined_are_left_out_of_the_estimate():
    x = np.where(np.arange(600)[:, None] % 40 == 0, np.nan, X[:600])
    model = build_linear_model(tfprobopt.ProbLineSearchSOAP())
    history, _ = fit_model(model, tfprobopt.EBStopping(), data=(x, Y[:600]), epochs=3)
    assert 0.7 < history["val_loss"][-1] < 1.5


def test_a_summed_loss_has_the_gap_of_the_mean_loss():
    gaps = []
    for reduction, rate in ("sum", 0.001), ("mean", 0.064):
        loss = keras.losses.MeanSquaredError(reduction=reduction)
        model = build_linear_model(keras.optimizers.SGD(rate), loss)
        options = {"y": Y[:768], "batch_size": 64, "epochs": 2}
        gaps.append(
            fit_model(model, tfprobopt.EBStopping(), data=X[:768], **options)[0]["eb_criterion"]
        )
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-4)


def test_what_a_run_remembers_goes_with_the_model():
    model = build_linear_model()
    fit_model(model, tfprobopt.EBStopping(), epochs=2)
    kernel = weakref.ref(model.weights[0])
    del model
    keras.backend.clear_session()
    gc.collect()
    assert kernel() is None


@pytest.mark.parametrize(
    "options, fit_options, message",
    [
        ([{"monitor": "auc"}], {}, r"cannot monitor.*'loss', 'spread'"),
        ([{"monitor": "spread"}], {}, 'Pass `mode="max"`'),
        ([{}, {}], {}, "Only one"),
        ([{"groups": [1, 2]}], {}, "only for arrays"),
        ([{"groups": [1, 2]}], {"data": X[:9], "y": Y[:9]}, "each of the 9 rows"),
        ([{"groups": len}], {}, "each of the 10 rows"),
        ([{"groups": len}], {"validation_data": TEST}, "has validation data"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(options, fit_options, message):
    def spread(y_true, y_pred):
        return y_pred**2

    model = build_linear_model(metrics=[spread])
    with pytest.raises(ValueError, match=message):
        fit_model(model, *(tfprobopt.EBStopping(**each) for each in options), **fit_options)
    assert model.optimizer.iterations.numpy() == 0
