"""A sequence of searches that backtrack, as a state machine that takes one batch a step."""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.backtracking import trials
from tfprobopt.linesearch.backtracking.rules import BacktrackingRule
from tfprobopt.linesearch.backtracking.state import Evaluation, State
from tfprobopt.linesearch.record import Logs, checked
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.tensors import select

# One failure may be the batch's fault; this many at one point are the point's.
_ATTEMPTS = 3
_SHRINK = 0.1


class Decision(NamedTuple):
    """If `adopted`, the next line starts at the point just evaluated."""

    adopted: tf.Tensor
    finite: tf.Tensor


@compiled
def decide(
    rule: BacktrackingRule, before: State, evaluation: Evaluation, ready: tf.Tensor
) -> tuple[State, Decision, Logs]:
    state, (adopted, finite) = advance(rule, before, checked(evaluation))
    state = select(ready, state, before)
    per_search = tf.maximum(state.evaluations, 1.0) / tf.maximum(state.searches, 1.0)
    return state, Decision(adopted & ready, finite), Logs(state.accepted_step_size, per_search)


def advance(rule: BacktrackingRule, state: State, evaluation: Evaluation) -> tuple[State, Decision]:
    """Takes the evaluation at the point that `state` asked for."""
    finite = tf.reduce_all(tf.math.is_finite(tf.stack(evaluation)))
    failed = ~finite | (state.searching & rule.blew_up(state, evaluation.loss))
    state = state._replace(
        open_evaluations=state.open_evaluations + tf.cast(state.searching, tf.float64)
    )

    tried, accepted = try_point(rule, state, evaluation)
    accepted &= state.searching & ~failed
    adopted = accepted | (~state.searching & ~failed)

    origin = select(accepted, _accept(rule, tried), state)
    going_on = select(adopted, _start(rule, origin, evaluation), tried)
    going_on = going_on._replace(failures=tf.zeros_like(state.failures))
    return select(failed, _fail(state), going_on), Decision(adopted, finite)


def try_point(
    rule: BacktrackingRule, state: State, evaluation: Evaluation
) -> tuple[State, tf.Tensor]:
    """Adds the evaluation to the current search, and says whether that accepts it."""
    value = (evaluation.loss - state.start_loss) / (state.step_size * state.descent)
    slope = evaluation.slope / state.descent
    going_on, accepted = trials.observe(state.trials, value, slope, rule.conditions())
    # A search that is at the longest step allowed, and would go farther, ends there.
    farthest = rule.max_step_size / state.step_size
    accepted |= (going_on.position > farthest) & (state.trials.position >= farthest)
    going_on = going_on._replace(position=tf.minimum(going_on.position, farthest))
    return state._replace(trials=going_on, length=going_on.position * state.step_size), accepted


def _accept(rule: BacktrackingRule, state: State) -> State:
    return rule.on_accept(
        state._replace(
            searches=state.searches + 1,
            evaluations=state.evaluations + state.open_evaluations,
            open_evaluations=tf.zeros_like(state.open_evaluations),
            accepted_step_size=state.length,
        )
    )


def _start(rule: BacktrackingRule, state: State, evaluation: Evaluation) -> State:
    descent = evaluation.descent
    begun = state._replace(starts=state.starts + 1, start_loss=evaluation.loss, descent=descent)
    begun = rule.on_start(begun)
    step_size = tf.minimum(begun.step_size, rule.max_step_size)
    begun = begun._replace(
        searching=tf.constant(True),
        step_size=step_size,
        length=step_size,
        trials=trials.begin(
            evaluation.loss_noise / tf.square(step_size * descent),
            evaluation.descent_noise / tf.square(descent),
        ),
    )
    return select(descent > 0, begun, _return_to_origin(state))


def _fail(state: State) -> State:
    """Repeats the point, then returns to the reported weights with a shorter step."""
    state = state._replace(failures=state.failures + 1)
    gave_up = state.searching & (state.failures >= _ATTEMPTS)
    # If those fail as well, the data are at fault: undo the shrinking.
    data_failed = tf.equal(state.failures, _ATTEMPTS + 1) & (state.open_evaluations >= _ATTEMPTS)
    waiting = select(data_failed, _rescale(state, 1 / _SHRINK), state)
    return select(gave_up, _rescale(_return_to_origin(state), _SHRINK), waiting)


def _rescale(state: State, factor: float) -> State:
    # The published rule would otherwise reset the step to its old mean.
    return state._replace(
        step_size=factor * state.step_size, mean_step_size=factor * state.mean_step_size
    )


def _return_to_origin(state: State) -> State:
    return state._replace(searching=tf.constant(False), length=tf.zeros_like(state.length))
