"""The gradient of a table, of which a batch uses a few rows.

It stays a dense tensor for all who want one. A graph never computes that if the rows serve.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.ops import device
from tfprobopt.patches.private import is_in_xla


class Rows(NamedTuple):
    indices: tf.Tensor  # distinct
    values: tf.Tensor

    def padded(self) -> Rows:
        """Repeats the last row up to a power of 2, as XLA compiles anew for each length."""
        count = tf.size(self.indices)
        powers = tf.constant([2**n for n in range(31)])
        length = tf.reduce_max(tf.where(powers // 2 < count, powers, 0))
        return Rows(*(tf.gather(part, tf.minimum(tf.range(length), count - 1)) for part in self))


def rows_of(tensor: Any) -> Rows | None:
    """Those outside which it is zero, if they are known."""
    return getattr(tensor, "nonzero_rows", None)


def common_rows(tensors: Sequence[Any]) -> Rows | None:
    """Those of the sparse ones, if they all have the same."""
    found = {id(rows.indices): rows for rows in map(rows_of, tensors) if rows}
    return found.popitem()[1] if len(found) == 1 else None


def restricted(tensor: Any, rows: Rows) -> Any:
    """Returns its values in those rows. A scalar or None stands for all rows."""
    if (own := rows_of(tensor)) and own.indices is rows.indices:
        return own.values
    return tf.gather(tensor, rows.indices) if tensor is not None and tensor.shape.rank else tensor


def as_table(rows: Rows, length: int) -> tf.Tensor:
    table = tf.math.unsorted_segment_sum(rows.values, rows.indices, length)
    table.nonzero_rows = rows
    return table


def densify(gradient: tf.Tensor | tf.IndexedSlices, shape: tf.TensorShape) -> tf.Tensor:
    # XLA and a GPU are slowed by a number of rows that depends on the data.
    on_host = not (tf.executing_eagerly() or is_in_xla() or device.has_gpu())
    if not (on_host and isinstance(gradient, tf.IndexedSlices)):
        dense = tf.convert_to_tensor(gradient)
        return dense if dense.shape == shape else tf.ensure_shape(dense, shape)
    indices, places = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices))
    return as_table(Rows(indices, tf.ensure_shape(values, [None, *shape[1:]])), shape[0])
