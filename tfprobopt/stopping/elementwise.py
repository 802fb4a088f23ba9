"""The evidence-based criterion for each weight on its own (thesis §6.3.6, Eq. 101)."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tfprobopt.method import Method
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.tensors import Tensors, all_finite, mean_of, zero, zeros_like


class State(NamedTuple):
    criteria: Tensors  # positive where the gradient has been smaller than its noise
    steps: tf.Tensor


@dataclasses.dataclass(frozen=True)
class ElementwiseCriterion(Method):
    """It only masks the gradients. `ElementwiseEB` has another optimizer take the step."""

    smoothing: float
    greedy: bool
    needs = Needs.GRADIENT_NOISE

    def init(self, weights: Tensors) -> State:
        return State(zeros_like(weights), zero())

    @compiled
    def freeze(self, state: State, found: Measurement) -> tuple:
        """Returns state, masks, masked gradients, their finiteness, and the share frozen."""
        warm_up = round(1 / (1 - self.smoothing)) if self.greedy else 0
        criteria = []
        for old, gradient, noise in zip(state.criteria, found.gradients, found.gradient_noise):
            # An element on which all examples agree counts as `size` times its noise. One with
            # neither gradient nor noise, such as a dead unit's, keeps its value.
            ratio = tf.where(noise > 0, gradient**2 / noise, tf.cast(found.size, noise.dtype))
            changes = (noise > 0) | (gradient != 0)
            if self.greedy:
                changes &= (old <= 0) | (state.steps < warm_up)
            smoothed = self.smoothing * old + (1 - self.smoothing) * (1 - ratio)
            criteria.append(tf.where(changes, smoothed, old))
        frozen = [(criterion > 0) & (state.steps + 1 >= warm_up) for criterion in criteria]
        # Multiplying keeps a NaN visible to the wrapped optimizer.
        masked = [g * tf.cast(~mask, g.dtype) for g, mask in zip(found.applied, frozen)]
        share = mean_of([tf.cast(mask, tf.float32) for mask in frozen])
        finite = all_finite([found.loss, masked, criteria])
        return State(criteria, state.steps + 1), frozen, masked, finite, share
