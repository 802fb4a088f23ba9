"""Logs how noisy the gradients are."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfprobopt import arguments
from tfprobopt.method import Report
from tfprobopt.moments import RATIO_PROBES, Measurement, Needs
from tfprobopt.ops import diagnostics
from tfprobopt.training.hooks import ObservingCallback
from tfprobopt.training.models import normalizes_batches, weights_by_layer
from tfprobopt.training.observer import Observer

SNR_PREFIX = "snr/"


class GradientMonitor(ObservingCallback):
    """Logs the gradients' noise, with any optimizer, as means over each epoch.

    | Log | Meaning |
    | --- | --- |
    | `snr/<layer>` | The layer's squared true gradient over the variance of a batch's gradient |
    | `noise_scale` | The batch size at which that ratio would be 1 for the whole model |
    | `suggested_batch_size` | The power of two nearest to `noise_scale` |
    | `gaussian_fraction` | The share of layers whose batch gradient is near Gaussian |

    Args:
        every: Measure the first step of each epoch, and then one in this many.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1, name="head")])
        >>> model.compile("sgd", "mse")
        >>> x = np.random.normal(size=(64, 3))
        >>> sorted(model.fit(x, x[:, 0], callbacks=[GradientMonitor()], verbose=0).history)
        ['gaussian_fraction', 'loss', 'noise_scale', 'snr/head', 'suggested_batch_size']
    """

    quiet_logs = (SNR_PREFIX,)  # a hundred ratios would flood the bar

    def __init__(self, every: int = 10) -> None:
        super().__init__()
        self.every = arguments.integer("every", every, 1)

    def on_train_begin(self, logs: Any = None) -> None:
        self._observer: _NoiseObserver | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._next = self._steps = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_begin(batch, logs)
        if self._observer is None:
            self._observer = self.model.train_function.reused(_NoiseObserver(self.model))
        self._steps, self._due = batch + self.model.steps_per_execution, batch >= self._next
        if self._due:
            self._next = batch + self.every

    def observer(self) -> Observer | None:
        return self._observer if self._due else None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._observer is None or (state := self._observer.state) is None or logs is None:
            return
        layers, (sums, counts) = self._observer.layers, map(np.asarray, state.read())
        self._observer.clear()
        means = np.divide(sums, counts, out=np.full_like(sums, math.nan), where=counts > 0)
        size, (ratios, verdicts) = means[0], np.split(means[1:], [1 + len(layers)])
        if size == 1:
            raise ValueError(
                "GradientMonitor measures the variance within a batch, which a batch of one "
                "example does not have. Use a `batch_size` of at least 2."
            )
        if self._observer.by_halves:
            ratios = 2 * ratios / np.maximum(1 - ratios, 1e-9)
        whole, ratios = ratios[0], ratios[1:]
        # A signal that a whole epoch could not resolve is as good as none.
        noise_scale = size / np.maximum(whole, 1 / self._steps)
        judged = verdicts[np.isfinite(verdicts)]
        found = dict(zip((SNR_PREFIX + name for name in layers), np.maximum(ratios, 0))) | {
            "noise_scale": noise_scale,
            "suggested_batch_size": 2 ** np.maximum(np.round(np.log2(noise_scale)), 1),
            "gaussian_fraction": judged.mean() if len(judged) else math.nan,
        }
        logs.update({name: float(value) for name, value in found.items()})


class _Sums(NamedTuple):
    """Of the batch size, the model's ratio, each layer's ratio, and whether each is Gaussian."""

    values: tf.Tensor
    counts: tf.Tensor


class _NoiseObserver(Observer):
    probes = RATIO_PROBES

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        # Under BatchNormalization the examples' terms partly cancel, and overstate the noise.
        halves = Needs.HALVES if normalizes_batches(self._model) else Needs.NOTHING
        return Needs.GRADIENT_NOISE | Needs.SLOPES | halves

    def init(self, weights: list[Any], measurement: Measurement) -> _Sums:
        self.layers = weights_by_layer(self._model, weights)
        self.by_halves = measurement.halves is not None
        return _Sums(*[tf.zeros(2 + 2 * len(self.layers), tf.float64)] * 2)

    def update(self, state: _Sums, measurement: Measurement, report: Report) -> _Sums:
        gradients = measurement.gradients
        compare = diagnostics.agreement if self.by_halves else diagnostics.signal_to_noise
        pair = measurement.halves or (gradients, measurement.gradient_noise)
        groups = [range(len(gradients)), *self.layers.values()]
        values = [tf.cast(measurement.size, tf.float64)]
        values += [compare(*([part[i] for i in group] for part in pair)) for group in groups]
        seed = tf.cast(measurement.seed, tf.int64) * len(gradients)
        for group in groups[1:]:
            signs = {i: diagnostics.scrambled_signs(gradients[i], seed + i) for i in group}
            powers = measurement.slopes.powers(signs)
            values.append(diagnostics.is_near_gaussian(powers, measurement.size))
        found = tf.stack(values)
        counted = report.kept & tf.math.is_finite(found)
        sums = tf.where(counted, state.values + found, state.values)
        return _Sums(sums, state.counts + tf.cast(counted, tf.float64))
