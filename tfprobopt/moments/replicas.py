"""Sums over the global batch under `tf.distribute`, and no work at all without it."""

from typing import Any

import tensorflow as tf

from tfprobopt.ops.moments import Moments


class Replicas:
    """This replica's place in the global batch.

    Attributes:
        local_size: Examples on this replica.
        size: Examples on all replicas.
        offset: Examples on the replicas before this one.
    """

    def __init__(self, local_size: tf.Tensor, summed: bool, loss_scale: Any) -> None:
        self._context = tf.distribute.get_replica_context()
        replicas = self._context.num_replicas_in_sync
        self.local_size = self.size = local_size
        self.offset: tf.Tensor | int = 0
        self.distributed = replicas > 1
        # A replica's Keras loss is its sum, or its mean divided by the number of replicas.
        factor = None
        if self.distributed:
            index = self._context.replica_id_in_sync_group
            sizes = self.total(tf.one_hot(index, replicas) * tf.cast(local_size, tf.float32))
            sizes = tf.cast(sizes, tf.int32)
            self.size = tf.reduce_sum(sizes)
            self.offset = tf.gather(tf.cumsum(sizes, exclusive=True), index)
            factor = local_size * replicas / self.size
        if summed:
            factor = 1 / self.size
        if loss_scale is not None:
            factor = (1.0 if factor is None else factor) / tf.cast(loss_scale, tf.float64)
        self._factor = factor

    def scale(self, tensor: tf.Tensor) -> tf.Tensor:
        """Turns a quantity of this replica's loss into its part of the global mean."""
        if self._factor is None:
            return tensor
        return tensor * tf.cast(self._factor, tensor.dtype)

    def noise(self, shares: tf.Tensor) -> tf.Tensor:
        """Returns the variance of the global sum of which each example here has a share."""
        sums = self.total(Moments(tf.reduce_sum(shares), tf.reduce_sum(tf.square(shares))))
        return sums.noise(self.size)

    def concentration(self, shares: tf.Tensor) -> tf.Tensor:
        """Returns Σe²/(Σ|e|)² for the shares' deviations e: about 1.6/size if they are Gaussian."""
        mean = self.total(tf.reduce_sum(shares)) / tf.cast(self.size, shares.dtype)
        sizes = tf.abs(shares - mean)
        squares, total = self.total((tf.reduce_sum(tf.square(sizes)), tf.reduce_sum(sizes)))
        return tf.math.divide_no_nan(squares, tf.square(total))

    def total(self, structure: Any) -> Any:
        """Sums over the replicas. An empty one adds nothing, whatever NaNs it has computed."""
        if not self.distributed or not tf.nest.flatten(structure):
            return structure
        occupied = self.local_size > 0
        structure = tf.nest.map_structure(
            lambda tensor: tf.where(occupied, tensor, tf.zeros_like(tensor)), structure
        )
        return self._context.all_reduce(tf.distribute.ReduceOp.SUM, structure)
