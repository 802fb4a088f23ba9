"""Measures the updates of one training step for the callbacks' observers."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.method import Report
from tfprobopt.moments import Measurement, Needs, Recording, measure
from tfprobopt.moments.measurement import concatenate_measurements
from tfprobopt.moments.needs import combine_needs
from tfprobopt.moments.recording import current_recording
from tfprobopt.patches import temporary
from tfprobopt.patches.private import trained_weights
from tfprobopt.training.dry_run import half_gradients
from tfprobopt.training.observer import Observer
from tfprobopt.training.state import StateVariables

active_observation = contextvars.ContextVar["Observation | None"]("observation", default=None)


class Observation:
    """A step may apply several optimizers. Observers see one measurement of all their weights.

    Attributes:
        needs: The statistics that the observers ask for.
        reports: A `Report` for each update so far.
    """

    def __init__(self, model: keras.Model, batch: Any, observers: Sequence[Observer]) -> None:
        self._model, self._batch = model, batch
        self.needs = combine_needs(observer.needs for observer in observers)
        self.reports: list[Report] = []
        self._weights: list[Any] = []
        self._measurements: dict[Observer, list[Measurement]] = {o: [] for o in observers}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Measures each update inside the context, and then updates the observers' states."""
        with active_observation.set(self), temporary.on_any_apply(self._apply_keras_optimizer):
            yield
        if not self.reports:
            raise RuntimeError(
                "A callback measures the gradients, but the training step never called `apply` on "
                "an optimizer. Apply the gradients outside any nested `tf.function` or `tf.cond`."
            )
        report = join_reports(self.reports)
        for observer, measurements in self._measurements.items():
            measurement = concatenate_measurements(measurements)
            if observer.state is None:
                with tf.init_scope():
                    observer.state = StateVariables(observer.init(self._weights, measurement))
            observer.state.write(observer.update(observer.state.read(), measurement, report))

    def measure_update(self, recording: Recording, weights: list[Any]) -> None:
        """Call it before the update changes `weights`, and append to `reports` afterwards."""
        self._weights += weights
        for observer, measurements in self._measurements.items():
            measurement = measure(recording, weights, observer.needs, observer.probes)
            if Needs.HALVES in observer.needs:
                halves = half_gradients(self._model, self._batch, len(self.reports))
                measurement = measurement._replace(halves=halves)
            measurements.append(measurement)

    def _apply_keras_optimizer(
        self, original: Callable, optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        recording = current_recording()
        if recording is None or not recording.taps.is_listening():
            return original(optimizer, grads, trainable_variables)
        weights = list(trainable_variables or trained_weights(optimizer))
        recording.check_source(grads, weights)
        recording.seed = tf.convert_to_tensor(optimizer.iterations)
        with recording.paused():
            self.measure_update(recording, weights)
            self.reports.append(make_plain_report(recording, weights))
            return original(optimizer, grads, trainable_variables)


def make_plain_report(recording: Recording, weights: list[Any]) -> Report:
    """Returns the report of a Keras optimizer's update."""
    is_finite = tf.math.is_finite(recording.statistics(weights).loss)
    return Report(is_finite, is_finite)


def join_reports(reports: list[Report]) -> Report:
    """The logs of a second optimizer end in `_1`, and so on."""
    joined = reports[0]
    for index, (finite, kept, logs, *_) in enumerate(reports[1:], 1):
        logs = {**joined.logs, **{f"{name}_{index}": value for name, value in logs.items()}}
        joined = joined._replace(finite=joined.finite & finite, kept=joined.kept & kept, logs=logs)
    return joined
