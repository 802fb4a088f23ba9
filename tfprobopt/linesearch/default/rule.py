"""One step of the default rule, on scalars. Every finite batch trains."""

import functools
from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default import averaging, guard, step_size, trend
from tfprobopt.linesearch.default.averaging import AT_AVERAGE, AT_SAFE, AT_TRIAL, Move, Target
from tfprobopt.linesearch.default.constants import Constants
from tfprobopt.linesearch.default.evaluation import Evaluation
from tfprobopt.linesearch.default.step_size import Start
from tfprobopt.linesearch.record import Logs, checked
from tfprobopt.ops.lanes import in_lanes
from tfprobopt.ops.tensors import select, zero, zeros


class Step(NamedTuple):
    """The step under way."""

    target: Target
    moving: tf.Tensor  # False at the start, after a zero gradient, and after failures
    from_trial: tf.Tensor  # whether it starts where its descent was measured
    descent: tf.Tensor
    descent_noise: tf.Tensor
    size: tf.Tensor  # α


class State(NamedTuple):
    step: Step
    step_size: step_size.State
    averaging: averaging.State
    guard: guard.State
    trend: trend.Trend
    accepted_step_size: tf.Tensor
    failures: tf.Tensor  # non-finite evaluations in a row
    repeats: tf.Tensor  # and in all

    @property
    def is_at_trial(self) -> tf.Tensor:
        return self.step.target.place == AT_TRIAL

    @property
    def start(self) -> Start:
        loss, step = (self.guard.last_loss, self.guard.last_noise), self.step
        return Start(*loss, step.descent, step.descent_noise, step.target.length)


class Decision(NamedTuple):
    finite: tf.Tensor
    kept: tf.Tensor
    move: Move
    restart: tf.Tensor
    statistics_rates: tuple[tf.Tensor, tf.Tensor]  # see `Report`


def init() -> State:
    parts = step_size.init(), zeros(averaging.State), guard.init(), zeros(trend.Trend)
    return State(_no_step(zero()), *parts, zero(), zero(), zero())


@in_lanes
def decide(
    constants: Constants, before: State, evaluation: Evaluation, ready: tf.Tensor
) -> tuple[State, Decision, Logs]:
    """Takes the evaluation at the place that `before` asked for."""
    evaluation = checked(evaluation)
    # `all_finite` would reduce over the lanes too.
    finite = functools.reduce(tf.logical_and, map(tf.math.is_finite, evaluation))
    sloped = evaluation.descent > 0

    state = select(evaluation.misled > 0, _forget_spike(before), before)
    state = _adapt(constants, state, evaluation)
    state = select(sloped, _observe(constants, state, evaluation), state)
    state, fraction = _average(constants, state, evaluation)
    state, restart, retreat = _answer_alarm(constants, state, evaluation)
    safe = restart | (state.guard.is_safe(state.trend) & before.is_at_trial)
    move = Move(tf.where(~restart, fraction, 1.0), retreat, safe)

    # Without a gradient y stays, unless it has blown up and nothing would lead it back.
    waiting = _no_step(tf.cast(evaluation.loss <= state.guard.ceiling, tf.float64))
    state = select(sloped, _plan(constants, state, evaluation), state._replace(step=waiting))
    state = select(restart, _restart(state), state)._replace(failures=zero())
    state = select(ready, select(finite, state, _fail(constants, before)), before)

    most = tf.where(before.step.moving, move.fraction, 1.0)
    least = constants.statistics_pace * state.averaging.recency
    rates = tf.minimum(tf.minimum(least, constants.fastest_statistics), most), most
    logs = Logs(state.accepted_step_size, 1 + state.repeats / tf.maximum(state.step_size.steps, 1))
    return state, Decision(finite, finite & ready, move, restart, rates), logs


def _adapt(constants: Constants, state: State, evaluation: Evaluation) -> State:
    step, sizes = state.step, state.step_size
    adapted = step_size.adapt(constants, sizes, state.start, evaluation)
    adapted = select(step.from_trial & state.is_at_trial, adapted, sizes)
    # The nearer point has worked at once, so the trial was at fault and not the data.
    shrunk = sizes._replace(unbounded=constants.shrink * sizes.unbounded, goal=zero())
    return state._replace(
        step_size=select(state.failures != constants.attempts, adapted, shrunk),
        accepted_step_size=tf.where(step.moving, step.size, state.accepted_step_size),
    )


def _observe(constants: Constants, state: State, evaluation: Evaluation) -> State:
    """Updates the running means. Those of the loss follow the trial points alone."""
    sizes = step_size.observe(constants, state.step_size, evaluation)
    state = state._replace(step_size=sizes)
    unit = _least_loss_scale(constants, state, evaluation)
    raised = guard.raise_ceiling(constants, state.guard, evaluation, state.trend, unit)
    points = state.averaging.points
    observed = state._replace(
        guard=guard.observe(constants, raised, evaluation, state.trend, points, sizes.steps),
        trend=trend.observe(state.trend, evaluation),
    )
    return select(state.is_at_trial, observed, state)


def _least_loss_scale(constants: Constants, state: State, evaluation: Evaluation) -> tf.Tensor:
    """The fall of the loss over a small step, which gives a scale to a loss that is zero."""
    return constants.small_step * evaluation.descent / state.step_size.scales.typical(constants)


def _average(constants: Constants, state: State, evaluation: Evaluation) -> tuple[State, tf.Tensor]:
    """Returns how far x moves towards y. A point that has blown up trains z, but not x."""
    target, before = state.step.target, state.averaging
    slope = evaluation.clip * evaluation.path_slope / before.share
    blown = state.guard.blown | (evaluation.loss > state.guard.ceiling)
    average, fraction = averaging.include(before, ~blown & (target.place != AT_SAFE))

    checked, kept = averaging.check(constants, average, slope)
    average = select(state.is_at_trial, averaging.observe_trial(constants, average, slope), average)
    shortened = checked, 1 - kept * (1 - fraction)
    result = select(target.place == AT_AVERAGE, shortened, (average, fraction))
    average, fraction = select(state.step.moving, result, (before, zero()))
    return state._replace(averaging=average), fraction


def _answer_alarm(
    constants: Constants, state: State, evaluation: Evaluation
) -> tuple[State, tf.Tensor, tf.Tensor]:
    """Says whether the rule restarts, and whether it does so from the safe weights."""
    unit, no = _least_loss_scale(constants, state, evaluation), tf.constant(False)
    judged = guard.judge(constants, state.guard, evaluation, state.trend, unit)
    asked = state.step.target.place == AT_SAFE
    guarded, restart, retreat = select(asked, judged, (state.guard, no, no))
    # A perfect fit may have left α far too small for new data.
    size = tf.maximum(state.step_size.unbounded, step_size.guess(constants, evaluation))
    size = tf.where(retreat, constants.shrink * state.step.size, size)
    restarted = state._replace(
        averaging=zeros(averaging.State, interpolation=state.averaging.interpolation),
        step_size=state.step_size._replace(unbounded=size),
    )
    return select(restart, restarted, state)._replace(guard=guarded), restart, retreat


def _plan(constants: Constants, state: State, evaluation: Evaluation) -> State:
    """Begins a step at y, along the direction that `evaluation` measured."""
    progress, guarded = state.trend.progress(evaluation.size), state.guard
    course = step_size.Course(progress, guarded.ordered, state.averaging.points, guarded.runaways)
    sizes, choice = step_size.choose(constants, state.step_size, evaluation, course)
    size, average = choice.step_size, state.averaging._replace(interpolation=choice.interpolation)
    # This factor keeps z where it is when m changes.
    offset_factor, headroom = average.share * average.z_factor, choice.limit * average.share / size
    target = Target(offset_factor, evaluation.clip * size, _place(constants, state), headroom)
    slope = evaluation.descent, evaluation.descent_noise
    return state._replace(
        step=Step(target, tf.constant(True), state.is_at_trial, *slope, size),
        step_size=sizes,
        averaging=average,
        guard=guard.recover(constants, guarded, progress),
    )


def _place(constants: Constants, state: State) -> tf.Tensor:
    """While the loss sets records a lag of x is only momentum, and on sorted data it is a gain."""
    steps, share = constants.stall
    stalled = state.trend.since_best > steps + share * state.averaging.points
    due = state.step_size.steps % constants.check_interval < 1
    quiet = ~state.guard.ordered & ~state.guard.blown
    place = AT_AVERAGE * tf.cast(stalled & due & quiet, tf.float64)
    return tf.where(~state.guard.alarmed(constants), place, AT_SAFE)


def _no_step(offset_factor: tf.Tensor) -> Step:
    no = tf.constant(False)
    return zeros(Step, target=zeros(Target, offset_factor=offset_factor), moving=no, from_trial=no)


def _restart(state: State) -> State:
    return state._replace(
        step=state.step._replace(target=state.step.target._replace(place=zero())),
        step_size=step_size.restart(state.step_size),
        guard=guard.restart(state.guard),
        trend=zeros(trend.Trend),
    )


def _forget_spike(state: State) -> State:
    return state._replace(
        step=state.step._replace(from_trial=tf.constant(False)),
        step_size=step_size.restart(state.step_size)._replace(unbounded=zero()),
        guard=guard.init()._replace(runaways=state.guard.runaways),
        trend=zeros(trend.Trend),
    )


def _fail(constants: Constants, state: State) -> State:
    """Repeats the point, as the batch may be at fault. Then it tries one near x, and then x."""
    failures = state.failures + 1
    nearer = _no_step(constants.shrink * tf.cast(failures < 2 * constants.attempts, tf.float64))
    step = select(failures < constants.attempts, state.step, nearer)
    return state._replace(step=step, failures=failures, repeats=state.repeats + 1)
