"""How much of a batch's gradient is signal, and how Gaussian its noise is."""

import tensorflow as tf

from tfprobopt.ops.tensors import Tensors, dot, total

# A mean's skewness and excess kurtosis both approach 1 when one example dominates the batch.
_NEAR_GAUSSIAN = 0.5
_PRIME = 1_000_003


def signal_to_noise(gradients: Tensors, noises: Tensors) -> tf.Tensor:
    """The squared true gradient over the variance of its estimate; NaN without any noise.

    The batch's squared gradient holds both, hence the subtraction. The result can be negative.
    """
    noise = total(noises)
    ratio = total([tf.square(gradient) for gradient in gradients]) / noise - 1
    return tf.where(noise > 0, ratio, tf.constant(float("nan"), tf.float64))


def agreement(first: Tensors, second: Tensors) -> tf.Tensor:
    """For the gradients of a batch's two halves, about r / (r + 2) at a signal-to-noise ratio r."""
    return 2 * dot(first, second) / (dot(first, first) + dot(second, second))


def scrambled_signs(like: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Integer arithmetic, as TensorFlow's random numbers differ under XLA."""
    codes = (tf.range(like.shape.num_elements(), dtype=tf.int64) + 104_729 * (seed + 1)) % _PRIME
    bits = codes * codes % _PRIME * codes % _PRIME % 2
    return tf.reshape(tf.cast(2 * bits - 1, like.dtype), like.shape)


def shape_of_mean(powers: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Skewness and excess kurtosis of the mean of `size` values, from their first four moments."""
    mean, second, third, fourth = tf.unstack(powers)
    variance, size = second - mean**2, tf.cast(size, tf.float64)
    skewness = (third - 3 * mean * second + 2 * mean**3) / variance**1.5
    kurtosis = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2
    return skewness / tf.sqrt(size), (kurtosis - 3) / size


def is_near_gaussian(powers: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """1 or 0, or NaN for values that are all equal."""
    departure = tf.reduce_max(tf.abs(shape_of_mean(powers, size)))
    verdict = tf.cast(departure < _NEAR_GAUSSIAN, tf.float64)
    return tf.where(powers[1] > powers[0] ** 2, verdict, tf.constant(float("nan"), tf.float64))
