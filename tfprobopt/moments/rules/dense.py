"""Dense and EinsumDense, and through the latter the attention layers."""

import dataclasses
import string

import keras
import tensorflow as tf

from tfprobopt.moments.rules.registry import Gradients, LayerCall, register_rule
from tfprobopt.moments.terms import Outer, Select, Term, by_position, row_sums, summed_to, times


@register_rule(keras.layers.Dense, before_activation=True)
def dense(call: LayerCall) -> Gradients:
    layer, inputs, delta = call.operands()
    if layer.lora_enabled:
        scaled = delta * (layer.lora_alpha / layer.lora_rank)
        yield layer.lora_kernel_a, Outer(inputs, times(scaled, layer.lora_kernel_b, transpose=True))
        yield layer.lora_kernel_b, Outer(times(inputs, layer.lora_kernel_a), scaled)
    else:
        yield layer.kernel, Outer(inputs, delta)
    if layer.bias is not None:
        yield layer.bias, summed_to(delta, layer.bias.shape)


@dataclasses.dataclass
class _Contraction(Term):
    """The gradient of the kernel in any einsum whose input and output lead with the batch."""

    labels: tuple[str, str, str]
    inputs: tf.Tensor
    delta: tf.Tensor

    def gradients(self, select: Select) -> tf.Tensor:
        source, kernel, result = self.labels
        equation = f"{source},{result}->{source[0]}{kernel}"
        return tf.einsum(equation, select(self.inputs), select(self.delta))

    def slopes(self, direction: tf.Tensor) -> tf.Tensor:
        equation = "{},{}->{}".format(*self.labels)
        return row_sums(tf.einsum(equation, self.inputs, direction) * self.delta)


@register_rule(keras.layers.EinsumDense, before_activation=True)
def einsum_dense(call: LayerCall) -> Gradients:
    layer, inputs, delta = call.operands()
    source, kernel, result = _labels(layer.equation, inputs.shape.rank)
    if source[0] != result[0] or source[0] in kernel:
        return
    if layer.bias is not None and len(layer.bias.shape) < delta.shape.rank:
        yield layer.bias, summed_to(delta, layer.bias.shape)
    if layer.lora_enabled:
        return
    kept = "".join(label for label in source if label not in kernel)
    rows, columns = source[len(kept) :], result[len(kept) :]
    if source.startswith(kept) and result.startswith(kept) and kernel == rows + columns:
        yield layer.kernel, Outer(by_position(inputs, len(rows)), by_position(delta, len(columns)))
    else:
        yield layer.kernel, _Contraction((source, kernel, result), inputs, delta)


def _labels(equation: str, input_rank: int) -> tuple[str, str, str]:
    """Returns the labels of input, kernel and output, with an ellipsis spelled out."""
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    elided = input_rank - len(equation.split(",")[0].replace("...", ""))
    source, kernel, result = equation.replace("...", unused[:elided]).replace("->", ",").split(",")
    return source, kernel, result
