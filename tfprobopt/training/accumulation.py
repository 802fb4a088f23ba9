"""`gradient_accumulation_steps`: several batches as one measurement."""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.moments import Measurement
from tfprobopt.ops.tensors import Tensors, all_finite, select, zeros_like


class Tally(NamedTuple):
    batches: tf.Tensor
    size: tf.Tensor
    loss: tf.Tensor  # summed over the examples


def accumulate(
    tally: Tally, sums: Tensors, batch: Measurement, steps: int
) -> tuple[Tally, Tensors, Measurement]:
    """Adds `batch` to the tally and the sums, and returns those with the measurement so far.

    The direction is known only at the last of the batches, so that one's noise stands for all.
    A non-finite batch ends the accumulation at once.
    """
    size = tf.cast(batch.size, tf.float64)
    tally = Tally(tally.batches + 1, tally.size + size, tally.loss + size * batch.loss)
    sums = [old + tf.cast(size, g.dtype) * g for old, g in zip(sums, batch.applied)]
    ready = (batch.ready & (tally.batches >= steps)) | ~all_finite([tally.loss, sums])
    gradients, share = [s / tf.cast(tally.size, s.dtype) for s in sums], size / tally.size
    loss_noise, concentration, gradient_noise = tf.nest.map_structure(
        lambda noise: None if noise is None else noise * tf.cast(share, noise.dtype),
        (batch.loss_noise, batch.loss_concentration, batch.gradient_noise),
    )
    batch = batch._replace(
        loss=tally.loss / tally.size,
        size=tf.cast(tally.size, tf.int32),
        ready=ready,
        gradients=gradients,
        applied=gradients,
        loss_noise=loss_noise,
        loss_concentration=concentration,
        gradient_noise=gradient_noise,
    )
    return *select(ready, zeros_like((tally, sums)), (tally, sums)), batch
