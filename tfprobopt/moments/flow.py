"""Where the examples of a batch are in each tensor that leads to the loss."""

import collections
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfprobopt.moments.provenance import Operation, Provenance

_SHAPE_ONLY = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_NEW_LEADING_AXIS = {"Pack", "TensorListStack", "TensorListGather"}
_SHAPE_PLUMBING = {"Pack", "ConcatV2", "StridedSlice", "GatherV2", "Cast", "Identity", "Unpack"}


class Rows(NamedTuple):
    """A tensor keeps the examples apart along `axis` (None if unknown), in `fold` rows each."""

    axis: int | None = 0
    fold: float = 1.0


class BatchFlow:
    """Sorts the ancestors of a loss into three kinds.

    A tensor has *rows* if it keeps the batch's examples apart, is *pooled* if it comes from a
    reduction over them, and is otherwise independent of the data.
    """

    def __init__(
        self, provenance: Provenance, batch: list[tf.Tensor], loss: tf.Tensor, size: tf.Tensor
    ) -> None:
        self.provenance = provenance
        self._size = tf.get_static_value(size)
        self._rows = {id(tensor): Rows() for tensor in batch}
        self._pooled: set[int] = set()
        self.is_random = False
        self._consumers: dict[int, list[tf.Tensor]] = collections.defaultdict(list)
        for tensor, operation in provenance.ancestors(loss):
            if operation.type in _SHAPE_ONLY or id(tensor) in self._rows:
                continue
            self.is_random |= "Random" in operation.type
            for operand in operation.inputs:
                self._consumers[id(operand)].append(tensor)
            self._classify(tensor, operation)

    def rows(self, tensor: Any) -> Rows | None:
        return self._rows.get(id(tensor))

    def is_pooled(self, tensor: Any) -> bool:
        return id(tensor) in self._pooled

    def is_aligned(self, tensor: tf.Tensor) -> bool:
        """Whether row i of `tensor` is example i."""
        rows = self.rows(tensor)
        if rows is None or rows.axis or not tensor.shape.rank:
            return False
        if tensor.shape[0] is None:
            return math.isclose(rows.fold, 1)
        # A stateful layer fixes the size of a batch whose size is otherwise unknown.
        return tensor.shape[0] == self._size or (self._size is None and rows == Rows())

    def broadcast_sum(self, tensor: tf.Tensor) -> tf.Tensor | None:
        """Returns the sum of `tensor` and a batch, if being added to every example is its use."""
        consumers = self._consumers[id(tensor)]
        if len(consumers) != 1 or self.rows(tensor) is not None:
            return None
        (result,) = consumers
        shape = tensor.shape[1:] if tensor.shape[:1] == [1] else tensor.shape
        kind = self.provenance.producer(result).type
        if kind == "ExpandDims":
            return self.broadcast_sum(result)
        added = kind == "AddV2" and self.is_aligned(result)
        return result if added and result.shape[1:].is_compatible_with(shape) else None

    def _classify(self, tensor: tf.Tensor, operation: Operation) -> None:
        carriers = [operand for operand in operation.inputs if id(operand) in self._rows]
        if not carriers:
            if any(id(operand) in self._pooled for operand in operation.inputs):
                self._pooled.add(id(tensor))
            return
        source = min(carriers, key=lambda t: (not self.is_aligned(t), self._rows[id(t)].fold))
        scalar = tensor.shape.rank == 0 and tensor.dtype != tf.variant
        if scalar or self._reduces_examples(source, operation):
            self._pooled.add(id(tensor))
        else:
            self._rows[id(tensor)] = self._follow(source, tensor, operation)

    def _reduces_examples(self, source: tf.Tensor, operation: Operation) -> bool:
        axis = self._rows[id(source)].axis or 0
        if axis not in (reduced_axes(operation) or ()):
            return False
        length = source.shape[axis]
        return length is None or bool(self._size and length % self._size == 0)

    def _follow(self, source: tf.Tensor, result: tf.Tensor, operation: Operation) -> Rows:
        axis, fold = self._rows[id(source)]
        kind, operands = operation
        if kind == "Transpose":
            order = tf.get_static_value(operands[1])
            return Rows(None if axis is None or order is None else list(order).index(axis), fold)
        if kind == "Reshape":
            fold = self._fold_after_reshape(source, result, operands[1], fold)
        elif _changes_row_count(operation):
            fold = math.inf
        if kind in _NEW_LEADING_AXIS or (axis and result.shape.rank != source.shape.rank):
            axis = None
        return Rows(axis, fold)

    def _fold_after_reshape(
        self, source: tf.Tensor, result: tf.Tensor, shape: Any, fold: float
    ) -> float:
        before, after = source.shape[1:].num_elements(), result.shape[1:].num_elements()
        if before and after and math.isfinite(fold):
            return fold * before / after
        # Otherwise trust only a leading size that was copied from a tensor with rows.
        operation = self.provenance.producer(shape)
        while operation.type in _SHAPE_PLUMBING:
            operation = self.provenance.producer(operation.inputs[0])
        model = self.rows(operation.inputs[0]) if operation.type == "Shape" else None
        return math.inf if model is None else model.fold


def reduced_axes(operation: Operation) -> list[int] | None:
    """Returns the axes of a sum or a mean, and None for any other operation."""
    if operation.type not in ("Sum", "Mean"):
        return None
    operand, axes = operation.inputs
    axes = tf.get_static_value(axes)
    if axes is None or not getattr(operand, "shape", None):
        return None
    return [int(axis) % len(operand.shape) for axis in np.ravel(axes)]


def _changes_row_count(operation: Operation) -> bool:
    if operation.type == "ConcatV2":
        return bool(tf.get_static_value(operation.inputs[-1]) == 0)
    if operation.type == "Tile":
        multiples = tf.get_static_value(operation.inputs[1], partial=True)
        return multiples is None or bool(multiples[0] != 1)
    return operation.type == "Where"  # the indices behind a boolean mask
