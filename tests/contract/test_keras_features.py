"""Every optimizer and callback works with Keras's options, in their usual meaning."""

import csv
import inspect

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
    assert_reproduces,
    assert_weights,
    layers,
    loss,
    network,
    over,
    reference,
    some,
)

import tfprobopt

BARE = {name: subject.bare() for name, subject in MAIN.items()}


def test_the_suite_covers_every_public_optimizer_and_callback():
    public = [getattr(tfprobopt, name) for name in tfprobopt.__all__]
    kinds = (keras.optimizers.Optimizer, keras.callbacks.Callback)
    members = [x for s in ALL.values() for x in [s.optimizer(), *s.callbacks()]]
    covered = {base for member in members for base in type(member).__mro__}
    assert {c for c in public if inspect.isclass(c) and issubclass(c, kinds)} <= covered


@over(ALL)
def test_trains(subject):
    model = subject.model()
    before = loss(model, *subject.data())
    model.set_weights(reference(subject).weights)
    assert loss(model, *subject.data()) < 0.9 * before


@over(BARE)
def test_train_on_batch_returns_the_loss_alone(subject):
    model = subject.traced_model()
    batches = list(zip(*(np.split(array, STEPS) for array in subject.data())))
    results = [model.train_on_batch(*batch) for batch in 2 * batches]
    assert np.shape(results) == (2 * STEPS,)
    assert np.isnan(model.train_on_batch(batches[0][0] * np.nan, batches[0][1]))
    assert_reproduces(subject, model)


class HandWritten(keras.Model):
    """Built by its first step, and with a step that uses no compiled loss."""

    def __init__(self):
        super().__init__()
        self.stack = layers()
        self.tracker = keras.metrics.Mean(name="own")

    def call(self, x):
        return self.stack[1](self.stack[0](x["features"]))

    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(tf.square(self(x) - tf.cast(y, tf.float32)))
        self.optimizer.apply(tape.gradient(value, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(value)
        return {"own": self.tracker.result()}


@over(MAIN | OBSERVED)
def test_overridden_train_step_on_dicts_of_float64(subject):
    model = subject.model(HandWritten, loss=None)
    x, y = subject.data()
    history = subject.fit(model, {"features": x.astype("float64")}, y.astype("float64"))
    np.testing.assert_allclose(history["own"], reference(subject).history["loss"], rtol=0.01)
    assert_reproduces(subject, model)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.batches = list(zip(np.split(x, STEPS), np.split(y[:, 0], STEPS)))

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return self.batches[index]


def of_unknown_length(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda *_: True).batch(BATCH)


# Options that must each change nothing share a run, which keeps the suite short.
@over(MAIN | OBSERVED)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_xla_with_several_steps_per_execution_a_loss_scale_and_unknown_length(subject):
    model = subject.model(
        options={"loss_scale_factor": 64.0}, jit_compile=True, steps_per_execution=3
    )
    assert_reproduces(subject, model, subject.fit(model, of_unknown_length(*subject.data())))


@over(MAIN | OBSERVED)
def test_eager_on_a_py_dataset_with_loggers(subject, tmp_path):
    model = subject.model(run_eagerly=True)
    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    history = subject.fit(model, Batches(*subject.data()), callbacks=loggers)
    history.pop("learning_rate", None)  # TensorBoard's addition
    assert_reproduces(subject, model, history)

    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    (events,) = (tmp_path / "train").glob("events*")
    tags = {
        v.tag for e in tf.compat.v1.train.summary_iterator(str(events)) for v in e.summary.value
    }
    for name, values in history.items():
        assert float(rows[-1][name]) == pytest.approx(values[-1])
        assert f"epoch_{name}" in tags


@pytest.mark.parametrize(
    "name, policy, tolerance",
    [
        ("search soap", "mixed_float16", 0.01),
        ("search soap", "mixed_bfloat16", 0.025),
        ("kfgrad", "mixed_float16", 0.01),
        ("kfgrad", "float64", 1e-5),
        ("stock adam", "mixed_float16", 0.01),
    ],
)
def test_precisions(name, policy, tolerance):
    subject = ALL[name]
    expected, start = reference(subject), subject.model().get_weights()
    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(0)
    model, optimizer = network(), subject.optimizer()
    if policy == "mixed_float16":  # at Keras's first scale, some steps would overflow
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 1024.0, dynamic_growth_steps=3)
    model.compile(optimizer, "mse")
    model.set_weights(start)
    history = subject.fit(model)

    assert_weights(model, expected.weights, tolerance)
    assert max(np.abs(a - b).max() for a, b in zip(expected.weights, start)) > 2 * tolerance
    assert history["loss"] == pytest.approx(expected.history["loss"], rel=3 * tolerance)
    if policy == "mixed_float16":
        assert optimizer.dynamic_scale.numpy() == 4096


# SOAP rotates another side of a table than of a kernel.
@over(some("search rmsprop", "kfgrad"))
def test_sparse_gradients_equal_dense_ones(subject):
    ids = np.digitize(subject.data()[0][:, 1], [-1, 0, 1])
    first = [keras.layers.Embedding(4, 6), keras.layers.Dense(6, use_bias=False)]
    results = []
    for layer, x in zip(first, [ids, np.eye(4, dtype="float32")[ids]]):
        model = subject.model(
            lambda: keras.Sequential([keras.Input(x.shape[1:]), layer, keras.layers.Dense(1)])  # noqa: B023
        )
        model.set_weights([np.sin(np.arange(w.size)).reshape(w.shape) for w in model.get_weights()])
        subject.fit(model, x, subject.data()[1], epochs=1)
        results.append(model)
    assert_weights(results[0], results[1].get_weights(), 2e-3)


class WithSpare(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = network()
        self.spare = self.add_weight(shape=(2,), initializer="ones", name="spare")
        self.idle = self.add_weight(shape=(2,), initializer="ones", name="idle")
        self.exempt = self.add_weight(shape=(2,), initializer="ones", name="exempt")

    def call(self, x):
        return self.stack(x) + 0 * keras.ops.sum(self.idle + self.exempt)


@over(BARE | some("search published", "adabayes", "elementwise"))
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_weight_decay_spares_what_is_excluded_or_has_no_gradient(subject):
    model = subject.model(WithSpare, {"weight_decay": 0.5})
    model.optimizer.exclude_from_weight_decay(var_names=["exempt"])
    subject.fit(model)
    assert 0 < model.idle.numpy()[0] < 0.999  # a gradient of zero is a gradient
    np.testing.assert_array_equal([model.spare, model.exempt], 1)


def test_the_recommended_search_is_named_like_rmsprop():
    keras.backend.clear_session()
    names = [tfprobopt.ProbLineSearchRMSprop().name for _ in range(2)]
    assert names == ["prob_line_search_rmsprop", "prob_line_search_rmsprop_1"]


@over(BARE)
def test_clipvalue_makes_all_large_gradients_alike(subject):
    model = subject.model(options={"clipvalue": 1e-4, "weight_decay": None})
    before = model.get_weights()[0]
    x, y = subject.data()
    while (moves := np.abs(model.get_weights()[0] - before)).max() == 0:
        assert model.optimizer.iterations.numpy() < 10
        model.train_on_batch(x[:BATCH], y[:BATCH])
    np.testing.assert_allclose(moves[moves > 0], moves.max(), rtol=0.2)


@over(BARE)
def test_gradient_accumulation_acts_like_a_larger_batch(subject):
    x, y = subject.data()
    # Each batch twice in a row, so that both halves agree on the noise as well.
    x, y = (np.repeat(a.reshape(STEPS, 1, BATCH, -1), 2, 1).reshape(-1, a.shape[1]) for a in (x, y))
    large, steps = subject.traced_model(), Weights()
    subject.fit(large, x, y, batch_size=2 * BATCH, epochs=1)
    model = subject.model(options={"gradient_accumulation_steps": 2})
    start = model.get_weights()
    subject.fit(model, x, y, epochs=1, callbacks=[steps])
    seen = [weights[0] for weights in steps.seen]

    np.testing.assert_array_equal(seen[0], start[0])
    np.testing.assert_array_equal(seen[4], seen[3])
    travelled = max(np.abs(a - b).max() for a, b in zip(large.get_weights(), start))
    assert_weights(model, large.get_weights(), 0.25 * travelled)


@over(BARE)
def test_constraints_hold_and_ema_averages_the_reported_weights(subject):
    def constrained():
        head = keras.layers.Dense(1, kernel_constraint="non_neg", kernel_initializer="zeros")
        return keras.Sequential([keras.Input((5,)), layers()[0], head])

    model, steps = subject.model(constrained, {"use_ema": True, "ema_momentum": 0.5}), Weights()
    subject.fit(model, callbacks=[steps])
    average = steps.seen[0]
    for weights in steps.seen[1:]:
        average = [(old + new) / 2 for old, new in zip(average, weights)]
    assert_weights(model, average, 1e-5)
    kernels = np.array([weights[2] for weights in steps.seen[2:]])
    assert kernels.min() == 0 < kernels.max()


def test_ema_overwrites_the_weights_as_often_as_asked():
    subject, plain, overwritten = OURS["kfgrad"], Weights(), Weights()
    subject.fit(subject.traced_model(), epochs=1, callbacks=[plain])
    options = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}
    subject.fit(subject.model(options=options), epochs=1, callbacks=[overwritten])
    first, second = (weights[0] for weights in plain.seen[:2])
    np.testing.assert_allclose(overwritten.seen[1][0], (first + second) / 2, atol=1e-6)


@over(OURS, searches=True)
@pytest.mark.parametrize(
    "scheduler",
    [
        keras.callbacks.ReduceLROnPlateau,
        lambda: keras.callbacks.LearningRateScheduler(lambda _: 0.1),
    ],
    ids=["plateau", "scheduler"],
)
def test_a_search_refuses_rates_before_training(subject, scheduler):
    model = subject.model()
    with pytest.raises(ValueError, match="finds its own step size.*Remove it"):
        subject.fit(model, callbacks=[scheduler()])
    assert model.optimizer.iterations.numpy() == 0
    with pytest.raises(ValueError, match="learning_rate"):
        subject.optimizer(learning_rate=keras.optimizers.schedules.CosineDecay(0.1, 10))
    with pytest.raises(ValueError, match="learning_rate"):
        model.optimizer.learning_rate = 0.1


@over(some("kfgrad", "kfhess", "adabayes fp", "elementwise"))
def test_a_scheduler_sets_the_rate(subject):
    model, seen = subject.traced_model(), []
    start = model.get_weights()
    halt = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * (epoch == 0) + 1e-12)
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model.get_weights()))
    subject.fit(model, callbacks=[halt, note])
    assert np.abs(seen[0][0] - start[0]).max() > 0.01
    assert_weights(model, seen[0], 1e-6)


@over(BARE)
def test_freezing_and_unfreezing(subject):
    model = subject.model()
    subject.fit(model, epochs=1)
    model.layers[0].trainable = False
    frozen = model.layers[0].get_weights()
    model.compile(model.optimizer, "mse")
    subject.fit(model, epochs=1)
    assert_weights(model.layers[0], frozen)

    model.layers[0].trainable = True
    model.compile(subject.optimizer(), "mse")
    subject.fit(model, epochs=3)
    assert not np.array_equal(model.layers[0].get_weights()[0], frozen[0])


@over(BARE)
def test_hand_written_loop_matches_fit(subject):
    keras.utils.set_random_seed(0)
    model, optimizer = network(), subject.optimizer()

    @tf.function
    def step(x, y):
        with tfprobopt.training_step(model, (x, y), optimizer):
            with tf.GradientTape() as tape:
                value = tf.reduce_mean(tf.square(model(x) - y))
            gradients = tape.gradient(value, model.trainable_weights)
            optimizer.apply_gradients(zip(gradients, model.trainable_weights))

    for batch in tf.data.Dataset.from_tensor_slices(subject.data()).batch(BATCH).repeat(2):
        step(*batch)
    assert_reproduces(subject, model)
    with pytest.raises(RuntimeError, match="training_step"):
        optimizer.apply(model.get_weights(), model.trainable_weights)


@over(MAIN | OBSERVED)
def test_other_backends_are_refused(subject, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        subject.optimizer(), subject.callbacks()
