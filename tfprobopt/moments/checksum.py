"""Checks that full-batch training sees the same examples in every step, in whatever order."""

from typing import Any

import tensorflow as tf

from tfprobopt.moments.provenance import tensors_in
from tfprobopt.moments.replicas import Replicas

_PRIME = 1_000_003


def checksum(batch: Any, replicas: Replicas) -> tf.Tensor:
    """Returns a positive checksum of the global batch, which shuffling does not change."""
    size = tf.cast(replicas.local_size, tf.float64)
    parts = [_checksum(tensor) for tensor in _values(batch)]
    return 1 + replicas.total(tf.add_n([size, *parts]))


def _values(batch: Any) -> list[tf.Tensor]:
    leaves = [getattr(leaf, "flat_values", leaf) for leaf in tf.nest.flatten(batch)]
    return tensors_in(
        [leaf.values if isinstance(leaf, tf.SparseTensor) else leaf for leaf in leaves]
    )


def _checksum(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.string:
        codes = tf.strings.to_hash_bucket_fast(tensor, _PRIME)
    else:
        codes = tf.cast(tf.bitcast(tf.cast(tensor, tf.float32), tf.int32), tf.int64) % _PRIME
    # Integers add exactly, so the order of the examples cannot matter.
    return tf.cast(tf.reduce_sum(codes * codes % _PRIME), tf.float64)
