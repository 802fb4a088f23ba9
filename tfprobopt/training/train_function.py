"""A model's train function, with its own `train_step` run inside a `Step`."""

import contextlib
import functools
import math
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.method import Report
from tfprobopt.moments import Recording
from tfprobopt.ops.compilation import without_xla
from tfprobopt.ops.tensors import Tensors
from tfprobopt.patches.permanent import keras_train_function
from tfprobopt.patches.private import get_step_counter
from tfprobopt.training.batches import as_batch, looped
from tfprobopt.training.dry_run import build_by_tracing
from tfprobopt.training.layer_state import state_variables
from tfprobopt.training.models import (
    inline_train_step,
    is_built,
    loss_is_summed,
    loss_scale,
    refuses_xla,
)
from tfprobopt.training.observation import Observation
from tfprobopt.training.observer import Observer
from tfprobopt.training.optimizer import method_optimizers
from tfprobopt.training.step import Step, build_optimizer, may_hold_method
from tfprobopt.training.variables import distinct, read, reader, write

# Reading the optimizer's state waits for the device, so it is done only this often.
_CHECK_INTERVAL = 25


class TrainFunction:
    """Stands in for `model.train_function`; under a Keras optimizer, only while it has callbacks.

    Attributes:
        callbacks: The `ObservingCallback`s of the `fit` under way.
        extra_logs: The names of the logs that it adds to the model's.
        remembered: What callbacks keep from one `fit` to the next.
    """

    def __init__(self, model: keras.Model, plain: Callable | None = None) -> None:
        self._model, self._plain, self._calls = model, plain, 0
        self.callbacks: list[Any] = []
        self.extra_logs: set[str] = set()
        self.remembered: dict[Any, Any] = {}
        self._functions: dict[tuple[Observer, ...], Callable] = {(): looped(plain)} if plain else {}
        self._idle: list[Observer] = []
        self._observed: list[int] = []  # the ids of the weights that those have observed
        self._guarded: list[Any] = []
        self._read_guarded: Callable[[], Tensors] = list
        self._before: Tensors = []
        self._layout_version = 0

    @classmethod
    def around(cls, model: keras.Model) -> TrainFunction:
        """Keras's own function holds on to it, so that it lasts until the next `compile`."""
        plain = model.train_function
        held = getattr(plain, "__dict__", {})
        if "with_callbacks" not in held or held["with_callbacks"]._plain is not plain:
            held["with_callbacks"] = cls(model, plain)
        return held["with_callbacks"]

    def clear_callbacks(self) -> None:
        self.callbacks = []
        self._idle = distinct([observer for observers in self._functions for observer in observers])
        if self._plain and self._model.train_function is self:
            self._model.train_function = self._plain

    def reused(self, observer: Observer) -> Observer:
        """Returns one like it whose step an earlier `fit` has traced, or else itself."""
        trained = list(map(id, self._model.trainable_weights))
        usable = self._idle if trained == self._observed else []
        for earlier in usable:
            if earlier.settings == observer.settings:
                self._idle.remove(earlier)
                earlier.clear()
                return earlier
        outdated = {old for old in self._idle if not usable or type(old) is type(observer)}
        self._functions = {key: f for key, f in self._functions.items() if outdated.isdisjoint(key)}
        self._idle, self._observed = [old for old in usable if old not in outdated], trained
        return observer

    def __call__(self, iterator: Any) -> dict[str, tf.Tensor]:
        single = isinstance(iterator, types.GeneratorType)  # which `train_on_batch` passes
        try:
            logs = self._run(iterator, ()) if single else self._run_for_callbacks(iterator)
        except BaseException as error:
            # Keras tells callbacks of no error.
            if not single and not isinstance(error, (StopIteration, tf.errors.OutOfRangeError)):
                self.clear_callbacks()
            raise
        self._calls += 1
        if not single and self._calls % _CHECK_INTERVAL:
            return logs
        finite = [member.check_progress() for member in method_optimizers(self._model.optimizer)]
        if not single:
            return logs
        # `train_on_batch` returns its logs by position, and its callers expect only the metrics.
        # They are about this batch alone, so a discarded one leaves them undefined.
        return {
            n: v if all(finite) else math.nan for n, v in logs.items() if n not in self.extra_logs
        }

    def train(self, batches: Any) -> None:
        """Takes steps that no callback sees."""
        self._run(batches, ())

    def trace(self, batch: Any) -> tf.Graph:
        """Returns a graph that calls the step. That creates every variable, and runs nothing."""
        function = self._get_function(())
        return tf.function(lambda: function([batch]), autograph=False).get_concrete_function().graph

    def _run_for_callbacks(self, iterator: Any) -> dict[str, tf.Tensor]:
        for callback in self.callbacks:
            iterator = callback.batches(iterator)
        return self._run(iterator, tuple(filter(None, (c.observer() for c in self.callbacks))))

    def _get_function(self, observers: tuple[Observer, ...]) -> Callable:
        model = self._model
        version = sum(member.layout_version for member in method_optimizers(model.optimizer))
        if version != self._layout_version:
            self._layout_version, self._functions = version, {}
            self._guarded, self._read_guarded = [], list
        if observers not in self._functions:
            if is_built(model):  # variables made in the trace would have it traced again
                build_optimizer(model.optimizer, model)
            step = functools.partial(self._step, inline_train_step(model), observers)
            self._functions[observers] = looped(keras_train_function(model, step))
        return self._functions[observers]

    def _run(self, iterator: Any, observers: tuple[Observer, ...]) -> dict[str, tf.Tensor]:
        function = self._get_function(observers)
        self._before = self._read_guarded()
        try:
            return function(iterator)
        except tf.errors.OpError:
            self._undo_unfinished_step()
            raise
        finally:
            self._before = []

    def _step(self, train_step: Callable, observers: tuple[Observer, ...], data: Any) -> Any:
        model, data = self._model, as_batch(data)
        if not (tf.executing_eagerly() or is_built(model)):
            build_by_tracing(model, data)
        metrics = list(model.metrics_variables)
        before, summed, step = read(metrics), loss_is_summed(model), None
        observation = Observation(model, data, observers)
        with contextlib.ExitStack() as stack:
            stack.enter_context(without_xla(refuses_xla(model)))
            if observers:
                stack.enter_context(observation.activate())
            if may_hold_method(model.optimizer):
                step = Step(model, data, model.optimizer, summed, observation.needs)
                stack.enter_context(step)
            elif observers:
                scale, needs = loss_scale(model.optimizer), observation.needs
                stack.enter_context(
                    Recording(data, model, summed=summed, loss_scale=scale, needs=needs)
                )
            logs = train_step(data)
        if step is None or step.report is None or not method_optimizers(model.optimizer):
            return logs
        self._guard_variables()
        self.extra_logs = step.report.logs.keys() - logs.keys()
        return {**step.report.logs, **self._without_bad_batch(logs, metrics, before, step.report)}

    def _guard_variables(self) -> None:
        """A graph that fails midway, on a bad label say, has left the model on a trial point.

        XLA writes variables only at a step's end, and an eager `Step` restores them itself.
        """
        model = self._model
        if not (self._guarded or model.jit_compile or tf.executing_eagerly()):
            # A snapshot doubles its memory, and the optimizer's state is written only at the end.
            rewound = model.optimizer.variables if model.steps_per_execution > 1 else []
            counter = get_step_counter(method_optimizers(model.optimizer)[0])
            state = [*state_variables(model), *rewound]
            self._guarded = distinct([counter, *model.trainable_weights, *state])
            with tf.init_scope():
                self._read_guarded = reader(self._guarded, model.distribute_strategy)
                self._before = self._read_guarded()

    def _undo_unfinished_step(self) -> None:
        """An error after the update, as in a metric, leaves a finished step, which stays."""
        is_single = self._guarded and self._model.steps_per_execution == 1
        if not (is_single and self._guarded[0].numpy() != self._before[0]):
            write(self._guarded, self._before)

    def _without_bad_batch(
        self, logs: dict[str, Any], metrics: list[Any], before: Tensors, report: Report
    ) -> dict[str, Any]:
        """One non-finite batch would otherwise turn the whole epoch's metrics into NaN."""
        spoiled = self._model.get_metrics_result()
        write(metrics, [tf.where(report.finite, now, old) for now, old in zip(metrics, before)])
        logs = dict(logs)
        for name, result in self._model.get_metrics_result().items():
            value: Any = logs.get(name)
            if tf.is_tensor(value) and value.dtype.is_floating and value.shape == result.shape:
                # A step may log a value of its own under a metric's name.
                was = tf.cast(spoiled[name], value.dtype)
                is_metric = (value == was) | (tf.math.is_nan(value) & tf.math.is_nan(was))
                logs[name] = tf.where(is_metric, tf.cast(result, value.dtype), value)
        return logs
