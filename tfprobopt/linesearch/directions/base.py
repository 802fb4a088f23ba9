"""What a search asks of a direction, and the plainest one: the gradient.

Directions point uphill, like the gradient, and a search steps against them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.moments import Needs
from tfprobopt.ops.compilation import either
from tfprobopt.ops.passes import Replace, dots
from tfprobopt.ops.tensors import Tensors, element_count, zero, zeros_like


class Inputs(NamedTuple):
    gradients: Tensors
    gradient_noise: Tensors  # None unless the direction `needs` it
    displacement: Callable[[], Tensors]  # of this point from the start of the latest step
    count: tf.Tensor  # type: ignore[assignment]  # gradients in the slots; at 0 they start afresh
    clip: tf.Tensor | float = 1.0  # the factor by which the search scales a spike
    # From a search that keeps every usable batch: the latest direction, and whether this is one.
    replace: Replace | None = None


@dataclasses.dataclass(frozen=True)
class Direction:
    """A subclass is a frozen dataclass too, and overrides what differs."""

    needs = Needs.NOTHING
    # Whether the elements are near ±1 whatever the gradient's scale.
    normalized = False
    # A at the start. A raw gradient needs more than RMSprop, as sharp directions rule its slope.
    ambition = 8.0
    # Over how many times as many directions as RMSprop's it spreads the same network's noise.
    spread = 1.0
    # Whether `update` itself returns the old direction and slots for a batch that is not usable.
    replaces = False

    def for_weights(self, weights: Sequence[Any]) -> Direction:
        """The variant for these variables, if it needs to know more of them than their shapes."""
        return self

    def init(self, weights: Tensors) -> Any:
        """Returns the first slots: zeros, in any structure of lists and named tuples."""
        return []

    def update(self, slots: Any, inputs: Inputs) -> tuple[Tensors, Any]:
        """Returns the direction and the next slots, which a search may discard.

        On large models it is fast only in the passes that it makes with `ops.passes`.
        """
        return inputs.gradients, slots

    def refresh(self, slots: Any, count: tf.Tensor) -> Any:
        """Runs after `update`, with a count of 0 if the search has not kept that."""
        return slots

    def as_published(self) -> Direction:
        """The variant for `rule="published"`."""
        return self


class State(NamedTuple):
    count: tf.Tensor  # type: ignore[assignment]
    vectors: Tensors  # the direction of the step under way
    slots: Any
    undecayed: tf.Tensor  # 1 for each weight that this step does not decay


def init(direction: Direction, weights: Tensors) -> State:
    undecayed = tf.zeros(len(weights), tf.float64)
    return State(zero(), zeros_like(weights), direction.init(weights), undecayed)


class Line(NamedTuple):
    """A descent is minus a slope along the step."""

    descent: tf.Tensor
    rms: tf.Tensor  # of the direction


def advance(
    direction: Direction, state: State, inputs: Inputs, gradients: Tensors, decays: list[float]
) -> tuple[State, Line]:
    """Returns the state for a step from here, and its slope by the true `gradients`."""
    vectors, slots = direction.update(state.slots, inputs)
    descent, square = map(tf.reduce_sum, dots((vectors, gradients), (vectors, vectors)))
    if inputs.replace and not direction.replaces:
        usable = inputs.replace.when & tf.math.is_finite(descent + square)
        vectors, slots = either(usable, (vectors, slots), (state.vectors, state.slots))
    count = inputs.count + tf.cast(descent > 0, tf.float64)
    undecayed = tf.constant([float(not decay) for decay in decays], tf.float64)
    line = Line(descent, tf.sqrt(square / element_count(vectors)))
    return State(count, vectors, slots, undecayed), line


def refresh(direction: Direction, state: State) -> State:
    return state._replace(slots=direction.refresh(state.slots, state.count))


def step_decays(state: State, decays: list[float]) -> tf.Tensor | None:
    """Each weight's decoupled decay in the step under way, or None if no weight ever has one."""
    return (1 - state.undecayed) * tf.constant(decays, tf.float64) if any(decays) else None


def with_decay(vector: tf.Tensor, start: tf.Tensor, decay: tf.Tensor | None) -> tf.Tensor:
    return vector if decay is None else vector + decay * start
