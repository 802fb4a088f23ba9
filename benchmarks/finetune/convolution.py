"""Convolutions as matrix products. On tiny images a CPU differentiates those six times as fast."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf

_convolve = keras.layers.Conv2D.convolution_op


def _as_product(layer: keras.layers.Conv2D, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    height, width, channels, filters = kernel.shape
    (stride, _), pads = layer.strides, layer.padding == "same" and height > 1
    if channels < 64 or (pads and stride > 1):
        return _convolve(layer, images, kernel)
    images = (
        tf.pad(images, [[0, 0], [height // 2] * 2, [width // 2] * 2, [0, 0]]) if pads else images
    )
    rows, columns = images.shape[1] - height + 1, images.shape[2] - width + 1
    shifts = np.ndindex(height, width)
    patches = [images[:, i : i + rows : stride, j : j + columns : stride] for i, j in shifts]
    return tf.tensordot(tf.concat(patches, -1), tf.reshape(kernel, [-1, filters]), 1)


def as_products() -> mock._patch:
    return mock.patch.object(keras.layers.Conv2D, "convolution_op", _as_product)
