"""A function of many scalars in a few XLA kernels.

XLA makes a kernel of each result, and of each division or root that is used twice. On a CPU each
takes 20 ms to compile. So the function runs on vectors that repeat its arguments, and lane i keeps
result i. That is one elementwise expression, most of which XLA fuses.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfprobopt.ops.compilation import compiled

_LANES = 64  # one more than the most results


def in_lanes(function: Callable) -> Callable:
    """Like `compiled`, for elementwise operations on scalars that float64 can hold."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        dtypes, scalars = _split(arguments)
        dtypes, results = _run(function, dtypes, tf.stack([tf.stack(scalars)] * _LANES))
        return _joined(dtypes, tf.unstack(results))

    return call


@compiled
def _run(function: Callable, dtypes: Any, lanes: tf.Tensor) -> tuple[Any, tf.Tensor]:
    dtypes, results = _split(function(*_joined(dtypes, tf.unstack(lanes, axis=1))))
    vector = tf.zeros(_LANES, tf.float64)
    for lane, result in enumerate(results):
        vector = tf.where(np.arange(_LANES) == lane, result, vector)
    # Writing the spare lane ends the fusion. In a compiled model each user would get its own copy.
    vector = tf.tensor_scatter_nd_update(vector, [[_LANES - 1]], [0.0])
    return dtypes, tf.slice(vector[:-1], [0], [len(results)])


def _split(structure: Any) -> tuple[Any, list[tf.Tensor]]:
    """Returns the structure with a dtype in the place of each tensor, and those in float64."""
    dtypes = tf.nest.map_structure(lambda x: x.dtype if tf.is_tensor(x) else x, structure)
    return dtypes, [tf.cast(x, tf.float64) for x in tf.nest.flatten(structure) if tf.is_tensor(x)]


def _joined(dtypes: Any, tensors: Iterable[tf.Tensor]) -> Any:
    values = iter(tensors)
    return tf.nest.map_structure(
        lambda leaf: tf.cast(next(values), leaf) if isinstance(leaf, tf.DType) else leaf, dtypes
    )
