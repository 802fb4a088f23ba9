"""Tells why the loss has risen: the batches come in an order, the data changed, or a runaway.

A rise that lasts is an alarm. The next batches are then evaluated at the *safe weights*, where the
loss was last near its best. If it is high there too the data have changed, and if not the steps
are at fault.
"""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.linesearch.default.constants import Constants
from tfprobopt.linesearch.default.evaluation import Evaluation
from tfprobopt.linesearch.default.trend import Trend
from tfprobopt.ops.tensors import mix, zeros

_RECENT_RATE, _ALARM_RATE = 0.02, 0.25
_LEARNING = 20  # batches before the deviation is known
# A rise must undo this share of the fall so far. The jitter of a perfect fit does not.
_MATERIAL = 0.1
_PERIODS = 1.5  # for which an order is expected to last
_BETTER = 1 / 3  # of the rise that may remain at the safe weights, in a runaway


class State(NamedTuple):
    recent: tf.Tensor  # the running mean of the loss
    deviation: tf.Tensor  # the batches' mean absolute deviation from it
    last_loss: tf.Tensor
    last_noise: tf.Tensor
    since_jump: tf.Tensor  # 0 if none is recent
    ordered_for: tf.Tensor  # steps for which the batches still count as ordered
    ceiling: tf.Tensor  # above which a loss is a blow-up
    alarm: tf.Tensor  # high batches, less the others since the first of them
    alarm_loss: tf.Tensor
    settled: tf.Tensor  # whether the run was settled when the rise began
    confirmations: tf.Tensor
    runaways: tf.Tensor  # retreats from a blow-up, less what progress has made up for

    @property
    def ordered(self) -> tf.Tensor:
        return self.ordered_for > 0

    @property
    def blown(self) -> tf.Tensor:
        return self.last_loss > self.ceiling

    def alarmed(self, constants: Constants) -> tf.Tensor:
        """Sorted data rise and fall all the time, and are best served by one long average."""
        return (self.alarm >= constants.alarm) & (self.settled | self.blown)

    def is_safe(self, trend: Trend) -> tf.Tensor:
        return (tf.maximum(self.last_loss, self.recent) <= trend.near_best) & ~self.blown


def init() -> State:
    return zeros(State, settled=tf.constant(False))


def restart(state: State) -> State:
    lasting = {name: getattr(state, name) for name in ("ceiling", "since_jump", "runaways")}
    return init()._replace(**lasting)


def recover(constants: Constants, state: State, progress: tf.Tensor) -> State:
    recovered = constants.recovery * tf.cast(progress > constants.full_progress, tf.float64)
    return state._replace(runaways=tf.maximum(state.runaways - recovered, 0.0))


def raise_ceiling(
    constants: Constants, state: State, evaluation: Evaluation, trend: Trend, least: tf.Tensor
) -> State:
    """The first batch sets it. While the loss is as good as ever, its spread may raise it."""
    raised = tf.maximum(
        state.ceiling, _ceiling(constants, state, trend.late, trend.variance, least)
    )
    ceiling = tf.where(evaluation.loss <= trend.near_best, raised, state.ceiling)
    first = _ceiling(constants, state, evaluation.loss, evaluation.variance, least)
    return state._replace(ceiling=tf.where(tf.equal(state.ceiling, 0), first, ceiling))


def _ceiling(
    constants: Constants, state: State, loss: tf.Tensor, variance: tf.Tensor, least: tf.Tensor
) -> tf.Tensor:
    """`least` is added to the loss's scale."""
    factor = constants.ceiling * constants.retreat_share**state.runaways
    return loss + factor * (tf.sqrt(loss**2 + variance) + least)


def observe(
    constants: Constants,
    state: State,
    evaluation: Evaluation,
    trend: Trend,
    averaged: tf.Tensor,
    steps: tf.Tensor,
) -> State:
    """Adds a batch at the trial point. `trend` does not hold it yet."""
    loss, first = evaluation.loss, tf.equal(trend.batches, 0)
    material = _MATERIAL * tf.maximum(trend.fall, 0.0)
    usual = tf.maximum(constants.high * state.deviation, material)
    high = (trend.batches > _LEARNING) & (loss - state.recent > usual)
    counted = high | (loss > state.ceiling)
    quiet = tf.equal(state.alarm, 0)
    alarm = tf.clip_by_value(state.alarm + 2 * tf.cast(counted, tf.float64) - 1, 0, constants.alarm)

    # Shuffled batches differ by their noise, which a rare example raises along with the loss.
    noise = constants.high * tf.sqrt(evaluation.loss_noise + state.last_noise)
    least = tf.maximum(tf.maximum(noise, material), constants.jump * tf.abs(state.last_loss))
    jump = ~first & (steps > constants.early) & (loss - state.last_loss > least)
    period = tf.cast(jump, tf.float64) * state.since_jump
    waiting = (state.since_jump > 0) & (state.since_jump < constants.cycle)
    since_jump = tf.where(waiting & ~jump, state.since_jump + 1, tf.cast(jump, tf.float64))
    settled = tf.where(quiet, ~state.ordered & (averaged > constants.settling), state.settled)

    # Until it is an alarm, a rise must not lift the level that it is measured against.
    rise = tf.where(high & (alarm < constants.alarm), usual, loss - state.recent)
    rate = tf.maximum(1 / (trend.batches + 1), _RECENT_RATE)
    deviation = tf.where(first, tf.sqrt(evaluation.loss_noise), tf.abs(rise))
    alarm_rate = tf.where(~quiet, _ALARM_RATE * tf.cast(counted, tf.float64), 1.0)
    return state._replace(
        recent=tf.where(first, loss, state.recent + rate * rise),
        deviation=mix(state.deviation, deviation, rate),
        last_loss=loss,
        last_noise=evaluation.loss_noise,
        since_jump=since_jump,
        ordered_for=tf.maximum(state.ordered_for - 1, _PERIODS * period),
        alarm=alarm,
        alarm_loss=mix(state.alarm_loss, loss, alarm_rate),
        settled=settled & tf.equal(period, 0),
    )


def judge(
    constants: Constants, state: State, evaluation: Evaluation, trend: Trend, least: tf.Tensor
) -> tuple[State, tf.Tensor, tf.Tensor]:
    """Takes a batch at the safe weights. Says whether to restart, and whether to do so from there.

    Until it is known whether the data changed or the loss ran away, the alarm stays.
    """
    changed = evaluation.loss - trend.best >= _BETTER * (state.alarm_loss - trend.best)
    confirmations = state.confirmations + 1
    ran_away = ~changed & (confirmations >= constants.confirmations)
    blew_up, still_open = ran_away & state.blown, tf.cast(~changed & ~ran_away, tf.float64)
    state = state._replace(
        alarm=still_open * state.alarm,
        confirmations=still_open * confirmations,
        runaways=tf.minimum(state.runaways + tf.cast(blew_up, tf.float64), constants.runaways),
    )
    own = _ceiling(constants, state, evaluation.loss, evaluation.variance, least)
    ceiling = tf.where(changed, tf.maximum(state.ceiling, own), state.ceiling)
    restart = ran_away | (changed & state.settled)
    return state._replace(ceiling=tf.where(blew_up, own, ceiling)), restart, ran_away
