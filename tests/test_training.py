"""Attaching to models and steps of less usual kinds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import sparse
from subjects import OBSERVED

import tfprobopt

random = np.random.default_rng(0)
X = random.normal(size=(32, 4)).astype("float32")
Y = X.sum(1)


def test_sequences_of_changing_length():
    def batches():
        for length in [3, 5, 4, 6] * 15:
            ids = random.integers(1, 5, (random.integers(7, 9), length))
            yield ids, (ids[:, :1] - 2.5).astype("float32")

    stack = [
        layers.Embedding(5, 4),
        layers.Conv1D(4, 2, padding="same"),
        layers.Dense(4),
    ]
    model = keras.Sequential([*stack, layers.GRU(4, go_backwards=True), layers.Dense(1)])
    model.compile(tfprobopt.ProbLineSearchRMSprop(), "mse")
    stopping = tfprobopt.EBStopping(start_from_epoch=2)
    history = model.fit(
        batches(), steps_per_epoch=30, epochs=2, shuffle=False, verbose=0, callbacks=[stopping]
    ).history
    assert history["loss"][1] < 0.5 * history["loss"][0]
    assert np.isfinite(history["eb_criterion"]).all()


def test_sparse_and_text_inputs_have_the_statistics_of_dense_ones():
    words = np.array(["a b", "b c c", "a", "c a"])
    vectorize = layers.TextVectorization(vocabulary=["a", "b", "c"], output_mode="count")
    counts, head = vectorize(words).numpy().astype("float32"), layers.Dense(1)
    matrix = sparse.coo_matrix(counts)
    variances = []
    for before, x in [
        ([], counts),
        ([], tf.SparseTensor(np.c_[matrix.row, matrix.col], matrix.data, matrix.shape)),
        ([keras.Input((), dtype="string"), vectorize], words),
    ]:
        model = keras.Sequential([*before, head])
        model.compile(loss="mse")
        variances.append(tfprobopt.gradient_statistics(model, x, Y[:4]).gradient_variances[0])
    np.testing.assert_allclose(variances[1:], [variances[0]] * 2, rtol=1e-4)


def test_a_hand_written_loop_trains_loose_variables():
    weights, optimizer = tf.Variable(tf.zeros(4)), tfprobopt.ProbLineSearchSGD()
    optimizer.build([weights])
    x, y = tf.constant(X), tf.constant(Y)

    @tf.function
    def step():
        with tfprobopt.training_step([], (x, y), optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2)
            optimizer.apply([tape.gradient(loss, weights)], [weights])

    for _ in range(300):
        step()
    np.testing.assert_allclose(weights, 1, atol=0.02)


def apply_twice(gradient, apply, weights):
    for _ in range(2):
        apply(gradient(weights), weights)


def apply_a_stale_gradient(gradient, apply, weights):
    apply(gradient(weights[:1]) + gradient(weights[1:]), weights)


@pytest.mark.parametrize(
    "misuse, message",
    [
        (apply_twice, "exactly once"),
        (apply_a_stale_gradient, "in one call"),
        (lambda gradient, apply, weights: gradient(weights), "never called `apply`"),
        (lambda gradient, apply, weights: apply(weights, weights), "No gradient was recorded"),
    ],
)
def test_steps_that_cannot_work_are_refused(misuse, message):
    model, optimizer = keras.Sequential([keras.Input((4,)), layers.Dense(1)]), tfprobopt.KFGrad()
    x = tf.constant(X)
    with pytest.raises(RuntimeError, match=message), tfprobopt.training_step(model, x, optimizer):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        misuse(
            lambda weights: tape.gradient(loss, weights), optimizer.apply, model.trainable_weights
        )


def test_float8_scales_are_refused():
    scale = keras.Variable(1.0)
    scale.overwrite_with_gradient = True
    with pytest.raises(ValueError, match="float8"):
        tfprobopt.AdaBayes().build([scale])


def test_a_second_fit_reuses_the_observers_traces_and_none_of_their_state():
    subject, traces = OBSERVED["stock adam"], []

    def counting(y_true, y_pred):
        traces.append(None)
        return keras.losses.mean_squared_error(y_true, y_pred)

    model = subject.model(loss=counting)
    model.optimizer.build(model.trainable_weights)
    variables = model.weights + model.optimizer.variables
    start = [variable.numpy() for variable in variables]
    first, traced = subject.fit(model), len(traces)
    for variable, value in zip(variables, start):
        variable.assign(value)
    assert subject.fit(model) == first and len(traces) == traced

    subject.bare().fit(model, callbacks=[tfprobopt.EBStopping("minibatch", smoothing=0.5)])
    assert len(traces) > traced
