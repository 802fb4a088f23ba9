"""Ordinary, transposed, depthwise and separable convolutions in one to three dimensions."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfprobopt.moments.rules.registry import Gradients, LayerCall, register_rule
from tfprobopt.moments.terms import Outer, Select, Term, by_position, row_sums, summed_to, times

# From this many channels on, gathering whole pixels is faster than slicing.
_WIDE = 4


@dataclasses.dataclass
class _Convolution(Term):
    """The gradient of a kernel (*window, inputs per group, outputs), with channels last."""

    layer: Any
    inputs: tf.Tensor
    delta: tf.Tensor
    groups: int = 1

    def convolve(self, kernel: tf.Tensor) -> tf.Tensor:
        layer, inputs, padding = self.layer, self.inputs, self.layer.padding
        if padding == "causal":
            inputs, padding = self._padded(inputs), "valid"
        channels = inputs.shape[-1]
        # TensorFlow has a fast depthwise convolution only in two dimensions and equal strides.
        depthwise = self.groups == channels > 1 and layer.rank < 3 and len(set(layer.strides)) == 1
        convolution = keras.ops.depthwise_conv if depthwise else keras.ops.conv
        per_group = channels if depthwise else channels // self.groups
        kernel = tf.reshape(kernel, [*layer.kernel_size, per_group, -1])
        strides, dilation = tuple(layer.strides), tuple(layer.dilation_rate)
        return convolution(inputs, kernel, strides, padding, "channels_last", dilation)

    def slopes(self, direction: tf.Tensor) -> tf.Tensor:
        return row_sums(self.convolve(direction) * self.delta)

    def gradients(self, select: Select) -> tf.Tensor:
        delta = select(self.delta)
        patches, delta = by_position(self._patches(select(self.inputs), delta)), by_position(delta)
        if self.groups == 1:
            return tf.matmul(patches, delta, transpose_a=True)
        leading = tf.unstack(tf.shape(delta)[:2])
        window, per_group = math.prod(self.layer.kernel_size), self.inputs.shape[-1] // self.groups
        patches = tf.reshape(patches, [*leading, window, self.groups, per_group])
        delta = tf.reshape(delta, [*leading, self.groups, delta.shape[-1] // self.groups])
        return tf.einsum("bpwgi,bpgo->bwigo", patches, delta)

    def workspace(self) -> int:
        positions = self.delta.shape[1:-1].num_elements() or 1024
        return positions * math.prod(self.layer.kernel_size) * self.inputs.shape[-1]

    def _padded(self, inputs: tf.Tensor) -> tf.Tensor:
        layer = self.layer
        if layer.padding == "valid":
            return inputs
        paddings = [[0, 0]]
        for length, size, stride, dilation in zip(
            keras.ops.shape(inputs)[1:], layer.kernel_size, layer.strides, layer.dilation_rate
        ):
            span = (size - 1) * dilation
            if layer.padding == "causal":
                paddings.append([span, 0])
            else:
                total = span - (length - 1) % stride
                total = max(total, 0) if isinstance(total, int) else tf.maximum(total, 0)
                paddings.append([total // 2, total - total // 2])
        return tf.pad(inputs, [*paddings, [0, 0]])

    def _patches(self, inputs: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
        """Returns the window that each output position saw, flattened into the last axis."""
        layer, inputs = self.layer, self._padded(inputs)
        sizes, lengths = keras.ops.shape(inputs)[1:-1], keras.ops.shape(delta)[1:-1]
        axes = list(zip(layer.kernel_size, layer.strides, layer.dilation_rate, lengths))
        if inputs.shape[-1] >= _WIDE and inputs.shape[1:].is_fully_defined():
            steps = [
                [stride * np.arange(length) for _, stride, _, length in axes],
                [dilation * np.arange(size) for size, _, dilation, _ in axes],
            ]
            corners, offsets = (np.ravel_multi_index(np.ix_(*s), sizes).ravel() for s in steps)
            return by_position(
                tf.gather(by_position(inputs), corners[:, None] + offsets, axis=1), 2
            )
        for axis, (size, stride, dilation, length) in reversed(list(enumerate(axes, 1))):
            starts = range(0, size * dilation, dilation)
            windows = [slice(start, start + (length - 1) * stride + 1, stride) for start in starts]
            inputs = tf.concat([inputs[(slice(None),) * axis + (w,)] for w in windows], -1)
        return inputs


def _channels_last(call: LayerCall) -> tuple[Any, tf.Tensor, tf.Tensor]:
    layer, inputs, delta = call.operands()
    if layer.data_format == "channels_first":
        order = [0, *range(2, layer.rank + 2), 1]
        inputs, delta = tf.transpose(inputs, order), tf.transpose(delta, order)
    return layer, inputs, delta


def _bias(layer: Any, delta: tf.Tensor) -> Gradients:
    if layer.use_bias:
        yield layer.bias, summed_to(delta, layer.bias.shape)


@register_rule(layers.Conv1D, layers.Conv2D, layers.Conv3D, before_activation=True)
def convolution(call: LayerCall) -> Gradients:
    layer, inputs, delta = _channels_last(call)
    yield from _bias(layer, delta)
    if layer.lora_enabled:
        return
    if {*layer.kernel_size, *layer.strides, layer.groups} == {1}:
        yield layer.kernel, Outer(inputs, delta)
    else:
        yield layer.kernel, _Convolution(layer, inputs, delta, layer.groups)


@register_rule(
    layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose, before_activation=True
)
def transposed_convolution(call: LayerCall) -> Gradients:
    layer, inputs, delta = _channels_last(call)
    yield from _bias(layer, delta)
    # It is the adjoint of the convolution that maps its output back to its input.
    yield layer.kernel, _Convolution(layer, delta, inputs)


@register_rule(layers.DepthwiseConv1D, layers.DepthwiseConv2D, before_activation=True)
def depthwise_convolution(call: LayerCall) -> Gradients:
    layer, inputs, delta = _channels_last(call)
    yield from _bias(layer, delta)
    yield layer.kernel, _Convolution(layer, inputs, delta, inputs.shape[-1])


@register_rule(layers.SeparableConv1D, layers.SeparableConv2D, before_activation=True)
def separable_convolution(call: LayerCall) -> Gradients:
    layer, inputs, delta = _channels_last(call)
    yield from _bias(layer, delta)
    mixing = tf.reshape(layer.pointwise_kernel, layer.pointwise_kernel.shape[-2:])
    depthwise = _Convolution(layer, inputs, times(delta, mixing, transpose=True), inputs.shape[-1])
    yield layer.depthwise_kernel, depthwise
    yield layer.pointwise_kernel, Outer(depthwise.convolve(layer.depthwise_kernel), delta)
