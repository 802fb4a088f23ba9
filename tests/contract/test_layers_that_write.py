"""What a layer writes in the forward pass stays, as it does under Keras's optimizers."""

import keras
import numpy as np
import pytest
from keras import layers
from subjects import BATCH, MAIN, OURS, Subject, Weights, loss, over, some

import tfprobopt

WRITERS = some("search soap", "search published", "kfgrad", "elementwise")


class Writer(layers.Dense):
    """Counts its calls, clips its kernel, and on its third call sets a bias that nothing trains."""

    def build(self, shape):
        super().build(shape)
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.calls.assign_add(1.0)
            self.kernel.assign(keras.ops.clip(self.kernel, -0.3, 0.3))
            self.bias.assign(keras.ops.where(self.calls == 3, 7.0, self.bias))
        return keras.ops.tanh(x @ self.kernel + 0 * self.bias)


def with_head(*stack):
    return lambda: keras.Sequential([keras.Input((5,)), *stack, layers.Dense(1)])


@over(WRITERS)
def test_counts_projections_and_assignments_stay(subject):
    writer = Writer(6)
    model, (x, y) = subject.model(with_head(writer)), subject.data(20)
    before = loss(model, x, y)
    subject.bare().fit(model, x, y)
    assert writer.calls.numpy() == 40
    assert np.abs(writer.kernel).max() < 0.3 + 0.1  # one step may follow the last clipping
    assert loss(model, x, y) < 0.5 * before
    if subject is not OURS["search published"]:  # which may reject the third trial, writes and all
        np.testing.assert_allclose(writer.bias, 7.0, rtol=1e-5)


@over(MAIN | {"kfgrad": Subject(lambda: tfprobopt.KFGrad(0.03, "diagonal"))})
def test_under_spectral_normalization_the_model_is_the_one_that_was_logged(subject):
    dense = layers.Dense(6, "tanh")
    model, (x, y) = subject.model(with_head(layers.SpectralNormalization(dense))), subject.data(20)
    history = subject.bare().fit(model, x, 3 * y, epochs=15)
    assert loss(model, x, 3 * y) < 1.3 * history["loss"][-1] < 0.4 * history["loss"][0]
    assert np.linalg.norm(dense.kernel, 2) == pytest.approx(1, abs=0.15)

    before = model.get_weights()
    tfprobopt.gradient_statistics(model, x[:2], y[:2])
    np.testing.assert_equal(model.get_weights(), before)


def test_an_rnn_keeps_up_with_the_data_through_rejected_and_bad_batches():
    subject, rnn = OURS["search published"], layers.SimpleRNN(3, stateful=True)
    stack = [keras.Input((5,), batch_size=BATCH), layers.Reshape((5, 1)), rnn, layers.Dense(1)]
    rnn.trainable, (x, _) = False, subject.data()
    model, steps = subject.model(lambda: keras.Sequential(stack)), Weights()
    y = np.concatenate([model(batch) for batch in np.split(x, 4)]) + 1e-3
    y[-1], expected = np.nan, rnn.states[0].numpy()
    rnn.reset_states()
    states = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: states.append(rnn.states[0].numpy())
    )
    subject.fit(model, x, y, epochs=1, callbacks=[steps, note])
    np.testing.assert_equal(steps.seen[1], steps.seen[0])  # the first trial overshoots
    assert not np.allclose(states[1], states[0])
    np.testing.assert_allclose(states[-1], expected, atol=1e-6)
