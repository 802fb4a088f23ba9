"""Gives a custom layer its own rule, which saves the fallback's second backward pass."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

import tfprobopt


class Quadratic(keras.layers.Layer):
    """Adds a linear map of the squared inputs to a linear map of the inputs."""

    def build(self, shape: tuple) -> None:
        self.linear = self.add_weight(shape=(shape[-1], 1), name="linear")
        self.square = self.add_weight(shape=(shape[-1], 1), name="square")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs @ self.linear + tf.square(inputs) @ self.square


model = keras.Sequential([keras.Input((4,)), Quadratic()])
model.compile(tfprobopt.ProbLineSearchRMSprop(), "mse")
x = np.random.default_rng(0).normal(size=(640, 4))
y = x[:, 0] - x[:, 1] ** 2
without_rule = tfprobopt.gradient_statistics(model, x[:8], y[:8])


@tfprobopt.register_rule(Quadratic)
def quadratic_rule(call: tfprobopt.LayerCall) -> Iterator[tuple]:
    yield call.layer.linear, tfprobopt.Outer(call.inputs, call.output_gradient)
    yield call.layer.square, tfprobopt.Outer(tf.square(call.inputs), call.output_gradient)


# Without a rule the variances come from a loop over the examples, which checks the rule.
with_rule = tfprobopt.gradient_statistics(model, x[:8], y[:8])
np.testing.assert_allclose(with_rule.gradient_variances, without_rule.gradient_variances, 1e-3)
print(tfprobopt.rule_coverage(model))

loss = model.fit(x, y, epochs=10, verbose=0).history["loss"][-1]
print(f"Loss: {loss:.4f}")
