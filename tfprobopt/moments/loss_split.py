"""Splits a scalar loss into a share for each example and a penalty that belongs to none.

The split follows the loss back to where the batch was reduced. So it holds for any mix of
reductions, sample weights, masks, loss weights, `add_loss` terms and hand-written losses.
"""

from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tfprobopt.moments.flow import BatchFlow, reduced_axes
from tfprobopt.moments.provenance import Operation


class Part(NamedTuple):
    """A tensor that enters the loss, and the loss's gradient with respect to it."""

    tensor: tf.Tensor
    gradient: tf.Tensor


class LossSplit:
    """Ask the backward pass for the gradients of `sources`, and hand them to `bind`."""

    def __init__(self, flow: BatchFlow, loss: tf.Tensor) -> None:
        self._flow = flow
        self._entries: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        self.batch_parts: list[Part] = []
        self.penalties: list[Part] = []
        if not flow.is_pooled(loss):
            self._entries[id(loss)] = (loss, loss)
        pending, seen = [loss], set()
        while pending:
            tensor = pending.pop()
            if id(tensor) in seen or not flow.is_pooled(tensor):
                continue
            seen.add(id(tensor))
            operation = flow.provenance.producer(tensor)
            for operand in operation.inputs:
                if not (isinstance(operand, tf.Tensor) and operand.dtype.is_floating):
                    continue
                if flow.is_pooled(operand):
                    pending.append(operand)
                else:
                    # Read off the reduction's result, the gradient excludes other uses of its
                    # operand, such as the next layer's.
                    source = operand if reduced_axes(operation) is None else tensor
                    self._entries[id(source)] = (operand, source)

    @property
    def sources(self) -> list[tf.Tensor]:
        return [source for _, source in self._entries.values()]

    def bind(self, gradients: Iterable[tf.Tensor | None]) -> None:
        for (operand, source), gradient in zip(self._entries.values(), gradients):
            if gradient is None:
                continue
            gradient = tf.convert_to_tensor(gradient)
            if source is not operand:
                gradient = _spread(gradient, self._flow.provenance.producer(source))
            parts = self.penalties if self._flow.rows(operand) is None else self.batch_parts
            parts.append(Part(operand, gradient))

    def shares(self, count: tf.Tensor) -> tf.Tensor:
        """Returns what each of the `count` examples adds to the loss, in float64."""
        total = tf.zeros([count], tf.float64)
        for tensor, gradient in self.batch_parts:
            axis = self._axis(tensor)
            others = [other for other in range(tensor.shape.rank) if other != axis]
            dtype = tf.float64 if tensor.dtype == tf.float64 else tf.float32
            rows = tf.reduce_sum(tf.cast(tensor, dtype) * tf.cast(gradient, dtype), others)
            if not self._flow.is_aligned(tensor):
                rows = tf.math.unsorted_segment_sum(rows, self._owners(tensor, count), count)
            total += tf.cast(rows, tf.float64)
        return total

    def reweighted(self, factors: tf.Tensor) -> list[Part]:
        """Returns the batch's parts with example i's gradient multiplied by `factors[i]`."""
        parts = []
        for tensor, gradient in self.batch_parts:
            shape = [1] * tensor.shape.rank
            shape[self._axis(tensor)] = -1
            by_row = tf.gather(factors, self._owners(tensor, tf.size(factors)))
            parts.append(Part(tensor, gradient * tf.reshape(tf.cast(by_row, tensor.dtype), shape)))
        return parts

    def _axis(self, tensor: tf.Tensor) -> int:
        rows = self._flow.rows(tensor)
        return (rows and rows.axis) or 0

    def _owners(self, tensor: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """The example of each row. Flattened losses are dealt out in order."""
        length = tf.shape(tensor, tf.int64)[self._axis(tensor)]
        return tf.range(length) * tf.cast(count, tf.int64) // tf.maximum(length, 1)


def _spread(gradient: tf.Tensor, reduction: Operation) -> tf.Tensor:
    """Takes the gradient of a sum's or a mean's result back to its operand."""
    axes = reduced_axes(reduction) or []
    shape = tf.shape(reduction.inputs[0])
    if gradient.shape.rank:
        kept = [1 if axis in axes else size for axis, size in enumerate(tf.unstack(shape))]
        gradient = tf.reshape(gradient, kept)
    if reduction.type == "Mean":
        gradient /= tf.cast(tf.maximum(tf.reduce_prod(tf.gather(shape, axes)), 1), gradient.dtype)
    return tf.broadcast_to(gradient, shape)
