"""The step size α of y, set by the probability of a decrease, and the rate η of z."""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch import surrogate as wiener
from tfprobopt.linesearch.default import bound
from tfprobopt.linesearch.default.constants import Constants
from tfprobopt.linesearch.default.evaluation import Evaluation
from tfprobopt.linesearch.record import SearchRecord
from tfprobopt.linesearch.wolfe import Conditions, first_trial_decrease
from tfprobopt.ops.tensors import mix, select, zero, zeros


class State(NamedTuple):
    steps: tf.Tensor  # t
    age: tf.Tensor  # n, the steps since the latest restart
    unbounded: tf.Tensor  # α as the probability would have it
    goal: tf.Tensor  # to which it rises at the start; 0 afterwards
    mean_descent: tf.Tensor  # b̄
    mean_spread: tf.Tensor  # S
    scales: bound.Scales


class Start(NamedTuple):
    """The start of a step, and its length."""

    loss: tf.Tensor
    loss_noise: tf.Tensor
    descent: tf.Tensor
    descent_noise: tf.Tensor
    length: tf.Tensor


class Course(NamedTuple):
    """What the run so far says about long steps."""

    progress: tf.Tensor  # the fall of the loss over the examples' standard deviation
    ordered: tf.Tensor  # whether the batches come in an order
    averaged: tf.Tensor  # k, the number of points that smooth the steps out
    runaways: tf.Tensor


class Choice(NamedTuple):
    step_size: tf.Tensor  # α
    interpolation: tf.Tensor  # m = α/η
    limit: tf.Tensor  # of any tensor's η


def init() -> State:
    return zeros(State, scales=zeros(bound.Scales))


def restart(state: State) -> State:
    """Lets the next batch set the running means anew. The annealing goes on."""
    scales = zeros(bound.Scales, first_weight_rms=state.scales.first_weight_rms)
    return state._replace(age=zero(), goal=zero(), scales=scales)


def as_search(
    constants: Constants, state: State, start: Start, evaluation: Evaluation
) -> SearchRecord:
    """A step as a search with one trial, scaled to start at value 0 with slope -1."""
    unit = start.length * start.descent
    observations = wiener.Observations(
        positions=tf.constant([0, 1], tf.float64),
        values=tf.stack([tf.zeros_like(unit), (evaluation.loss - start.loss) / unit]),
        slopes=tf.stack([-tf.ones_like(unit), evaluation.slope / start.descent]),
        count=tf.constant(2),
        # The trial's own noise would grow with the damage that the step has done, and hide it.
        value_noise=start.loss_noise / unit**2,
        slope_noise=start.descent_noise / start.descent**2,
    )
    # A curvature condition would ask for long steps on the first plateau, and kill ReLU units.
    slack = constants.slack * state.mean_spread / unit
    conditions = Conditions(constants.c1, c2=None, threshold=None, slack=slack)
    line = start.loss, start.descent, start.length, start.length
    return SearchRecord(observations, conditions, *line)


def adapt(constants: Constants, state: State, start: Start, evaluation: Evaluation) -> State:
    """After a trial, multiplies α by exp(gain·(p - target)), with p the chance of a decrease."""
    observations, conditions, *_ = as_search(constants, state, start, evaluation)
    probability = first_trial_decrease(observations, conditions)
    gain = constants.late_gain + constants.early_steps / (state.age + constants.early_steps)
    steered = state.unbounded * tf.exp(gain * (probability - constants.target_probability))
    factor, least = constants.rise
    rising = (state.unbounded < state.goal) & (probability > least)
    unbounded = tf.where(rising, tf.minimum(factor * state.unbounded, state.goal), steered)
    goal = tf.where(rising & (unbounded < state.goal), state.goal, 0.0)
    return state._replace(unbounded=unbounded, goal=goal)


def observe(constants: Constants, state: State, evaluation: Evaluation) -> State:
    """Adds a batch to the running means."""
    rate, clip = tf.maximum(1 / (state.age + 1), constants.mean_rate), evaluation.clip
    return state._replace(
        steps=state.steps + 1,
        age=state.age + 1,
        mean_descent=mix(state.mean_descent, clip * evaluation.descent, rate),
        mean_spread=mix(state.mean_spread, clip**2 * tf.sqrt(evaluation.variance), rate),
        scales=bound.observe(state.scales, evaluation, state.age),
    )


def guess(constants: Constants, evaluation: Evaluation) -> tf.Tensor:
    """A step size from one batch alone."""
    return tf.math.divide_no_nan(constants.first_gain * evaluation.loss_scale, evaluation.descent)


def choose(
    constants: Constants, state: State, evaluation: Evaluation, course: Course
) -> tuple[State, Choice]:
    ambition = constants.ambition * tf.math.rsqrt(1 + state.steps / constants.annealing)
    cautious, boldest = bound.limits(constants, state.scales, evaluation.weight_rms, ambition)
    limit = tf.maximum(cautious, _evidence(constants, state, course) * boldest)
    limit *= constants.retreat_share**course.runaways

    least, most = constants.interpolation
    state = select(state.unbounded > 0, state, _begin(constants, state, evaluation, cautious))
    unbounded = tf.maximum(state.unbounded, _floor(constants, state, cautious))
    unbounded = tf.minimum(unbounded, most * tf.maximum(cautious, boldest))
    sizes = unbounded, tf.minimum(unbounded, most * limit)
    if constants.initial_step_size is not None:
        given = tf.constant(constants.initial_step_size, tf.float64)
        sizes = select(tf.equal(state.steps, 1), (given, given), sizes)
    unbounded, step_size = (tf.minimum(size, constants.max_step_size) for size in sizes)

    size, power = constants.small_batch
    ambition *= tf.minimum(evaluation.size / size, 1.0) ** power
    rate = tf.minimum(ambition * state.mean_spread / state.mean_descent, limit)
    interpolation = tf.clip_by_value(step_size / rate, least, most)
    interpolation = tf.maximum(interpolation, step_size / constants.max_step_size)
    choice = Choice(step_size, interpolation, tf.minimum(limit, constants.max_step_size))
    return state._replace(unbounded=unbounded), choice


def _begin(
    constants: Constants, state: State, evaluation: Evaluation, cautious: tf.Tensor
) -> State:
    """One batch cannot tell how long a step the model bears, so α starts short and rises fast."""
    first = guess(constants, evaluation)
    if constants.initial_step_size is not None:
        return state._replace(unbounded=first)
    goal = first + constants.first_spread * state.mean_spread / state.mean_descent
    return state._replace(unbounded=tf.minimum(first, constants.first_step * cautious), goal=goal)


def _floor(constants: Constants, state: State, cautious: tf.Tensor) -> tf.Tensor:
    """The least α. It waits for a user who has asked for a careful start."""
    floor = constants.least_gain * state.mean_spread / state.mean_descent
    # A loss that is the same for all examples has no spread to go by.
    floor = tf.where(state.mean_spread > 0, floor, constants.interpolation[0] * cautious)
    if constants.initial_step_size is None:
        return floor
    careful = tf.minimum(floor, constants.initial_step_size)
    return tf.where(state.steps > constants.early_steps, floor, careful)


def _evidence(constants: Constants, state: State, course: Course) -> tf.Tensor:
    """E, from 0 to 1: the loss falls, successive gradients agree, or it is too early to tell."""
    low, high = constants.agreement
    agreement = (state.scales.fresh_descent / state.mean_descent - low) / (high - low)
    best = tf.maximum(course.progress / constants.full_progress, agreement)
    share = tf.clip_by_value(best, (1 + state.steps / constants.trial_period) ** -2, 1.0)
    share = tf.where(course.ordered, constants.ordered_share * share, share)
    # An average that keeps being cut short, as in a game, cannot smooth bold steps out.
    return share * tf.minimum((course.averaged + 1) / state.age, 1.0)
