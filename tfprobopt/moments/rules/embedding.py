"""Embedding."""

import keras
import tensorflow as tf

from tfprobopt.moments.rules.registry import Gradients, LayerCall, register_rule
from tfprobopt.moments.terms import Lookup, Outer, by_position, times


@register_rule(keras.layers.Embedding)
def embedding(call: LayerCall) -> Gradients:
    layer, ids, _, delta = call
    # Position ids come without a batch axis; negative ids count from the end.
    ids = tf.broadcast_to(tf.cast(ids, tf.int32) % layer.input_dim, tf.shape(delta)[:-1])
    ids, delta = by_position(ids, trailing=0)[..., 0], by_position(delta)
    if layer.lora_enabled:
        left, right = layer.lora_embeddings_a, layer.lora_embeddings_b
        delta *= layer.lora_alpha / layer.lora_rank
        yield left, Lookup(ids, times(delta, right, transpose=True), layer.input_dim)
        yield right, Outer(tf.gather(tf.cast(left, delta.dtype), ids), delta)
    else:
        yield layer.embeddings, Lookup(ids, delta, layer.input_dim)
