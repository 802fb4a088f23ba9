"""d = g/(√v + ε), where v is the running mean of g² (Tieleman and Hinton, 2012)."""

import dataclasses

import tensorflow as tf

from tfprobopt.linesearch.directions.base import Direction, Inputs
from tfprobopt.ops.passes import Replace, each, sums
from tfprobopt.ops.tensors import Tensors, element_count, memory_rate, mix, zeros_like


@dataclasses.dataclass(frozen=True)
class RMSprop(Direction):
    normalized = True
    ambition = 5.0
    replaces = True

    # ε over the mean √v of the same tensor, and over that of the model. Without the first,
    # elements whose gradient has all but vanished would go on taking full steps.
    tensor_floor: float = 0.03
    model_floor: float = 1e-5

    def init(self, weights: Tensors) -> Tensors:
        return zeros_like(weights)

    def update(self, slots: Tensors, inputs: Inputs) -> tuple[Tensors, Tensors]:
        squares, floors = self.remember(slots, inputs)
        vectors = each(divide, None, inputs.gradients, squares, floors, replace=inputs.replace)
        return vectors, squares

    def remember(self, slots: Tensors, inputs: Inputs) -> tuple[Tensors, tf.Tensor]:
        """Returns v, and each weight's ε."""
        shared = inputs.clip, memory_rate(inputs.count)
        replace = inputs.replace and Replace(slots, inputs.replace.when)
        squares = each(_remember, shared, slots, inputs.gradients, replace=replace)
        roots = sums(tf.sqrt, squares)
        means = roots / [square.shape.num_elements() for square in squares]
        least = self.model_floor * tf.reduce_sum(roots) / element_count(squares)
        return squares, self.tensor_floor * means + least

    def as_published(self) -> Direction:
        return RMSprop(tensor_floor=0.0)


def _remember(shared: tuple, square: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    clip, rate = shared
    return mix(square, tf.square(clip * gradient), rate)


def divide(_: None, gradient: tf.Tensor, square: tf.Tensor, floor: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(gradient, tf.sqrt(square) + floor)
