"""Statistics under Keras's ways of weighting and combining losses, and the public interface."""

import keras
import layer_cases
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from oracle import assert_close, per_example

import tfprobopt

pytestmark = pytest.mark.usefixtures("float64")
random = np.random.default_rng(0)
X, Y, WEIGHTS = random.normal(size=(6, 4)), random.normal(size=(6, 2)), random.uniform(0, 2, 6)


def network(loss="mse"):
    stack = [layers.Dense(3, "tanh"), layer_cases.Scale(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(loss=loss)
    return model


def assert_variances(found, losses, gradients):
    assert_close(found.loss_variance, losses.var(ddof=1))
    for variance, expected in zip(found.gradient_variances, gradients, strict=True):
        assert_close(variance, expected.var(0, ddof=1))


@pytest.mark.parametrize(
    "loss",
    [
        "mse",
        keras.losses.Huber(reduction="sum", dtype="float64"),
        keras.losses.Huber(reduction=None, dtype="float64"),
    ],
    ids=["mean", "sum", "none"],
)
def test_reductions_and_sample_weights(loss):
    model = network(loss)
    found = tfprobopt.gradient_statistics(model, X, Y, WEIGHTS)
    assert_variances(found, *per_example(model, X, Y, WEIGHTS))


def test_a_loss_function_that_reduces_the_batch_itself():
    model = network(lambda y_true, y_pred: ops.mean(ops.abs(y_true - y_pred)))
    assert_variances(tfprobopt.gradient_statistics(model, X, Y), *per_example(model, X, Y))


def test_several_outputs_with_loss_weights_and_dict_inputs():
    inputs = {name: keras.Input((4,), name=name) for name in "ab"}
    shared = layers.Dense(3, "tanh")
    hidden = shared(inputs["a"]) + shared(inputs["b"])
    model = keras.Model(
        inputs, {"value": layers.Dense(2)(hidden), "label": layers.Dense(3, "softmax")(hidden)}
    )
    model.compile(
        loss={"value": "mse", "label": "sparse_categorical_crossentropy"},
        loss_weights={"value": 0.3, "label": 2.0},
    )
    x, y = {"a": X, "b": X[::-1].copy()}, {"value": Y, "label": np.arange(6) % 3}
    assert_variances(tfprobopt.gradient_statistics(model, x, y), *per_example(model, x, y))


def test_a_model_whose_only_loss_is_added():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layer_cases.Penalised()])
    model.compile()
    assert_variances(tfprobopt.gradient_statistics(model, X), *per_example(model, X, None))


def test_a_weight_that_an_inner_gradient_uses_is_not_mistaken_for_exact():
    class Slope(layers.Layer):
        def build(self, shape):
            self.dense = layers.Dense(2, "tanh")

        def call(self, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = self.dense(x)
            return y + tape.gradient(y, x)[:, :2]

    model = keras.Sequential([keras.Input((4,)), Slope()])
    model.compile(loss="mse")
    assert_variances(tfprobopt.gradient_statistics(model, X, Y), *per_example(model, X, Y))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("mode", ["full", "activations"])
def test_rematerialized_layers_have_the_statistics_of_plain_ones(mode, traced):
    def stack():
        return [keras.Input((4,)), layers.Dense(3, "tanh"), layers.Dense(2)]

    with keras.RematScope(mode):
        # In a graph, Keras cannot rematerialize a nested model.
        inner = stack()[1] if traced else keras.Sequential(stack()[:2])
    model, plain = keras.Sequential([stack()[0], inner, stack()[2]]), keras.Sequential(stack())
    plain.set_weights(model.get_weights())
    plain.compile(loss="mse")

    def noise(x, y, seed):
        with tfprobopt.Recording((x, y), model, seed=seed) as recording:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero")
            found = recording.statistics(model.trainable_weights, 1 if traced else None)
            return found.gradient_noise

    run = tf.function(noise) if traced else noise
    seeds = map(tf.constant, range(400 if traced else 1))
    samples = [run(tf.constant(X), tf.constant(Y), seed) for seed in seeds]
    for found, expected in zip(zip(*samples), per_example(plain, X, Y)[1], strict=True):
        assert_close(6 * np.mean(found, 0), expected.var(0, ddof=1), 0.2 if traced else 1e-5)


def test_a_gradient_of_the_weights_inside_the_loss():
    model, x = network(), tf.constant(X)

    def losses(x):
        with tf.GradientTape() as inner:
            outputs = model(x)
            first = tf.reduce_sum(model(tf.constant(X[:1])))
        slope = inner.gradient(first, model.trainable_weights[0])
        return tf.reduce_sum(outputs, 1) * tf.reduce_sum(x @ slope, 1)

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(x))
        return tape.gradient(loss, model.trainable_weights)

    with tfprobopt.Recording(x, model) as recording:
        gradients(x)
    found = recording.statistics(model.trainable_weights, None).gradient_noise
    for noise, expected in zip(found, zip(*(gradients(x[i : i + 1]) for i in range(6)))):
        assert_close(6 * noise, np.var(expected, 0, ddof=1))


def test_a_batch_that_a_graph_captures_has_its_spread():
    model, x, y = network(), tf.constant(X), tf.constant(Y)

    @tf.function
    def loss_noise():
        with tfprobopt.Recording((x, y), model) as recording:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            tape.gradient(loss, model.trainable_weights)
        return recording.statistics(model.trainable_weights).loss_noise

    assert_close(6 * loss_noise(), per_example(model, X, Y)[0].var(ddof=1))


def test_a_weight_tied_inside_a_nested_function():
    class Tied(keras.Model):
        def build(self, shape):
            self.dense = layers.Dense(2)
            self.again = tf.function(lambda x: tf.matmul(tf.sin(x), self.dense.kernel))

        def call(self, x):
            return self.dense(x) + self.again(x)

    model = Tied()
    model.compile(loss="mse")
    found = tfprobopt.gradient_statistics(model, X, Y)
    assert found.exact == [False, True]
    assert_variances(found, *per_example(model, X, Y))


def test_batch_norm_gives_each_examples_term_in_the_layers_sum():
    dense, norm = layers.Conv1D(2, 1), layers.BatchNormalization(gamma_initializer="random_normal")
    model = keras.Sequential([keras.Input((3, 4)), dense, norm])
    model.compile(loss="mse")
    x, y = random.normal(size=(6, 3, 4)), random.normal(size=(6, 3, 2))

    # Give every example its own copy of the weights, and differentiate the batch's loss.
    copies = [tf.Variable(np.stack([w.numpy()] * 6)) for w in model.trainable_weights]
    with tf.GradientTape() as tape:
        kernel, bias, gamma, beta = copies
        hidden = x @ kernel[:, 0] + bias[:, None]
        mean, variance = tf.nn.moments(hidden, [0, 1])
        output = (hidden - mean) / tf.sqrt(variance + norm.epsilon) * gamma[:, None] + beta[:, None]
        losses = tf.reduce_mean((output - y) ** 2, [1, 2])
    found = tfprobopt.gradient_statistics(model, x, y)
    assert all(found.exact)
    assert_variances(found, losses.numpy(), [g.numpy() for g in tape.gradient(losses, copies)])


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU, layers.SimpleRNN])
@pytest.mark.parametrize("options", [{"dropout": 0.5}, {"stateful": True}], ids=str)
def test_the_recurrent_loop_equals_keras_with_dropout_and_state(kind, options):
    model = keras.Sequential([keras.Input((3, 4), batch_size=6), kind(2, **options)])
    model.compile(loss="mse")
    x = random.normal(size=(6, 3, 4))
    model(x)
    found = tfprobopt.gradient_statistics(model, x, Y)
    assert all(found.exact)
    assert_close(found.loss, model.compute_loss(x, Y, model(x, training=True)))


def test_nothing_in_the_model_changes():
    stack = [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5)]
    inputs = keras.Input((4,))
    hidden = layer_cases.chain(*stack)(inputs)
    model = keras.Model(inputs, [layers.Dense(2)(hidden), layers.Dense(2)(hidden)])
    model.compile(loss=["mse", "mae"])
    model.evaluate(X, [Y, Y], verbose=0)
    before = [variable.numpy() for variable in model.variables + model.metrics_variables]
    tfprobopt.gradient_statistics(model, X, [Y, Y])
    for variable, value in zip(model.variables + model.metrics_variables, before, strict=True):
        np.testing.assert_array_equal(variable, value)


def test_inputs_as_users_bring_them():
    model = keras.Sequential([layers.Dense(1, "sigmoid")])
    model.compile(loss="binary_crossentropy")
    x, y = np.arange(12.0).reshape(4, 3) % 5, np.array([[0.0], [1.0], [1.0], [0.0]])
    expected = tfprobopt.gradient_statistics(model, x, y).gradient_variances[0]
    for other in [
        (x.astype("uint8"), y[:, 0].astype(bool)),
        (x.tolist(), [0, 1, 1, 0]),
        (tf.constant(x, tf.float32), tf.constant([0, 1, 1, 0])),
    ]:
        assert_close(tfprobopt.gradient_statistics(model, *other).gradient_variances[0], expected)


def test_bad_input_names_the_remedy():
    with pytest.raises(ValueError, match="at least two"):
        tfprobopt.gradient_statistics(network(), X[:1], Y[:1])
    with pytest.raises(ValueError, match="compile"):
        tfprobopt.gradient_statistics(keras.Sequential([layers.Dense(2)]), X, Y)
    with pytest.raises(TypeError, match="take a batch"):
        tfprobopt.gradient_statistics(network(), tf.data.Dataset.from_tensors((X, Y)))
    with pytest.raises(TypeError, match="convert_to_tensor"):
        tfprobopt.Recording((X, Y))
    with pytest.raises(TypeError, match="layer classes"):
        tfprobopt.register_rule(lambda call: [])


def test_a_registered_rule_is_used_and_listed():
    class Affine(layers.Layer):
        def build(self, shape):
            self.matrix = self.add_weight(shape=(shape[-1], 2), name="matrix")
            self.shift = self.add_weight(shape=(2,), name="shift")
            self.gain = self.add_weight(shape=(), initializer="ones", name="gain")

        def call(self, x):
            return (self.gain * x) @ self.matrix + self.shift

    model = keras.Sequential([keras.Input((4,)), Affine(name="own")], name="net")
    model.compile(loss="mse")
    assert not any(exact for _, exact in tfprobopt.rule_coverage(model))

    @tfprobopt.register_rule(Affine)
    def rule(call):
        yield (
            call.layer.matrix,
            tfprobopt.Outer(call.layer.gain * call.inputs, call.output_gradient),
        )
        yield call.layer.shift, call.output_gradient

    expected = [("net/own/matrix", True), ("net/own/shift", True), ("net/own/gain", False)]
    assert tfprobopt.rule_coverage(model) == expected
    assert_variances(tfprobopt.gradient_statistics(model, X, Y), *per_example(model, X, Y))


def test_a_rule_of_the_wrong_shape_is_refused():
    class Shift(layer_cases.Scale):
        pass

    tfprobopt.register_rule(Shift)(
        lambda call: [(call.layer.factor, tf.reduce_sum(call.output_gradient, 0))]
    )
    with pytest.raises(ValueError, match="factor.*batch"):
        tfprobopt.rule_coverage(keras.Sequential([keras.Input((4,)), Shift()]))


def test_own_layers_emit_second_moments_without_being_listed(tmp_path):
    own = tfprobopt.layers
    stack = [
        own.Embedding(5, 3),
        own.Conv1D(2, 2),
        own.LayerNormalization(),
        layers.Flatten(),
        own.Dense(2),
    ]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    model.compile(loss="mse")
    ids = random.integers(0, 5, (6, 4))
    x, y = tf.constant(ids), tf.constant(Y)
    with tfprobopt.Recording((x, y)) as recording:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((layer_cases.chain(*stack)(x) - y) ** 2)
        tape.gradient(loss, model.trainable_weights)
    found = recording.statistics(model.trainable_weights)

    assert all(found.exact)
    for moment, gradients in zip(found.second_moments, per_example(model, ids, Y)[1]):
        assert_close(moment, np.mean(gradients**2, 0))
    model.save(tmp_path / "model.keras")
    assert type(keras.models.load_model(tmp_path / "model.keras").layers[0]) is own.Embedding


def test_a_huge_vocabulary_needs_no_table_for_each_example():
    model = keras.Sequential([layers.Embedding(1_000_000, 2)])  # 320 GB for all the examples
    model.compile(loss="mse")
    ids = random.integers(0, 1000, 20_000)
    found = tfprobopt.gradient_statistics(model, ids, np.ones((len(ids), 2)))
    gradients = (ids == 7)[:, None] * (model.get_weights()[0][7] - 1)
    assert_close(found.gradient_variances[0][7], gradients.var(0, ddof=1))
