"""`EBStopping()` never changes how the model trains, and `fit` ends on one epoch's own weights."""

import contextlib

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from holdout_helpers import X, Y, build_linear_model, fit_model, generate_batches
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers

import tfprobopt
from tfprobopt.stopping.holdout import constants, shadow

pytestmark = pytest.mark.filterwarnings("error:The criterion", "ignore:Your input ran out")
ROW_COUNT = 95  # the last batch is partial


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.batches = list(generate_batches(x, y, 1))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def slice_rows(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y))


INPUTS = {
    "arrays": lambda x, y: {"x": x, "y": y, "batch_size": 10, "shuffle": True},
    "other dtypes": lambda x, y: {"x": np.float64(x), "y": np.float64(y[:, 0]), "batch_size": 10},
    "validation split": lambda x, y: {"x": x, "y": y, "batch_size": 10, "validation_split": 0.2},
    "PyDataset": lambda x, y: {"x": Batches(x, y)},
    "shuffled dataset": lambda x, y: {"x": slice_rows(x, y).shuffle(99).batch(10)},
    "unknown length": lambda x, y: {"x": slice_rows(x, y).filter(lambda *_: True).batch(10)},
    "endless": lambda x, y: {"x": slice_rows(x, y).repeat().batch(10), "steps_per_epoch": 8},
    "generator that ends": lambda x, y: {"x": generate_batches(x, y, 3), "steps_per_epoch": 10},
}
OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.05),
    "schedule": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 40), 0.9),
    "accumulating": lambda: keras.optimizers.RMSprop(0.05, gradient_accumulation_steps=3),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.05)),
    "search": tfprobopt.ProbLineSearchSOAP,
}
MODES = ["graph", "replicas", "jit_compile", "run_eagerly", "steps_per_execution", "unbuilt"]


def record_run(input_name, optimizer_name, mode, stopping_index, strategy):
    """Returns the weights after each epoch, the last ones, each batch index, and the callback."""
    keras.utils.set_random_seed(0)
    options = {mode: 4 if "steps" in mode else True} if mode in MODES[2:5] else {}
    with strategy.scope() if mode == "replicas" else contextlib.nullcontext():
        stack = [
            layers.Dense(16, use_bias=False),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((30,))] * (mode != "unbuilt") + stack)
        model.compile(OPTIMIZERS[optimizer_name](), "mse", metrics=["mae"], **options)
    indices, stopping = [], tfprobopt.EBStopping(patience=9)
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: indices.append(i))
    ]
    if optimizer_name == "adam":
        callbacks.append(keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate))
    if stopping_index is not None:
        callbacks.insert(stopping_index, stopping)
    arguments = INPUTS[input_name](X[:ROW_COUNT], Y[:ROW_COUNT])
    _, weights = fit_model(model, *callbacks, data=arguments.pop("x"), epochs=3, **arguments)
    return weights, model.get_weights(), indices, stopping


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=2, phases=[Phase.generate])  # shrinking would take minutes
@given(st.sampled_from(list(INPUTS)), st.sampled_from(list(OPTIMIZERS)), st.integers(0, 2))
def test_each_epoch_has_the_weights_of_a_plain_fit(
    mode, strategy, input_name, optimizer_name, index
):
    expected, _, expected_indices, _ = record_run(input_name, optimizer_name, mode, None, strategy)
    actual, final, indices, stopping = record_run(input_name, optimizer_name, mode, index, strategy)
    tolerance = 1e-4 * (mode == "steps_per_execution")  # its loop is another graph
    for pair in zip(*map(tf.nest.flatten, (actual, expected)), strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=tolerance)
    np.testing.assert_equal(final, actual[stopping.best_epoch])
    assert indices == expected_indices


@pytest.mark.parametrize("input_name", INPUTS)
def test_every_kind_of_input_is_read_once_in_any_number_of_buffers(input_name, monkeypatch):
    monkeypatch.setattr(constants, "BUFFER_ROWS", 30)
    expected, actual = (record_run(input_name, "adam", "graph", i, None) for i in (None, 0))
    np.testing.assert_equal(actual[0], expected[0])
    assert np.isfinite(actual[3].result.estimates["mae"].value)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_the_random_stream_of_a_step_is_left_alone(run_eagerly):
    def compute_noisy_loss(y_true, y_pred):
        return (y_true - y_pred + tf.random.normal(tf.shape(y_pred))) ** 2

    runs = []
    for callbacks in [], [tfprobopt.EBStopping()]:
        model = build_linear_model(loss=compute_noisy_loss, run_eagerly=run_eagerly)
        runs.append(fit_model(model, *callbacks, epochs=3)[1])
    np.testing.assert_equal(*runs)


def test_variables_and_optimizers_outside_the_model_are_left_alone():
    counter, optimizer = tf.Variable(0), keras.optimizers.Adam(0.01)

    class OwnStep(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            counter.assign_add(1)
            return {"loss": loss}

    model = OwnStep([keras.Input((30,)), layers.Dense(1)])
    model.compile(None)
    history, _ = fit_model(model, tfprobopt.EBStopping(), epochs=3)
    assert int(counter) == int(optimizer.iterations) == 3 * 6 and len(history["val_loss"]) == 3


def test_the_metrics_of_the_epoch_stay_in_the_model():
    model, results = build_linear_model(metrics=["mae"]), []
    reader = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: results.append(model.get_metrics_result()["mae"])
    )
    assert fit_model(model, tfprobopt.EBStopping(), reader, epochs=2)[0]["mae"] == results


@pytest.mark.parametrize("call_index", range(6))
def test_an_interrupt_while_a_shadow_is_swapped_leaves_the_models_own_state(
    call_index, monkeypatch
):
    assign, calls = shadow._assign, iter(range(-2, 99))  # two calls precede the first step

    def interrupt_halfway(variables, values):
        if next(calls) == call_index:
            assign(variables, dict(list(values.items())[::2]))
            raise KeyboardInterrupt
        assign(variables, values)

    expected, model = (build_linear_model(keras.optimizers.Adam(0.01)) for _ in range(2))
    fit_model(expected, epochs=1)
    monkeypatch.setattr(shadow, "_assign", interrupt_halfway)
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, tfprobopt.EBStopping())
    states = ([v.numpy() for v in m.weights + m.optimizer.variables] for m in (model, expected))
    np.testing.assert_equal(*states)


@pytest.mark.parametrize(
    "convert",
    [np.float64, pd.DataFrame, tf.constant, scipy.sparse.coo_matrix, tf.sparse.from_dense],
    ids=lambda convert: convert.__name__,
)
def test_every_kind_of_array_gives_the_same_holdout_and_estimates(convert):
    results = []
    for x in X[:600], convert(X[:600]):
        stopping = tfprobopt.EBStopping(groups=np.arange(600) % 30)
        fit_model(build_linear_model(), stopping, data=x, y=Y[:600], batch_size=50, epochs=2)
        results.append(stopping.result)
    np.testing.assert_array_equal(*(result.holdout_indices for result in results))
    assert results[0].estimates["loss"] == pytest.approx(results[1].estimates["loss"], rel=1e-4)
