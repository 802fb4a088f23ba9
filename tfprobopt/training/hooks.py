"""What the permanent patches do, and the base of callbacks that look inside the steps."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.ops.compilation import release_old_traces
from tfprobopt.patches import permanent
from tfprobopt.patches.private import own_variables
from tfprobopt.training.models import optimizers_of
from tfprobopt.training.observer import Observer
from tfprobopt.training.optimizer import method_optimizers
from tfprobopt.training.state_tree import set_state_tree
from tfprobopt.training.step import may_hold_method
from tfprobopt.training.train_function import TrainFunction


def attach_to_keras() -> None:
    """Each optimizer and callback calls this when it is constructed."""
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"tfprobopt needs Keras's TensorFlow backend, but it is '{keras.backend.backend()}'. "
            "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
        )
    release_old_traces()
    permanent.install(
        train_function=_make_train_function,
        train_begin=_on_train_begin,
        epoch_logs=_epoch_logs,
        progress_bar=_show_epoch,
        wrapper_loading=_load_wrapper,
        state_tree=set_state_tree,
        automatic_xla=_resolve_automatic_xla,
    )


class ObservingCallback(keras.callbacks.Callback):
    """The train function asks it, before each call, what it wants to see."""

    quiet_logs: tuple[str, ...] = ()  # prefixes of those that the progress bar leaves out

    def __init__(self) -> None:
        super().__init__()
        attach_to_keras()
        self.other_callbacks: Sequence[keras.callbacks.Callback] = ()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.attach()

    def attach(self) -> None:
        """Not once for the whole fit, as another callback may have the function made anew."""
        if not isinstance(self.model.train_function, TrainFunction):
            self.model.train_function = TrainFunction.around(self.model)
        if self not in self.model.train_function.callbacks:
            self.model.train_function.callbacks.append(self)

    def on_train_end(self, logs: Any = None) -> None:
        if function := _train_function(self):
            function.clear_callbacks()

    def batches(self, iterator: Any) -> Any:
        """What the next call trains on: `fit`'s iterator, or the batches read from it."""
        return iterator

    def observer(self) -> Observer | None:
        """That of the next steps. Each set of observers is traced once."""
        raise NotImplementedError


def _train_function(callback: keras.callbacks.Callback) -> TrainFunction | None:
    function = getattr(getattr(callback, "model", None), "train_function", None)
    return function if isinstance(function, TrainFunction) else None


def _make_train_function(original: Callable, model: keras.Model, force: bool = False) -> Any:
    optimizer = getattr(model, "optimizer", None)
    is_needed = force or model.train_function is None
    if not (may_hold_method(optimizer) or (is_needed and _holds_method(model))):
        return original(model, force=force)
    for member in method_optimizers(optimizer):
        member.begin_fit()
    if is_needed:
        model.train_function = TrainFunction(model)
    return model.train_function


def _resolve_automatic_xla(original: Callable, model: keras.Model) -> bool | int:
    """Returns 0 where a strategy turns `"auto"` off, which tells it from a user's `False`."""
    replica_count = model.distribute_strategy.num_replicas_in_sync
    is_distributed = tf.distribute.has_strategy() or replica_count > 1
    return 0 if is_distributed and _holds_method(model) else original(model)


def _holds_method(model: keras.Model) -> bool:
    return any(map(may_hold_method, optimizers_of(model)))


def _on_train_begin(original: Callable, group: Any, logs: Any = None) -> None:
    if function := _train_function(group):
        function.clear_callbacks()  # of a fit that ended in an error
    # Ours run first, so that every other callback sees their logs.
    group.callbacks.sort(key=lambda callback: not isinstance(callback, ObservingCallback))
    optimizer = getattr(getattr(group, "model", None), "optimizer", None)
    for callback in group.callbacks:
        for member in method_optimizers(optimizer):
            member.check_callback(callback)
        if isinstance(callback, ObservingCallback):
            callback.other_callbacks = group.callbacks
    original(group, logs)


def _epoch_logs(original: Callable, model: keras.Model, logs: Any) -> Any:
    """Keras logs the metrics' results, over all replicas, only if the step logs nothing else."""
    names = getattr(model.train_function, "extra_logs", ())
    if not (extra := {name: logs[name] for name in names if name in logs}):
        return original(model, logs)
    return {**original(model, {n: v for n, v in logs.items() if n not in extra}), **extra}


def _show_epoch(original: Callable, bar: Any, epoch: int, logs: Any = None) -> None:
    function = _train_function(bar)
    if function and logs:
        quiet = tuple(prefix for callback in function.callbacks for prefix in callback.quiet_logs)
        logs = {name: value for name, value in logs.items() if not name.startswith(quiet)}
    original(bar, epoch, logs)


def _load_wrapper(original: Callable, wrapper: keras.Optimizer, store: Any) -> None:
    """A wrapper saves its members' variables once more, by position. They load their own."""
    if not method_optimizers(wrapper) or not store.keys():
        return original(wrapper, store)
    for index, variable in enumerate(own_variables(wrapper)):
        variable.assign(store[str(index)])
