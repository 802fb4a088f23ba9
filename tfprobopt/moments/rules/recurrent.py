"""LSTM, GRU and SimpleRNN.

No tap fits inside Keras's loop over time. So the step runs an equivalent loop whose input
projection is taken out of it. The gradient of that projection is the gradient of every step's
gates, which with the sequence of states makes both kernels ordinary `Outer` terms.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfprobopt.moments.rules.registry import RULES, Gradients, LayerCall, LayerRule
from tfprobopt.moments.terms import Explicit, Outer, summed_to, times

# Each returns the new states, followed by anything else that the rule needs of the step.
States = list[tf.Tensor]


def _simple_step(cell: Any, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
    return [cell.activation(projected + recurrent)]


def _lstm_step(cell: Any, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
    write, forget, candidate, read = tf.split(projected + recurrent, 4, axis=1)
    gate = cell.recurrent_activation
    memory = gate(forget) * states[1] + gate(write) * cell.activation(candidate)
    return [gate(read) * cell.activation(memory), memory]


def _gru_step(cell: Any, projected: tf.Tensor, recurrent: tf.Tensor, states: States) -> States:
    new, old = tf.split(projected, 3, axis=1), tf.split(recurrent, 3, axis=1)
    keep, reset = (cell.recurrent_activation(new[i] + old[i]) for i in (0, 1))
    return [keep * states[0] + (1 - keep) * cell.activation(new[2] + reset * old[2]), reset]


_STEPS = {
    layers.SimpleRNNCell: _simple_step,
    layers.LSTMCell: _lstm_step,
    layers.GRUCell: _gru_step,
}


def _has_exact_loop(layer: Any) -> bool:
    cell = layer.cell
    plain = getattr(cell, "implementation", 2) == 2 and getattr(cell, "reset_after", True)
    return type(cell) in _STEPS and plain and not cell.recurrent_dropout


def _loop(
    call: Any, keras_loop: Callable, sequences: Any, initial_state: Any, mask: Any, training: Any
) -> tuple[tf.Tensor, tf.Tensor, States]:
    layer, cell = call.layer, call.layer.cell
    if not _has_exact_loop(layer):
        return keras_loop(sequences, initial_state, mask, training)
    mask = keras.tree.flatten(mask)[0]
    if mask is not None:
        mask = tf.reshape(tf.cast(mask, tf.bool), [*keras.ops.shape(sequences)[:2], 1])
    if training and 0 < cell.dropout < 1:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]
    if layer.go_backwards:
        sequences = tf.reverse(sequences, [1])
        mask = None if mask is None else tf.reverse(mask, [1])

    # A GRU has a row of biases for each of its kernels.
    biases = (
        [] if cell.bias is None else tf.unstack(tf.reshape(cell.bias, [-1, cell.kernel.shape[1]]))
    )
    projected = times(sequences, tf.convert_to_tensor(cell.kernel))
    projected = call.tap(projected + biases[0] if biases else projected)
    initial = keras.tree.flatten(initial_state)
    history = _scan(cell, projected, biases[1:], initial, mask)

    outputs = _swap_time(history[0])
    previous = tf.concat([initial[0][:, None], outputs[:, :-1]], 1)
    call.saved = (sequences, previous, [_swap_time(gate) for gate in history[len(initial) :]])
    if mask is not None:
        begun = tf.cumsum(tf.cast(mask, tf.int32), 1) > 0
        shown = mask if layer.zero_output_for_mask else begun
        outputs = tf.where(shown, outputs, tf.zeros_like(outputs))
    return outputs[:, -1], outputs, [state[-1] for state in history[: len(initial)]]


def _scan(
    cell: Any, projected: tf.Tensor, biases: list[tf.Tensor], initial: States, mask: Any
) -> States:
    """Returns what the cell's step gives at each time, time first."""
    kernel = tf.convert_to_tensor(cell.recurrent_kernel)

    def step(carried: States, inputs: list[tf.Tensor]) -> States:
        recurrent = sum(biases, tf.matmul(carried[0], kernel))
        results = _STEPS[type(cell)](cell, inputs[0], recurrent, carried)
        if mask is not None:
            results = [tf.where(inputs[1], new, old) for new, old in zip(results, carried)]
        return [tf.ensure_shape(new, old.shape) for new, old in zip(results, carried)]

    inputs = [_swap_time(tensor) for tensor in (projected, mask) if tensor is not None]
    return tf.scan(step, inputs, initial * 2 if type(cell) is layers.GRUCell else initial)


def _swap_time(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, 2])


def _recurrent(call: LayerCall) -> Gradients:
    layer, (inputs, previous, reset), _, delta = call
    cell, deltas = layer.cell, [delta]
    if reset:
        # A GRU's reset gate stands between its recurrent kernel and its candidate state.
        gates, candidate = tf.split(delta, [2 * cell.units, cell.units], axis=-1)
        deltas.append(tf.concat([gates, candidate * reset[0]], -1))
    yield cell.kernel, Outer(inputs, delta)
    yield cell.recurrent_kernel, Outer(previous, deltas[-1])
    if cell.bias is not None:
        sums = [summed_to(part, delta.shape[-1:]).values for part in deltas]
        yield cell.bias, Explicit(tf.stack(sums, 1))


RULES.update(
    dict.fromkeys(
        [layers.SimpleRNN, layers.LSTM, layers.GRU], LayerRule(_recurrent, "inner_loop", _loop)
    )
)
