"""What one batch tells the default rule."""

from typing import NamedTuple

import tensorflow as tf


class Evaluation(NamedTuple):
    """Float64 scalars. Noises are variances of batch means, and a `rms` is over all weights."""

    loss: tf.Tensor
    loss_noise: tf.Tensor
    size: tf.Tensor
    slope: tf.Tensor  # along the latest step's direction
    path_slope: tf.Tensor  # along y - x
    descent: tf.Tensor  # minus the slope along the direction of the next step
    descent_noise: tf.Tensor
    clip: tf.Tensor  # the factor that scales the gradient down, if it is a spike
    misled: tf.Tensor  # 1 if the running means hold a spike from the first batches
    gradient_rms: tf.Tensor
    direction_rms: tf.Tensor
    weight_rms: tf.Tensor

    @property
    def variance(self) -> tf.Tensor:
        """Of the examples' losses."""
        return self.loss_noise * (self.size - 1)

    @property
    def loss_scale(self) -> tf.Tensor:
        """The root mean square of the examples' losses."""
        return tf.sqrt(self.loss**2 + self.variance)
