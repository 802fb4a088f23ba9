"""Passes over all the weights, at a cost that hardly depends on how many tensors hold them.

Compiling takes a tenth of a second for each tensor and pass, and a call tens of microseconds. So
the small tensors are packed into one matrix, and the large ones share a program for each shape.

A pass takes *columns*. A column is a list with a tensor of each weight's shape, or None in its
place; or a vector with a number for each weight; or None. The first has a tensor for every weight.
The function of a pass gets one item of each column, in the weight's dtype. That may be any part of
the weights, padded with zeros. So it must work element by element, and keep zeros at zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfprobopt.ops import buffers, packing
from tfprobopt.ops.buffers import Buffer
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.sparse import Rows, as_table, common_rows, restricted, rows_of
from tfprobopt.ops.tensors import Tensors, element_count, total

type Column = Sequence[tf.Tensor | None] | tf.Tensor | None
_Term = tuple[Callable, list]  # a function, and the items whose result is summed

_UNFUSED = 2**15  # on a pack of up to this many numbers, a few operations cost no more than a call


class Replace(NamedTuple):
    """Has a pass replace `old` if `when` holds, in place where it can. Nothing can undo that."""

    old: Tensors
    when: tf.Tensor | None  # None for always


def each(
    function: Callable, shared: Any, *columns: Column, replace: Replace | None = None
) -> Tensors:
    """Returns `function(shared, *items)` for each weight. `shared` holds scalars.

    If the first column may be a gradient, the result must be zero wherever that is.
    """
    old, when = replace or (None, None)
    results: dict[int, tf.Tensor] = {}
    for group in _groups(*columns):
        kept, *items = (group.item(column) for column in (old, *columns))
        results |= dict(zip(group.indices, group.map(function, shared, when, kept, items)))
    return [results[index] for index in sorted(results)]


def sums(function: Callable, *columns: Column) -> tf.Tensor:
    """Returns the sum of `function(*items)` over each weight, as a float64 vector."""
    groups = _groups(*columns)
    parts = [group.add_up([(function, list(map(group.item, columns)))]) for group in groups]
    return _by_weight(groups, parts)[0]


def dots(*pairs: tuple[Tensors, Tensors]) -> Tensors:
    """Returns for each pair a float64 vector, with the inner product over each weight."""
    groups = _groups(pairs[0][0])
    parts = [group.add_up([_product(*map(group.item, p)) for p in pairs]) for group in groups]
    return _by_weight(groups, parts)


class _Pack(NamedTuple):
    """Small weights."""

    indices: list[int]
    weights: Tensors

    def item(self, column: Any) -> tf.Tensor | None:
        if tf.is_tensor(column):
            owners = np.repeat(self.indices, packing.row_counts(self.weights))
            return tf.gather(column, owners[:, None])
        if column is None or column[self.indices[0]] is None:
            return None
        return packing.pack([column[index] for index in self.indices])

    def map(self, function: Callable, shared: Any, when: Any, old: Any, items: list) -> Tensors:
        matrix = self._fused(_apply)(function, shared, when, old, items)
        return packing.unpack(matrix, [weight.shape for weight in self.weights])

    def add_up(self, terms: list[_Term]) -> tf.Tensor:
        return self._fused(_add_by_owner)(terms, packing.row_counts(self.weights))

    def _fused(self, function: Callable) -> Callable:
        return compiled(function) if element_count(self.weights) > _UNFUSED else function


class _Large(NamedTuple):
    indices: list[int]  # of one weight

    def item(self, column: Any) -> tf.Tensor | None:
        (index,) = self.indices
        return tf.gather(column, index) if tf.is_tensor(column) else column and column[index]

    def map(self, function: Callable, shared: Any, when: Any, old: Any, items: list) -> Tensors:
        """A sparse gradient's own rows are worked out apart. For the others it is a scalar 0."""
        if (rows := common_rows(items)) is None:
            return [_in_place(function, shared, when, old, items, None)]
        kept, *parts = (restricted(item, rows) for item in (old, *items))
        patch = Rows(rows.indices, _apply(function, shared, when, kept, parts))
        if not rows_of(items[0]):
            items = [tf.zeros((), item.dtype) if rows_of(item) else item for item in items]
            return [_in_place(function, shared, when, old, items, patch.padded())]
        if old is None:
            return [as_table(patch, items[0].shape[0])]
        return [_in_place(_zeros, None, when, old, [old], patch.padded())]

    def add_up(self, terms: list[_Term]) -> tf.Tensor:
        return _add_whole(terms)


def _groups(weights: Any, *columns: Column) -> list[_Pack | _Large]:
    gaps = [[item is None for item in column] for column in columns if isinstance(column, Sequence)]
    packs = [_Pack(group, [weights[i] for i in group]) for group in packing.groups(weights, *gaps)]
    large = set(range(len(weights))).difference(*(pack.indices for pack in packs))
    return [*packs, *(_Large([index]) for index in sorted(large))]


def _in_place(
    function: Callable, shared: Any, when: Any, old: Any, items: list, patch: Rows | None
) -> tf.Tensor:
    """Makes a new array if no variable has offered `old`."""
    if (taken := buffers.take(old)) is None:
        return compiled(_apply)(function, shared, when, old, items, patch)
    variable, buffer = taken
    items = [buffer if item is old else item for item in items]
    with tf.control_dependencies(old.consumers()):  # TensorFlow would copy what they still need
        compiled(_apply)(function, shared, when, buffer, items, patch)
    return buffers.offer(tf.convert_to_tensor(variable), variable)


def _apply(
    function: Callable, shared: Any, when: Any, old: Any, items: list, patch: Rows | None = None
) -> tf.Tensor | None:
    kept, *items = (item.read() if isinstance(item, Buffer) else item for item in (old, *items))

    def cast(leaf: Any) -> Any:
        floating = tf.is_tensor(leaf) and leaf.dtype.is_floating
        return tf.cast(leaf, items[0].dtype) if floating else leaf

    new = function(*tf.nest.map_structure(cast, (shared, *items)))
    new = new if when is None else tf.where(when, new, kept)
    if patch is not None:
        new = tf.tensor_scatter_nd_update(new, patch.indices[:, None], patch.values)
    return old.write(new) if isinstance(old, Buffer) else new


def _zeros(_: Any, tensor: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(tensor)


def _product(left: Any, right: Any) -> _Term:
    if rows := common_rows([left, right]):  # their number varies, so they stay out of XLA
        return tf.identity, [tf.reduce_sum(restricted(left, rows) * restricted(right, rows))]
    return tf.multiply, [left, right]


def _by_weight(groups: list[_Pack | _Large], parts: Tensors) -> Tensors:
    """Takes each group's matrix of terms by weights, and returns a vector for each term."""
    order = np.argsort([index for group in groups for index in group.indices])
    return tf.unstack(tf.gather(tf.concat(parts, 1), order, axis=1))


@compiled
def _add_whole(terms: list[_Term]) -> tf.Tensor:
    return tf.stack([total([function(*items)]) for function, items in terms])[:, None]


def _add_by_owner(terms: list[_Term], rows: tuple[int, ...]) -> tf.Tensor:
    by_row = tf.stack([tf.reduce_sum(function(*items), 1) for function, items in terms])
    # A segment sum's order is not fixed on a GPU, and replicas would drift apart.
    owners = tf.one_hot(np.repeat(range(len(rows)), rows), len(rows), dtype=tf.float64)
    return tf.cast(by_row, tf.float64) @ owners
