"""Arithmetic on lists of tensors, such as a model's gradients."""

from typing import Any

import tensorflow as tf

Tensors = list[tf.Tensor]


def zero() -> tf.Tensor:
    return tf.zeros((), tf.float64)


def zeros(kind: Any, **fields: Any) -> Any:
    """Returns a named tuple of the given `fields`, and of float64 zeros for the others."""
    return kind(**{name: zero() for name in kind._fields} | fields)


def zeros_like[Structure](structure: Structure) -> Structure:
    return tf.nest.map_structure(tf.zeros_like, structure)


def total(tensors: Tensors) -> tf.Tensor:
    """Returns the sum of all elements, in float64."""
    return tf.add_n([tf.cast(tf.reduce_sum(tensor), tf.float64) for tensor in tensors])


def dot(left: Tensors, right: Tensors) -> tf.Tensor:
    return total([a * b for a, b in zip(left, right)])


def all_finite(structure: Any) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(t)) for t in tf.nest.flatten(structure)])


def select[Structure](condition: tf.Tensor, chosen: Structure, otherwise: Structure) -> Structure:
    """`tf.where` on two structures of tensors."""
    return tf.nest.map_structure(
        lambda a, b: a if a is b else tf.where(condition, a, b), chosen, otherwise
    )


def mean_of(tensors: Tensors) -> tf.Tensor:
    """Returns the mean of all elements, in float64."""
    return total(tensors) / element_count(tensors)


def element_count(tensors: Tensors) -> int:
    return sum(tensor.shape.num_elements() for tensor in tensors)


def mix(old: tf.Tensor, new: Any, rate: Any) -> tf.Tensor:
    """One update of a running mean. At a rate of 1 nothing of `old` is left, however large."""
    rate = tf.cast(rate, old.dtype) if tf.is_tensor(rate) else rate
    return (1 - rate) * old + rate * new


def memory_rate(count: tf.Tensor) -> tf.Tensor:
    """Of running squares. The first gradients are huge and unlike later ones, so it starts high."""
    return tf.maximum(5 / (count + 5), 0.001)


def difference(left: Tensors, right: Tensors) -> Tensors:
    return [a - b for a, b in zip(left, right)]


def norm(tensors: Tensors) -> tf.Tensor:
    return tf.sqrt(dot(tensors, tensors))


def flatten(tensors: Tensors) -> tf.Tensor:
    """Joins the tensors into one float64 vector."""
    return tf.concat([tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors], 0)


def unflatten(vector: tf.Tensor, like: Tensors) -> Tensors:
    pieces = tf.split(vector, [tensor.shape.num_elements() for tensor in like])
    return [tf.cast(tf.reshape(piece, t.shape), t.dtype) for piece, t in zip(pieces, like)]
