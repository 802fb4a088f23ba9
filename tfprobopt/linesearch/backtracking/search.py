"""A direction and a backtracking rule as a method. It reports the latest accepted point."""

import dataclasses
import functools
from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.backtracking import machine
from tfprobopt.linesearch.backtracking import state as rule_state
from tfprobopt.linesearch.backtracking.rules import BacktrackingRule
from tfprobopt.linesearch.backtracking.state import Evaluation
from tfprobopt.linesearch.directions import base as directions
from tfprobopt.linesearch.record import SearchRecord, checked
from tfprobopt.method import Method, Rates, Report
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.passes import dots, each, sums
from tfprobopt.ops.tensors import Tensors, difference, zero


class State(NamedTuple):
    direction: directions.State
    rule: rule_state.State


@dataclasses.dataclass(frozen=True)
class BacktrackingSearch(Method):
    direction: directions.Direction
    rule: BacktrackingRule
    has_rate = False

    @property
    def needs(self) -> Needs:
        return self.direction.needs | self.rule.needs

    def init(self, weights: Tensors) -> State:
        return State(directions.init(self.direction, weights), rule_state.init())

    def propose(self, state: State, weights: Tensors, decays: list[float]) -> Tensors:
        decayed = directions.step_decays(state.direction, decays)
        return each(_trial_point, state.rule.length, weights, state.direction.vectors, decayed)

    def update(
        self, state: State, weights: Tensors, measurement: Measurement, rates: Rates
    ) -> tuple[Tensors, State, Report]:
        direction, evaluation = self._evaluate(state.direction, weights, measurement, rates.decays)
        rule, decision, logs = machine.decide(self.rule, state.rule, evaluation, measurement.ready)
        # Unlike a selection, a branch passes tensors on without copying them.
        weights, direction = tf.cond(
            decision.adopted,
            lambda: (measurement.written, directions.refresh(self.direction, direction)),
            lambda: (weights, state.direction),
        )
        trial = self, state.rule, evaluation
        report = Report(decision.finite, decision.adopted, logs._asdict(), trial=trial)
        return weights, State(direction, rule), report

    def _evaluate(
        self, state: directions.State, weights: Tensors, found: Measurement, decays: list[float]
    ) -> tuple[directions.State, Evaluation]:
        moved = functools.partial(difference, found.written, weights)
        inputs = directions.Inputs(found.applied, found.gradient_noise, moved, state.count)
        slope = -tf.reduce_sum(dots((state.vectors, found.gradients))[0])
        state, (descent, _) = directions.advance(
            self.direction, state, inputs, found.gradients, decays
        )
        if not self.rule.needs:
            return state, Evaluation(found.loss, zero(), slope, descent, zero())
        # Eq. 118 takes the gradient's elements for independent.
        noise = tf.reduce_sum(sums(_slope_noise, state.vectors, found.gradient_noise))
        return state, Evaluation(found.loss, found.loss_noise, slope, descent, noise)

    def step_size(self, state: State) -> tf.Tensor:
        return state.rule.accepted_step_size

    def record(self, before: rule_state.State, evaluation: Evaluation) -> SearchRecord | None:
        """Returns the search that this evaluation ends, if it ends one."""
        evaluation = checked(evaluation)
        if machine.advance(self.rule, before, evaluation)[0].searches == before.searches:
            return None
        state, _ = machine.try_point(self.rule, before, evaluation)
        line = state.start_loss, state.descent, state.step_size, state.length
        return SearchRecord(state.trials.observations, self.rule.conditions(), *line)


def _trial_point(
    length: tf.Tensor, weight: tf.Tensor, direction: tf.Tensor, decay: tf.Tensor | None
) -> tf.Tensor:
    return weight - length * directions.with_decay(direction, weight, decay)


def _slope_noise(direction: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    return tf.square(direction) * noise
