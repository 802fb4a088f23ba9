"""Layers whose weights scale and shift features: the normalisations and PReLU."""

import keras
import numpy as np
import tensorflow as tf

from tfprobopt.moments.rules.registry import Gradients, LayerCall, register_rule
from tfprobopt.moments.terms import summed_to


@register_rule(
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
)
def normalization(call: LayerCall) -> Gradients:
    layer = call.layer
    # Renormalisation depends on moving statistics that the forward pass has already changed.
    if not getattr(layer, "renorm", False):
        yield from _scale_and_shift(
            call, getattr(layer, "gamma", None), getattr(layer, "beta", None)
        )


@register_rule(keras.layers.RMSNormalization)
def rms_normalization(call: LayerCall) -> Gradients:
    return _scale_and_shift(call, call.layer.scale, None)


@register_rule(keras.layers.PReLU)
def prelu(call: LayerCall) -> Gradients:
    layer, inputs, delta = call.operands()
    yield layer.alpha, summed_to(tf.minimum(inputs, 0) * delta, layer.alpha.shape)


def _scale_and_shift(
    call: LayerCall, scale: keras.Variable | None, shift: keras.Variable | None
) -> Gradients:
    layer, inputs, arguments, delta = call
    axes = np.ravel(layer.axis) % delta.shape.rank
    if 0 in axes:
        return
    shape = [delta.shape[axis] if axis in axes else 1 for axis in range(1, delta.shape.rank)]
    neutral = []
    if shift is not None:
        yield shift, summed_to(delta, shape)
        neutral.append((shift, tf.zeros(shift.shape, shift.dtype)))
    if scale is not None:
        neutral.append((scale, tf.ones(scale.shape, scale.dtype)))
        # The scope also discards this second update of the moving statistics.
        with keras.StatelessScope(neutral):
            normalized = type(layer).call(layer, inputs, **arguments)
        yield scale, summed_to(tf.cast(normalized, delta.dtype) * delta, shape)
