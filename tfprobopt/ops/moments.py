"""From the moments of per-example gradients to their variance."""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.ops import device


class Moments(NamedTuple):
    """The moments of one weight's per-example gradients g_i, without any penalty's gradient.

    Attributes:
        mean: The mean of g_i.
        squares: The sum of (g_i / size)², which is the second moment divided by `size`.
    """

    mean: tf.Tensor
    squares: tf.Tensor

    def noise(self, size: tf.Tensor) -> tf.Tensor:
        """Returns the variance of `mean`, estimated without bias."""
        size = tf.cast(size, self.mean.dtype)
        scatter = self.squares * size - tf.square(self.mean)
        # What is left of equal gradients after the subtraction is rounding error.
        single = 6e-3 if device.multiplies_in_tf32() else 2e-6
        rounding = 4e-15 if self.mean.dtype == tf.float64 else single
        scatter = tf.where(scatter <= rounding * self.squares * size, 0 * scatter, scatter)
        return scatter / tf.maximum(size - 1, 1)


def noises(moments: list[Moments], size: tf.Tensor) -> list[tf.Tensor]:
    return [moment.noise(size) for moment in moments]
