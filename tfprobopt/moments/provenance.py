"""Which operation made a tensor, in a graph and in eager mode alike."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfprobopt.patches.temporary import on_eager_operation


class Operation(NamedTuple):
    type: str
    inputs: Sequence[Any]


_LEAF = Operation("", ())


def is_variable(value: Any) -> bool:
    return isinstance(value, (keras.Variable, tf.Variable))


def handle(variable: Any) -> tf.Tensor:
    """Returns the tensor through which the current graph and replica read `variable`."""
    return tf.convert_to_tensor(variable.handle)


def tensors_in(structure: Any) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(keras.tree.flatten(structure), expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


class Provenance:
    """Knows the producer of every graph tensor, and of eager ones made while it is `listening`."""

    def __init__(self) -> None:
        # Holding on to a tensor keeps its id from being reused.
        self._eager: dict[int, tuple[tf.Tensor, Operation]] = {}

    def listening(self) -> contextlib.AbstractContextManager:
        eager = tf.executing_eagerly()
        return on_eager_operation(self._note) if eager else contextlib.nullcontext()

    def _note(
        self, op_type: str | bytes, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        operands = [value.handle if is_variable(value) else value for value in inputs]
        for output in outputs:
            self._eager[id(output)] = (output, Operation(tf.compat.as_str(op_type), operands))

    def producer(self, tensor: Any) -> Operation:
        if tf.is_symbolic_tensor(tensor):
            return Operation(tensor.op.type, tensor.op.inputs)
        return self._eager.get(id(tensor), (None, _LEAF))[1]

    def ancestors(self, tensor: tf.Tensor) -> Iterator[tuple[tf.Tensor, Operation]]:
        """Yields `tensor` and all that it was computed from, each after its own inputs."""
        seen: set[int] = set()
        pending: list[tuple[tf.Tensor, Operation | None]] = [(tensor, None)]
        while pending:
            current, operation = pending.pop()
            if operation is not None:
                yield current, operation
            elif id(current) not in seen:
                seen.add(id(current))
                operation = self.producer(current)
                pending.append((current, operation))
                pending += [(t, None) for t in operation.inputs if isinstance(t, tf.Tensor)]
