"""Results that go straight into a variable's memory.

glibc returns a large array to the system when it is freed, so filling a new one takes several
times as long as overwriting an old one. TensorFlow overwrites only what no tensor refers to any
more, so a tensor that is still in use keeps its value.
"""

from typing import Any, NamedTuple

import tensorflow as tf


class Buffer(NamedTuple):
    """A variable, in a form that one compiled function accepts for all variables of its shape."""

    handle: tf.Tensor
    shape: tuple[int, ...]
    dtype: tf.DType

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        return tf.ensure_shape(value, self.shape)

    def write(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


def offer(value: tf.Tensor, variable: Any) -> tf.Tensor:
    """Notes that `variable` holds `value`, and is going to be given what replaces that."""
    # Replicas may share a variable.
    if tf.is_symbolic_tensor(value) and not tf.distribute.has_strategy():
        value.held_by = variable
    return value


def take(value: tf.Tensor) -> tuple[Any, Buffer] | None:
    """Returns the variable that was offered with `value`, once."""
    variable = vars(value).pop("held_by", None) if tf.is_symbolic_tensor(value) else None
    if variable is None:
        return None
    return variable, Buffer(variable.handle, tuple(value.shape), value.dtype)
