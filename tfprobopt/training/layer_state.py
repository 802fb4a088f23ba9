"""What layers learn in the forward pass, besides their weights, and how much of it stays."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.method import Report
from tfprobopt.ops.tensors import all_finite
from tfprobopt.patches.private import own_weights, sublayers
from tfprobopt.patches.temporary import on_layer_method
from tfprobopt.training.variables import distinct, read, restored

_AMPLIFICATION = 100.0  # more would mostly amplify an update's rounding


def state_variables(model: Any) -> list[Any]:
    """Such as BatchNormalization's moments and a stateful RNN's state."""
    layers = sublayers(model)
    found = [v for layer in layers if layer.trainable for v in own_weights(layer, trainable=False)]
    found += _carried(layers)
    return distinct([v for v in found if isinstance(v, keras.Variable) and "float" in v.dtype])


def _carried(layers: Sequence[keras.Layer]) -> list[Any]:
    return keras.tree.flatten([getattr(layer, "states", None) for layer in layers])


class LayerState:
    """Create it before the forward pass."""

    def __init__(self, model: Any) -> None:
        self._layers, self.variables = sublayers(model), state_variables(model)
        self.before, self._calls = read(self.variables), collections.Counter[int]()

    def counting(self, in_step: Callable[[], bool]) -> contextlib.AbstractContextManager:
        """Counts each BatchNormalization's calls, except those in a loop or a nested function."""

        def call(original: Callable, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            self._calls[id(layer)] += in_step()
            return original(layer, *args, **kwargs)

        return on_layer_method(keras.layers.BatchNormalization, "call", call)

    def settle(self, report: Report) -> None:
        """Keeps what the layers wrote, unless it is not finite or comes from a discarded batch."""
        # An RNN's state follows the data, whatever becomes of the step.
        carried = set(map(id, _carried(self._layers)))
        norms = {
            id(variable): layer
            for layer in self._layers
            if isinstance(layer, keras.layers.BatchNormalization)
            for variable in own_weights(layer, trainable=False)
        }
        for variable, before, now in zip(self.variables, self.before, read(self.variables)):
            stays = True if id(variable) in carried else report.finite
            if layer := norms.get(id(variable)):
                # These describe the point, and must fit the weights that the model is left with.
                stays = report.kept
                if report.statistics_rates and layer.momentum < 1:
                    share = _share(*report.statistics_rates, layer.momentum, self._calls[id(layer)])
                    now = before + tf.cast(share, now.dtype) * (now - before)
            variable.assign(tf.where(all_finite(now) & stays, now, before))


def _share(least: tf.Tensor, most: tf.Tensor, momentum: float, calls: int) -> tf.Tensor:
    """The factor on a layer's update of its statistics that brings its rate into the range."""
    rate = 1 - momentum ** max(calls, 1)
    share = tf.clip_by_value(tf.constant(rate, tf.float64), least, most) / rate
    # In a loop a layer runs an unknown number of times, and a larger update could overshoot.
    return tf.minimum(share, _AMPLIFICATION if calls else 1.0)


@contextlib.contextmanager
def preserved(model: keras.Model, also: Sequence[Any] = ()) -> Iterator[None]:
    """Undoes what forward passes do to weights, state, seeds and metrics. For eager mode."""
    with restored([*model.variables, *state_variables(model), *model.metrics_variables, *also]):
        try:
            yield
        finally:
            model.reset_metrics()  # some may have been created meanwhile
