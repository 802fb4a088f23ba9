"""What steps, callbacks and figures need to know of a model."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.ops import device
from tfprobopt.patches.private import children, get_requested_jit_compile, own_weights, sublayers
from tfprobopt.training.optimizer import members
from tfprobopt.training.variables import distinct


def is_built(model: Any) -> bool:
    return all(layer.built for layer in sublayers(model))


def refuses_xla(model: keras.Model) -> bool:
    """Whether the user has turned it off. Keras itself does so on a CPU, and for some layers."""
    possible = device.has_gpu() and all(layer.supports_jit for layer in sublayers(model))
    # Under a strategy Keras turns it off as well, whatever `compile` was given.
    if model.distribute_strategy.num_replicas_in_sync > 1:
        return possible and get_requested_jit_compile(model) is False
    return possible and model.jit_compile is False


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The compiled one, and any that the model or a layer holds for its own `train_step`."""
    attributes = [value for layer in sublayers(model) for value in vars(layer).values()]
    return distinct([a for a in attributes if isinstance(a, keras.optimizers.Optimizer)])


def learning_rates(model: keras.Model) -> list[keras.Variable]:
    """Those that a callback can set."""
    rates = [member.learning_rate for outer in optimizers_of(model) for member in members(outer)]
    return [rate for rate in rates if isinstance(rate, keras.Variable)]


def inline_train_step(model: keras.Model) -> Callable:
    """As a `tf.function` of its own, `train_step` would hide the step in another graph."""
    if not hasattr(model.train_step, "python_function"):
        return model.train_step
    return functools.partial(tf.autograph.to_graph(type(model).train_step.python_function), model)


def loss_is_summed(model: Any) -> bool:
    """Whether the compiled loss adds the examples up, where most losses average them."""
    losses = [loss for loss in keras.tree.flatten(getattr(model, "loss", None)) if loss is not None]
    reductions = {getattr(loss, "reduction", "mean") for loss in losses}
    return bool(reductions) and reductions <= {"sum", "none", None}


def loss_scale(optimizer: Any) -> tf.Tensor | None:
    wraps = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scales = wraps or getattr(optimizer, "loss_scale_factor", None) is not None
    return optimizer.scale_loss(tf.constant(1.0)) if scales else None


def normalizes_batches(model: keras.Layer) -> bool:
    kind = keras.layers.BatchNormalization
    return any(isinstance(layer, kind) and layer.trainable for layer in sublayers(model))


def weights_by_layer(model: keras.Layer, weights: Sequence[Any]) -> dict[str, list[int]]:
    """Groups the indices of `weights` under their layers' names, joined by "/" where nested."""
    unclaimed = {id(weight): index for index, weight in enumerate(weights)}
    groups: dict[str, list[int]] = {}

    def visit(layer: keras.Layer, path: list[str]) -> None:
        own = [unclaimed.pop(id(w)) for w in own_weights(layer) if id(w) in unclaimed]
        if own:
            name = first = "/".join(path) or layer.name
            copies = itertools.count(2)
            while name in groups:
                name = f"{first} ({next(copies)})"
            groups[name] = own
        for inner in children(layer):
            visit(inner, [*path, inner.name])

    visit(model, [])
    return groups
