"""KFgrad's filtered gradient, or the batch's own where the two disagree about downhill."""

import dataclasses

import tensorflow as tf

from tfprobopt.filters import gradient
from tfprobopt.linesearch.directions.base import Direction, Inputs
from tfprobopt.moments import Needs
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.tensors import Tensors, dot, norm, select


@dataclasses.dataclass(frozen=True)
class FilteredGradient(Direction):
    needs = Needs.GRADIENT_NOISE

    def init(self, weights: Tensors) -> gradient.Belief:
        return gradient.empty_belief(weights, scalar=True)

    def update(self, slots: gradient.Belief, inputs: Inputs) -> tuple[Tensors, gradient.Belief]:
        noise, first = inputs.gradient_noise, tf.equal(inputs.count, 0)
        return _filter(slots, inputs.gradients, noise, inputs.displacement(), first)


@compiled
def _filter(
    belief: gradient.Belief, raw: Tensors, noise: Tensors, moved: Tensors, first: tf.Tensor
) -> tuple[Tensors, gradient.Belief]:
    belief, _ = gradient.observe(belief, raw, noise, norm(moved), first, True)
    return select(dot(belief.mean, raw) > 0, belief.mean, raw), belief
