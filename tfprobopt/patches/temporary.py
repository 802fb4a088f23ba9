"""Patches that last while one step is traced or runs eagerly.

Each `replacement` is called as `replacement(original, *args, **kwargs)`, in this thread only.
"""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from tfprobopt.patches.shadow import replaced, shadow


def on_gradient(replacement: Callable) -> AbstractContextManager:
    """Reveals the very loss that a step differentiates, whoever wrote the step."""
    return shadow([tf.GradientTape], "gradient", replacement)


def on_layer_method(layer: Any, name: str, replacement: Callable) -> AbstractContextManager:
    """Of one layer, or of a class. The replacement for a class receives the layer too."""
    return shadow([layer], name, replacement)


def on_apply(optimizer: keras.Optimizer, replacement: Callable) -> AbstractContextManager:
    return shadow([optimizer], "apply", replacement)


@contextlib.contextmanager
def on_any_apply(
    replacement: Callable, classes: Sequence[type] = (), instances: Sequence[Any] = ()
) -> Iterator[None]:
    """Replaces `apply` of Keras's optimizers and of `classes`. The optimizer follows `original`.

    List among `instances` any optimizer that may be under `on_apply`, which takes precedence.
    """
    optimizers = keras.optimizers
    stock = optimizers.Optimizer, optimizers.LossScaleOptimizer, optimizers.MultiOptimizer
    with contextlib.ExitStack() as stack:
        for optimizer in instances:
            stack.enter_context(on_apply(optimizer, _bind_optimizer(replacement, optimizer)))
        stack.enter_context(shadow([*stock, *classes], "apply", replacement))
        yield


def _bind_optimizer(replacement: Callable, optimizer: keras.Optimizer) -> Callable:
    return lambda original, *args, **kwargs: replacement(original, optimizer, *args, **kwargs)


def without_updates(optimizers: Sequence[keras.Optimizer]) -> AbstractContextManager:
    """In every thread, as a `LossScaleOptimizer` starts new ones on replicas."""
    return shadow(optimizers, "apply", _skip, all_threads=True)


def without_penalties(model: keras.Model) -> AbstractContextManager:
    """Those of the weights' regularizers. What a layer adds in its forward pass stays."""
    return shadow([model], "_get_regularization_losses", lambda original: [])


@contextlib.contextmanager
def without_metrics(model: keras.Model) -> Iterator[None]:
    with shadow(model.metrics, "update_state", _skip), shadow(model.metrics, "result", _skip):
        yield


def use_eager_seeds(generator: random.Random) -> AbstractContextManager:
    """Draws the seeds of eager random operations from `generator`, and not from TensorFlow's."""
    return replaced(context.context(), "_rng", generator)


def without_cudnn() -> AbstractContextManager:
    """Its backward pass may overwrite what the forward pass saved, so it cannot be run twice."""

    def loop(original: Callable, *args: Any, **kwargs: Any) -> Any:
        return keras.layers.RNN.inner_loop(*args, **kwargs)

    return shadow([keras.layers.LSTM, keras.layers.GRU], "inner_loop", loop)


@contextlib.contextmanager
def inference_mode(model: keras.Model) -> Iterator[None]:
    """Passes `training=False` to the layers that are given that argument, and to `compute_loss`."""

    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | ({"training": False} if "training" in kwargs else {}))

    def compute_loss(original: Callable, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        if "training" in bound.signature.parameters:
            bound.arguments["training"] = False
        return original(*bound.args, **bound.kwargs)

    with shadow([keras.Layer], "__call__", call), shadow([model], "compute_loss", compute_loss):
        yield


@contextlib.contextmanager
def on_eager_operation(callback: Callable) -> Iterator[None]:
    """Calls `callback(type, inputs, attributes, outputs, ...)` after each operation."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def _skip(*args: Any, **kwargs: Any) -> float:
    return 0.0
