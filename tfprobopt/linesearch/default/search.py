"""A direction and the default rule as a method. It reports an average of its path."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default import boost, bound, points, rule, step_size
from tfprobopt.linesearch.default.constants import Constants
from tfprobopt.linesearch.default.evaluation import Evaluation
from tfprobopt.linesearch.directions import base as directions
from tfprobopt.linesearch.record import SearchRecord, checked
from tfprobopt.method import Fault, Method, Rates, Report
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.passes import Replace, dots
from tfprobopt.ops.tensors import (
    Tensors,
    all_finite,
    difference,
    element_count,
    select,
    zero,
    zeros_like,
)


class State(NamedTuple):
    direction: directions.State
    rule: rule.State
    offsets: points.Offsets
    boost: boost.State


class _Batch(NamedTuple):
    """What a batch says of the step that led to it."""

    usable: tf.Tensor
    weight_rms: tf.Tensor
    gradient_rms: tf.Tensor
    left: tf.Tensor  # each weight's descent along that step's direction
    path_slope: tf.Tensor


@dataclasses.dataclass(frozen=True)
class DefaultSearch(Method):
    direction: directions.Direction
    constants: Constants
    has_rate = False

    @property
    def needs(self) -> Needs:
        return self.direction.needs | Needs.LOSS_NOISE

    def init(self, weights: Tensors) -> State:
        direction = directions.init(self.direction, weights)
        return State(direction, rule.init(), points.init(weights), boost.init(len(weights)))

    def propose(self, state: State, weights: Tensors, decays: list[float]) -> Tensors:
        return points.locate(weights, state.offsets, _step(state, decays))

    def update(
        self, state: State, weights: Tensors, found: Measurement, rates: Rates
    ) -> tuple[Tensors, State, Report]:
        """It is known first whether the batch is usable, so that arrays can be overwritten."""
        step = _step(state, rates.decays)
        batch = _examine(state, weights, step, found)
        means, offsets = points.advance(weights, state.offsets, step, found, batch.usable)
        direction, evaluation = self._evaluate(state, weights, found, batch, rates.decays)
        advanced, decision, logs = rule.decide(self.constants, state.rule, evaluation, found.ready)
        kept, move = decision.kept, decision.move
        means, offsets = points.move(means, offsets, found.point, move, kept)

        boosts = state.boost
        if self.constants.most_boost > 1:
            boosts = boost.observe(self.constants, boosts, batch.left, evaluation.descent)
            # The shorter step after a retreat would be no shorter under the old boosts.
            boosts = select(kept, select(move.retreat, zeros_like(boosts), boosts), state.boost)
        slots = self.direction.refresh(direction.slots, tf.where(kept, direction.count, 0))
        count, undecayed = select(
            kept,
            (tf.where(~decision.restart, direction.count, 0), direction.undecayed),
            (state.direction.count, state.direction.undecayed),
        )
        direction = directions.State(count, direction.vectors, slots, undecayed)
        pace, trial = decision.statistics_rates, (self, state.rule, evaluation)
        report = Report(decision.finite, kept, logs._asdict(), pace, trial)
        return means, State(direction, advanced, offsets, boosts), report

    def _evaluate(
        self, state: State, weights: Tensors, found: Measurement, batch: _Batch, decays: list[float]
    ) -> tuple[directions.State, Evaluation]:
        sizes, before = state.rule.step_size, state.direction
        early_fall = (sizes.steps <= 2) & (found.loss < state.rule.guard.last_loss)
        misled, clip = bound.screen(self.constants, sizes.scales, batch.gradient_rms, early_fall)
        inputs = directions.Inputs(
            found.applied,
            found.gradient_noise,
            lambda: difference(found.written, points.start(weights, state.offsets)),
            tf.where(~misled, before.count, 0),
            clip,
            Replace(before.vectors, batch.usable),
        )
        after, line = directions.advance(self.direction, before, inputs, found.gradients, decays)
        # The examples' own slopes would cost another pass, and are about as uneven as their losses.
        relative_noise = tf.where(found.loss_noise > 0, found.loss_concentration, 0.0)
        return after, Evaluation(
            found.loss,
            found.loss_noise,
            found.size,
            -tf.reduce_sum(batch.left),
            batch.path_slope,
            line.descent,
            relative_noise * line.descent**2,
            clip,
            misled,
            batch.gradient_rms,
            line.rms,
            batch.weight_rms,
        )

    def step_size(self, state: State) -> tf.Tensor:
        return state.rule.accepted_step_size

    def diagnose(self, state: State, weights: Tensors) -> Fault | None:
        guard = state.rule.guard
        if guard.runaways <= self.constants.runaways - 1:
            return None
        error = FloatingPointError(
            f"Training diverges: the loss ran away {self.constants.runaways:g} times, although "
            "the search retreated and shortened its steps. The model holds the last weights "
            "whose loss was near the best. Check any custom gradient, and whether a constraint or "
            "`weight_decay` works against the loss."
        )
        cleared = state.rule._replace(guard=guard._replace(runaways=zero()))
        safe = difference(weights, state.offsets.unsaved_safe)
        return Fault(error, safe, state._replace(rule=cleared, offsets=zeros_like(state.offsets)))

    def record(self, before: rule.State, evaluation: Evaluation) -> SearchRecord | None:
        """Returns the step that ends at this evaluation, if both its ends were measured."""
        if not (before.step.from_trial and before.is_at_trial):
            return None
        sizes, evaluation = before.step_size, checked(evaluation)
        return step_size.as_search(self.constants, sizes, before.start, evaluation)


def _step(state: State, decays: list[float]) -> points.Step:
    target, direction = state.rule.step.target, state.direction
    lengths = target.length * boost.factors(state.boost, target.headroom)
    return points.Step(
        target, direction.vectors, lengths, directions.step_decays(direction, decays)
    )


def _examine(state: State, weights: Tensors, step: points.Step, found: Measurement) -> _Batch:
    *squares, along, left = dots(
        (weights, weights),
        (found.applied, found.applied),
        (state.offsets.trial, found.gradients),
        (step.directions, found.gradients),
    )
    weight_rms, rms = (tf.sqrt(tf.reduce_sum(s) / element_count(weights)) for s in squares)
    path_slope = tf.reduce_sum(points.carried(state.offsets, step) * along - step.lengths * left)
    numbers = tf.stack([found.loss, found.loss_noise, weight_rms, rms, path_slope])
    return _Batch(found.ready & all_finite(numbers), weight_rms, rms, left, path_slope)
