"""The evidence-based criterion (Mahsereci, ch. 6): is the gradient more than its own noise?"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfprobopt.method import Report
from tfprobopt.moments import RATIO_PROBES, Measurement, Needs
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.moments import Moments, noises
from tfprobopt.ops.passes import Replace, each
from tfprobopt.ops.tensors import Tensors, total, zero, zeros_like
from tfprobopt.stopping.criterion import Criterion, Judgement
from tfprobopt.training.observer import Observer
from tfprobopt.training.variables import read

# The fallback's variances have one degree of freedom a probe, and a ratio needs several.
_PROBES_PER_EPOCH = 24
# The ratio of signal to noise levels off near 1, at a height that depends on the problem. The time
# of its steep fall is the more reliable clock.
_NEAR_NOISE, _OVERTIME, _BELOW_NOISE = 2.0, 2.5, 0.5


def criterion(gradients: Tensors, variances: Tensors) -> tf.Tensor:
    """Returns Eq. 100: one minus the mean ratio of squared gradient to noise, a vote a variable.

    It is positive when the gradients are smaller than noise alone would make them. Elements
    without noise, such as a dead unit's, carry no evidence and are left out. With none left the
    result is NaN.
    """
    votes, voters = [], []
    for gradient, noise in zip(gradients, variances):
        ratios = tf.cast(tf.reduce_sum(tf.math.divide_no_nan(gradient**2, noise)), tf.float64)
        count = tf.reduce_sum(tf.cast(noise > 0, tf.float64))
        votes.append(tf.math.divide_no_nan(ratios, count))
        voters.append(tf.sign(count))
    return 1 - tf.add_n(votes) / tf.add_n(voters)


class _Running(NamedTuple):
    decayed: tf.Tensor  # the decayed sum of the batches' values, and its total weight
    largest_batch: tf.Tensor


class Smoother(Observer):
    needs, probes = Needs.MOMENTS, RATIO_PROBES

    def __init__(self, smoothing: float) -> None:
        self.smoothing, self._decayed = smoothing, np.zeros(2)

    @property
    def settings(self) -> tuple:
        return *super().settings, self.smoothing

    def init(self, weights: list[Any], measurement: Measurement) -> _Running:
        return _Running(tf.constant(self._decayed), tf.constant(0))

    def resume(self, decayed: np.ndarray) -> None:
        self._decayed = decayed
        if self.state is not None:
            self.state.by_name["state.decayed"].assign(decayed)

    def update(self, state: _Running, measurement: Measurement, report: Report) -> _Running:
        return _smooth(state, measurement, report.kept, self.smoothing)


class MinibatchCriterion(Criterion):
    """Eq. 99 and 100 on each batch, smoothed over the steps."""

    observer: Smoother

    def __init__(self, observer: Smoother) -> None:
        self.observer, self._decayed = observer, np.zeros(2)

    def judge(self, epoch: int, logs: dict[str, Any]) -> Judgement:
        if self.observer.state is not None:
            self._decayed, largest_batch = self.observer.state.peek()
            if largest_batch == 1:
                raise ValueError(
                    '`criterion="minibatch"` measures the variance within a batch. Use a '
                    '`batch_size` of at least 2, or `criterion="epoch"`.'
                )
        value = self._decayed[0] / self._decayed[1] if self._decayed[1] else math.nan
        reason = "the gradients are no larger than their noise"
        return Judgement({"eb_criterion": value}, reason if value > 0 else None)

    def get_state(self) -> dict[str, np.ndarray]:
        return {"running": self._decayed}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self._decayed = state["running"]
        self.observer.resume(self._decayed)


@compiled
def _smooth(state: _Running, found: Measurement, kept: tf.Tensor, smoothing: float) -> _Running:
    value = criterion(found.gradients, noises(found.moments, found.size))
    decayed = smoothing * state.decayed + tf.stack([value, tf.ones_like(value)])
    decayed = tf.where(kept & (found.size > 1) & tf.math.is_finite(value), decayed, state.decayed)
    return _Running(decayed, tf.maximum(state.largest_batch, found.size))


class _Sums(NamedTuple):
    """Sums over an epoch's examples. `penalties` has the indices of the penalised weights."""

    size: tf.Tensor
    gradients: Tensors
    squares: Tensors
    penalties: dict[int, tf.Tensor]


class EpochSums(Observer):
    needs = Needs.MOMENTS

    def __init__(self, steps_per_epoch: int | None) -> None:
        steps = steps_per_epoch or _PROBES_PER_EPOCH
        self.probes = min(RATIO_PROBES, math.ceil(_PROBES_PER_EPOCH / steps))

    def init(self, weights: list[Any], measurement: Measurement) -> _Sums:
        values = read(weights)
        penalties = {index: values[index] for index in measurement.penalty_gradients}
        return zeros_like(_Sums(zero(), values, values, penalties))

    def update(self, state: _Sums, measurement: Measurement, report: Report) -> _Sums:
        size, penalties = tf.cast(measurement.size, tf.float64), measurement.penalty_gradients
        means, squares = map(list, zip(*measurement.moments))
        counts = report.kept & tf.math.is_finite(total(squares))

        def add(totals: Tensors, terms: Tensors, factor: tf.Tensor = size) -> Tensors:
            return each(_add, factor, totals, terms, replace=Replace(totals, counts))

        shifts = add([state.penalties[index] for index in penalties], list(penalties.values()))
        return _Sums(
            tf.where(counts, state.size + size, state.size),
            add(state.gradients, means),
            add(state.squares, squares, size**2),
            dict(zip(penalties, shifts)),
        )


class EpochCriterion(Criterion):
    """Eq. 100 on the statistics of a whole epoch."""

    observer: EpochSums

    def __init__(self, observer: EpochSums, earlier_epochs: int) -> None:
        self.observer, self._epochs, self._first_crossing = observer, earlier_epochs, math.inf

    def judge(self, epoch: int, logs: dict[str, Any]) -> Judgement:
        if self.observer.state is None:
            return Judgement({"eb_criterion": math.nan})
        value = float(_epoch_criterion(self.observer.state.read()))
        self.observer.clear()
        self._epochs += 1
        if 1 - value < _NEAR_NOISE:
            self._first_crossing = min(self._first_crossing, self._epochs)
        reason = None
        if 1 - value < _BELOW_NOISE:
            reason = "the gradient is well below its noise"
        elif self._epochs >= _OVERTIME * self._first_crossing:
            reason = "the gradient has long been close to its noise"
        return Judgement({"eb_criterion": value}, reason)

    def get_state(self) -> dict[str, np.ndarray]:
        return {"epochs": np.array([self._epochs, self._first_crossing])}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self._epochs, self._first_crossing = state["epochs"]


def _add(factor: tf.Tensor, so_far: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
    return so_far + factor * term


@compiled
def _epoch_criterion(sums: _Sums) -> tf.Tensor:
    gradients, variances = [], []
    for index, (summed, squares) in enumerate(zip(sums.gradients, sums.squares)):
        size = tf.cast(sums.size, summed.dtype)
        gradients.append((summed + sums.penalties.get(index, 0.0)) / size)
        variances.append(Moments(summed / size, squares / size / size).noise(size))
    return criterion(gradients, variances)
