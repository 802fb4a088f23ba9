"""Models and arguments that Keras's own optimizers accept, and that must work here too."""

import contextlib
import enum
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from subjects import BATCH, Subject, assert_weights, network

import tfprobopt

X = np.random.default_rng(0).normal(size=(640, 4)).astype("float32")
Y = X.sum(1, keepdims=True)


class InputGradientModel(keras.Model):
    """Its output is its network's derivative by the first input, as in physics-informed models."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(16, "tanh"), layers.Dense(1, use_bias=False)

    def call(self, inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            potential = self.head(self.hidden(inputs))
        return tape.gradient(potential, inputs)[:, :1]


class ClippingModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(16, "relu"), layers.Dense(1)

    def call(self, inputs):
        return self.head(self.hidden(inputs))

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
        gradients = [tf.clip_by_norm(g, 5.0) for g in tape.gradient(loss, self.trainable_weights)]
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss}


@pytest.mark.oldest_keras
@pytest.mark.parametrize("model_class", [InputGradientModel, ClippingModel])
@pytest.mark.parametrize("uses_search", [True, False], ids=["search", "adam with callbacks"])
def test_an_unbuilt_model_may_use_the_value_of_a_gradient(model_class, uses_search):
    model = model_class()
    model.compile(
        tfprobopt.ProbLineSearchSOAP() if uses_search else keras.optimizers.Adam(0.05), "mse"
    )
    callbacks = [] if uses_search else [tfprobopt.EBStopping(), tfprobopt.GradientMonitor()]
    model.fit(X, Y, epochs=10, callbacks=callbacks, verbose=0)
    assert np.mean(np.square(model(tf.constant(X)) - Y)) < 0.2 * Y.var()


class ProbedAutoencoder(keras.Model):
    """Two updates in a step. Neither optimizer is the compiled one, and the encoder is unbuilt."""

    def __init__(self, create_optimizer, normalizes=False):
        super().__init__()
        norm = [layers.BatchNormalization(momentum=0.5, name="norm")] * normalizes
        self.encoder = keras.Sequential([*norm, layers.Dense(4, name="dense")], name="encoder")
        self.probe = keras.Sequential(
            [keras.Input((4,)), layers.Dense(1, name="dense")], name="probe"
        )
        self.encoder_optimizer, self.probe_optimizer = create_optimizer(), create_optimizer()

    def update(self, part, optimizer, inputs, targets):
        is_ours = isinstance(optimizer, tfprobopt.ProbLineSearch)
        step = tfprobopt.training_step(part, (inputs, targets), optimizer)
        with step if is_ours else contextlib.nullcontext():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(part(inputs, training=True) - targets))
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return loss

    def train_step(self, data):
        x, y = data
        return {
            "encoder_loss": self.update(self.encoder, self.encoder_optimizer, x, x),
            "probe_loss": self.update(self.probe, self.probe_optimizer, self.encoder(x), y),
        }


@pytest.mark.oldest_keras
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(
    "create_optimizer",
    [lambda: keras.optimizers.Adam(0.05), tfprobopt.ProbLineSearchSGD],
    ids=["adam", "search"],
)
def test_callbacks_observe_every_update_of_a_step_and_change_none(create_optimizer, normalizes):
    def fit_model(*callbacks):
        keras.utils.set_random_seed(0)
        model = ProbedAutoencoder(create_optimizer, normalizes)
        model.compile()
        options = {"epochs": 5, "shuffle": False, "verbose": 0}
        return model, model.fit(X, Y, callbacks=list(callbacks), **options).history

    expected, _ = fit_model()
    stopping = tfprobopt.EBStopping("epoch", start_from_epoch=9)
    model, history = fit_model(stopping, tfprobopt.GradientMonitor(every=1))
    assert_weights(model, expected.get_weights(), 1e-3)
    assert history["probe_loss"][-1] < 0.2 * Y.var()
    assert np.isfinite(history["eb_criterion"]).all()
    for name in "snr/encoder/dense", "snr/probe/dense":
        assert history[name][0] > 0.5


def test_gradients_may_all_be_taken_before_the_first_update():
    class TwoHeads(keras.Model):
        def __init__(self):
            super().__init__()
            self.heads = [layers.Dense(1, name=name) for name in ("signal", "noise")]
            self.head_optimizers = [keras.optimizers.SGD(0.0) for _ in self.heads]

        def train_step(self, data):
            with tf.GradientTape(persistent=True) as tape:
                losses = [
                    tf.reduce_mean((h(data[0]) - t) ** 2) for h, t in zip(self.heads, data[1])
                ]
            gradients = [tape.gradient(v, head.weights) for v, head in zip(losses, self.heads)]
            for optimizer, gradient, head in zip(self.head_optimizers, gradients, self.heads):
                optimizer.apply(gradient, head.weights)
            return {}

    model, noise = TwoHeads(), np.random.default_rng(1).normal(0, 100, Y.shape)
    model.compile()
    logs = model.fit(
        X, (10 * Y, noise), callbacks=[tfprobopt.GradientMonitor(1)], verbose=0
    ).history
    assert logs["snr/signal"][0] > 3 and logs["snr/noise"][0] < 1


def test_a_traced_loop_asks_for_a_built_model():
    model, optimizer = ProbedAutoencoder(list), tfprobopt.ProbLineSearchSOAP()

    @tf.function(autograph=False)
    def train_step(x):
        with tfprobopt.training_step(model, x, optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model.encoder(x) ** 2)
            optimizer.apply(tape.gradient(loss, model.encoder.weights), model.encoder.weights)

    with pytest.raises(ValueError, match="created 2 weights.*Build the model"):
        train_step(X)


def test_a_wrapped_optimizer_keeps_its_options_and_its_identity():
    adam = keras.optimizers.Adam(0.01, use_ema=True, gradient_accumulation_steps=2)
    config, subject = adam.get_config(), Subject(lambda: tfprobopt.ElementwiseEB(adam))
    model = subject.model()
    subject.fit(model)
    assert adam.get_config() == config and type(adam) is keras.optimizers.Adam
    assert model.optimizer.iterations == 4
    adam.learning_rate = 0.5
    assert model.optimizer.learning_rate == 0.5


class Rule(enum.StrEnum):
    PUBLISHED = "published"


@pytest.mark.parametrize(
    "optimizer_class, options",
    [
        (tfprobopt.ProbLineSearch, {"direction": "sgd", "rule": "published", "c1": 0.25}),
        (tfprobopt.ProbLineSearchSOAP, {"use_ema": True, "ema_overwrite_frequency": 3}),
        (tfprobopt.KFGrad, {"learning_rate": 0.5, "covariance": "diagonal", "clipnorm": 2.0}),
        (tfprobopt.KFHess, {"full_batch": True, "filter": "limited", "memory": 4}),
    ],
)
@pytest.mark.parametrize("convert", [np.array, lambda value: np.array(value)[()]])
def test_numpy_arguments_give_the_same_configuration(optimizer_class, options, convert):
    converted = {name: convert(value) for name, value in options.items()}
    actual, expected = (optimizer_class(name="a", **o).get_config() for o in (converted, options))
    assert json.dumps(actual) == json.dumps(expected)


def test_callbacks_take_numpy_scalars_and_optimizers_take_enumerations():
    stopping = tfprobopt.EBStopping(np.str_("epoch"), verbose=np.int64(1))
    assert (type(stopping.criterion), type(stopping.verbose)) == (str, int)
    assert type(tfprobopt.ProbLineSearch(rule=Rule.PUBLISHED).get_config()["rule"]) is str


def create_two_groups():
    search = tfprobopt.ProbLineSearchRMSprop
    return keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(search(), {".*bias": search()})
    )


def build_named_network():
    model = network()
    for weight, layer in zip(model.weights, ["hidden", "hidden", "head", "head"]):
        weight._path = f"{layer}/{weight.name}"
    return model


@pytest.mark.parametrize("create_optimizer", [create_two_groups, tfprobopt.ProbLineSearchSOAP])
def test_a_state_tree_resumes_a_run_in_another_optimizer_instance(create_optimizer):
    subject = Subject(create_optimizer)
    expected, resumed = (subject.model(build_named_network) for _ in range(2))
    subject.fit(expected)
    resumed.set_state_tree(expected.get_state_tree("numpy_array"))
    for model in expected, resumed:
        subject.fit(model)
    assert_weights(resumed, expected.get_weights(), 1e-6)


@pytest.mark.parametrize(
    "source, target",
    [
        (lambda: tfprobopt.ProbLineSearch(direction="sgd", name="a"), tfprobopt.ProbLineSearch),
        (tfprobopt.ProbLineSearchSOAP, tfprobopt.ProbLineSearchRMSprop),
        (keras.optimizers.Adam, tfprobopt.ProbLineSearchSGD),
        (lambda: tfprobopt.AdaBayesFP(name="a"), tfprobopt.AdaBayes),
    ],
)
def test_the_state_tree_of_another_optimizer_is_refused_and_changes_nothing(source, target):
    other, model = Subject(source).model(build_named_network), build_named_network()
    model.compile(target(name="a"), "mse")
    other.optimizer.build(other.trainable_weights)
    weights = model.get_weights()
    with pytest.raises(ValueError, match="not those of optimizer 'a'"):
        model.set_state_tree(other.get_state_tree())
    assert_weights(model, weights)


@pytest.mark.parametrize("updates_metric_first", [False, True])
def test_an_error_in_a_metric_leaves_a_finished_step(updates_metric_first):
    def check_labels(y_true, y_pred):
        return tf.gather([0.0], tf.cast(y_true[:, 0] > 50, tf.int32)) + y_pred[:, 0]

    class MetricFirst(keras.Sequential):
        def train_step(self, data):
            self.compute_metrics(*data, self(data[0]))
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return self.get_metrics_result()

    def build_model():
        model_class = MetricFirst if updates_metric_first else keras.Sequential
        return model_class([keras.Input((5,)), layers.Dense(1)])

    subject = Subject(tfprobopt.ProbLineSearchSOAP)
    x, y = subject.data()
    y[2 * BATCH] = 99
    model = subject.model(build_model, metrics=[check_labels])
    with pytest.raises(tf.errors.InvalidArgumentError):
        subject.fit(model, x, y)

    step_count = 2 if updates_metric_first else 3
    expected = subject.model(build_model)
    subject.fit(expected, x[: step_count * BATCH], y[: step_count * BATCH], epochs=1)
    for actual_value, expected_value in zip(
        *(m.weights + m.optimizer.variables for m in (model, expected)), strict=True
    ):
        np.testing.assert_allclose(actual_value, expected_value, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_metric_may_create_its_variables_after_the_update(jit_compile):
    subject = Subject(tfprobopt.ProbLineSearchSGD, lambda: [tfprobopt.EBStopping()])
    history = subject.fit(subject.model(metrics=["mse"], jit_compile=jit_compile))
    assert history["mse"] == pytest.approx(history["loss"])


def test_a_layer_may_be_named_like_the_optimizers_state():
    weights = keras.Sequential([keras.Input((2,)), layers.Dense(1)], name="state_model").weights
    optimizer = tfprobopt.ProbLineSearchSOAP(use_ema=True)
    optimizer.build(weights)
    assert sum(variable.name.endswith("_average") for variable in optimizer.variables) == 2
