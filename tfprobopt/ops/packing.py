"""Small tensors as the rows of one matrix, so that one operation serves them all."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfprobopt.ops.tensors import Tensors

_ROW, _MOST_PACKED = 64, 64
_SMALL = 2**14  # copying this many numbers costs about as much as a call of XLA


def groups(tensors: Tensors, *kinds: Sequence[bool]) -> list[list[int]]:
    """The indices of the small tensors, by pack. Those in one agree in dtype and in all `kinds`."""
    alike: dict[tuple, list[int]] = {}
    for index, (tensor, *kind) in enumerate(zip(tensors, *kinds, strict=True)):
        if tensor.shape.num_elements() <= _SMALL:
            alike.setdefault((tensor.dtype, *kind), []).append(index)
    return [
        indices[start : start + _MOST_PACKED]
        for indices in alike.values()
        for start in range(0, len(indices), _MOST_PACKED)
    ]


def row_counts(tensors: Tensors) -> tuple[int, ...]:
    """How many rows of their pack each takes."""
    return tuple(-(-tensor.shape.num_elements() // _ROW) for tensor in tensors)


def starts(tensors: Tensors) -> list[int]:
    """Where each begins in their flattened pack."""
    return [_ROW * rows for rows in itertools.accumulate(row_counts(tensors[:-1]), initial=0)]


def pack(tensors: Tensors) -> tf.Tensor:
    """Each tensor starts a new row, and zeros fill its last."""
    members, matrix = getattr(tensors[0], "packed_with", ((), None))
    if list(map(id, members)) == list(map(id, tensors)):
        return matrix
    paddings = [-tensor.shape.num_elements() % _ROW for tensor in tensors]
    zeros = {size: tf.zeros(size, tensors[0].dtype) for size in set(paddings) if size}
    flat = [t if t.shape.rank == 1 else tf.reshape(t, [-1]) for t in tensors]
    pieces = [[piece, zeros[size]] if size else [piece] for piece, size in zip(flat, paddings)]
    matrix = tf.reshape(tf.concat([*itertools.chain(*pieces)], 0), [-1, _ROW])
    _remember(tensors, matrix)
    return matrix


def unpack(matrix: tf.Tensor, shapes: Sequence[tf.TensorShape]) -> Tensors:
    sizes = [(shape.num_elements(), -shape.num_elements() % _ROW) for shape in shapes]
    pieces = tf.split(tf.reshape(matrix, [-1]), np.ravel(sizes))[::2]
    tensors = [p if p.shape == shape else tf.reshape(p, shape) for p, shape in zip(pieces, shapes)]
    _remember(tensors, matrix)
    return tensors


def _remember(tensors: Tensors, matrix: tf.Tensor) -> None:
    """The next pass reuses the pack. One that was made in a branch cannot leave it."""
    if tf.is_symbolic_tensor(tensors[0]) and tensors[0].graph is matrix.graph:
        tensors[0].packed_with = tensors, matrix
