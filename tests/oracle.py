"""Per-example losses and gradients the slow way: one example at a time."""

import keras
import numpy as np
import tensorflow as tf


def per_example(model, x, y, sample_weight=None):
    """Returns the examples' losses, and for each weight their gradients, stacked."""
    losses, gradients = [], []
    for i in range(len(keras.tree.flatten(x)[0])):
        one = keras.tree.map_structure(
            lambda part, i=i: None if part is None else tf.constant(part[i : i + 1]),
            (x, y, sample_weight),
        )
        with tf.GradientTape() as tape:
            loss = model.compute_loss(one[0], one[1], model(one[0], training=True), one[2])
        losses.append(float(tf.reduce_sum(loss)))
        found = tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero")
        gradients.append([tf.convert_to_tensor(gradient).numpy() for gradient in found])
    return np.array(losses), [np.stack(stack) for stack in zip(*gradients)]


def assert_close(actual, expected, tolerance=1e-5):
    """Relative to the largest expected magnitude, with room for a zero's rounding."""
    scale = np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-13)
