"""The passes over the weights that place the trial point y, and move the average x towards it.

The model holds x. Other points are stored as offsets from x, so that they follow when somebody
assigns the weights. Each pass writes one array, as XLA would copy the inputs of one with more.
"""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default.averaging import AT_SAFE, AT_TRIAL, Move, Target
from tfprobopt.linesearch.directions.base import with_decay
from tfprobopt.method import follow_write
from tfprobopt.moments import Measurement
from tfprobopt.ops.passes import Replace, each
from tfprobopt.ops.tensors import Tensors, zero, zeros_like


class Offsets(NamedTuple):
    trial: Tensors  # y - x at the start of the step under way, before x moved
    covered: tf.Tensor  # the share of it by which x then did; scaling the arrays would take a pass
    unsaved_safe: Tensors  # x less the safe weights; a loaded model starts with its own as safe


class Step(NamedTuple):
    """The step under way. Vectors have an element for each weight tensor."""

    target: Target
    directions: Tensors
    lengths: tf.Tensor  # with the boosts
    decays: tf.Tensor | None


def init(weights: Tensors) -> Offsets:
    return Offsets(zeros_like(weights), zero(), zeros_like(weights))


def start(means: Tensors, offsets: Offsets) -> Tensors:
    """Returns y at the start of the step under way."""
    return each(_start, 1 - offsets.covered, means, offsets.trial)


def carried(offsets: Offsets, step: Step) -> tf.Tensor:
    """The factor on the stored offset in the next y - x."""
    return (1 - offsets.covered) * step.target.offset_factor


def locate(means: Tensors, offsets: Offsets, step: Step) -> Tensors:
    """Returns the point to evaluate."""
    columns = means, offsets.unsaved_safe, offsets.trial, *step[1:]
    return each(_locate, _plan(offsets, step), *columns)


def advance(
    means: Tensors, offsets: Offsets, step: Step, found: Measurement, usable: tf.Tensor
) -> tuple[Tensors, Offsets]:
    """Takes the step. If a layer or a constraint has written a weight, x and y follow that."""
    written = [None if new is old else new for old, new in zip(found.point, found.written)]
    if any(tensor is not None for tensor in written):
        means = each(_follow, usable, means, found.point, written)
    columns = means, written, offsets.trial, *step[1:]
    trial = each(_advance, _plan(offsets, step), *columns, replace=Replace(offsets.trial, usable))
    return means, offsets._replace(trial=trial, covered=tf.where(~usable, offsets.covered, 0))


def move(
    means: Tensors, offsets: Offsets, point: Tensors, plan: Move, kept: tf.Tensor
) -> tuple[Tensors, Offsets]:
    """Returns the new x, which takes the place of the evaluated `point`."""
    trial, covered, safe = offsets
    means = each(_move, (plan, kept), means, trial, safe, replace=Replace(point, None))
    safe = each(_keep_safe, plan, safe, trial, replace=Replace(safe, kept))
    return means, Offsets(trial, tf.where(kept, plan.fraction, covered), safe)


class _Plan(NamedTuple):
    remaining: tf.Tensor  # y - x over the stored offset, at the step's start
    factor: tf.Tensor  # and that share of the next y - x
    at_trial: tf.Tensor
    at_safe: tf.Tensor


def _plan(offsets: Offsets, step: Step) -> _Plan:
    place = step.target.place
    return _Plan(1 - offsets.covered, carried(offsets, step), place == AT_TRIAL, place == AT_SAFE)


def _start(remaining: tf.Tensor, mean: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    return mean + remaining * offset


def _next_offset(plan: _Plan, mean: tf.Tensor, *step: tf.Tensor) -> tf.Tensor:
    offset, direction, length, decay = step
    direction = with_decay(direction, _start(plan.remaining, mean, offset), decay)
    return plan.factor * offset - length * direction


def _locate(plan: _Plan, mean: tf.Tensor, safe: tf.Tensor, *step: tf.Tensor) -> tf.Tensor:
    elsewhere = tf.where(plan.at_safe, mean - safe, mean)
    return tf.where(plan.at_trial, mean + _next_offset(plan, mean, *step), elsewhere)


def _follow(usable: tf.Tensor, mean: tf.Tensor, point: tf.Tensor, written: tf.Tensor) -> tf.Tensor:
    return mean if written is None else tf.where(usable, follow_write(mean, point, written), mean)


def _advance(plan: _Plan, mean: tf.Tensor, written: tf.Tensor, *step: tf.Tensor) -> tf.Tensor:
    offset = _next_offset(plan, mean, *step)
    # The evaluated point is under the constraint, so it is the better y.
    return offset if written is None else tf.where(plan.at_trial, written - mean, offset)


def _move(shared: tuple[Move, tf.Tensor], mean: tf.Tensor, *offsets: tf.Tensor) -> tf.Tensor:
    (plan, kept), (trial, safe) = shared, offsets
    return tf.where(kept, tf.where(plan.retreat, mean - safe, mean + plan.fraction * trial), mean)


def _keep_safe(plan: Move, safe: tf.Tensor, trial: tf.Tensor) -> tf.Tensor:
    return tf.where(plan.safe, tf.zeros_like(safe), safe + plan.fraction * trial)
