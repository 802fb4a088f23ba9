"""Drop-in layers that tap their own gradient, in whatever `Recording` they are called.

They compute, save and export exactly as their Keras namesakes do, and share their rules. `fit`
taps stock layers too, so these are for code that has no list of its layers to hand over.
"""

from typing import Any

import keras
import tensorflow as tf

from tfprobopt.moments.recording import current_recording


class Tapped:
    """A mixin for a layer that has a rule: `class Mine(Tapped, keras.layers.Layer)`."""

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording = current_recording()
        if recording is not None:
            recording.taps.watch(self)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def _with_tap(base: type) -> Any:
    members = {"__doc__": f"`keras.layers.{base.__name__}` with a tap.", "__module__": __name__}
    layer = type(base.__name__, (Tapped, base), members)
    return keras.saving.register_keras_serializable(package="tfprobopt")(layer)


Dense = _with_tap(keras.layers.Dense)
EinsumDense = _with_tap(keras.layers.EinsumDense)
Conv1D = _with_tap(keras.layers.Conv1D)
Conv2D = _with_tap(keras.layers.Conv2D)
Conv3D = _with_tap(keras.layers.Conv3D)
Conv1DTranspose = _with_tap(keras.layers.Conv1DTranspose)
Conv2DTranspose = _with_tap(keras.layers.Conv2DTranspose)
Conv3DTranspose = _with_tap(keras.layers.Conv3DTranspose)
DepthwiseConv1D = _with_tap(keras.layers.DepthwiseConv1D)
DepthwiseConv2D = _with_tap(keras.layers.DepthwiseConv2D)
SeparableConv1D = _with_tap(keras.layers.SeparableConv1D)
SeparableConv2D = _with_tap(keras.layers.SeparableConv2D)
Embedding = _with_tap(keras.layers.Embedding)
BatchNormalization = _with_tap(keras.layers.BatchNormalization)
GroupNormalization = _with_tap(keras.layers.GroupNormalization)
LayerNormalization = _with_tap(keras.layers.LayerNormalization)
RMSNormalization = _with_tap(keras.layers.RMSNormalization)
