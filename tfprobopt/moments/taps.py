"""Taps: identities inside layers, whose gradient the backward pass returns with the weights'."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.moments.provenance import tensors_in
from tfprobopt.moments.rules import LayerCall, LayerRule, find_rule
from tfprobopt.moments.terms import Explicit, Term
from tfprobopt.patches.temporary import on_layer_method


@dataclasses.dataclass(eq=False)
class TappedCall:
    """One call of a layer that has a rule."""

    layer: keras.Layer
    rule: LayerRule
    inputs: Any
    arguments: dict[str, Any]
    parent: TappedCall | None
    output: Any = None
    taps: list[tf.Tensor] = dataclasses.field(default_factory=list)
    saved: Any = None  # what the rule takes in place of `inputs`

    def tap(self, tensor: Any) -> Any:
        if not isinstance(tensor, tf.Tensor):
            return tensor
        self.taps.append(tf.identity(tensor))
        return self.taps[-1]

    def terms(self, gradient: tf.Tensor, scale: Callable) -> Iterator[tuple[Any, Term]]:
        """Applies the rule to `scale(gradient)`, at the precision of the layer's weights."""
        dtype = tf.as_dtype(self.layer.variable_dtype)

        def widen(value: Any) -> Any:
            floating = isinstance(value, tf.Tensor) and value.dtype.is_floating
            return tf.cast(value, dtype) if floating else value

        # An activation's gradient may be sparse, and may have lost its static shape.
        gradient = tf.convert_to_tensor(gradient)
        if gradient.shape.rank in (None, self.taps[0].shape.rank):
            gradient.set_shape([None, *self.taps[0].shape[1:]])
        inputs = keras.tree.map_structure(widen, self.saved or self.inputs)
        call = LayerCall(self.layer, inputs, self.arguments, scale(widen(gradient)))
        for weight, term in self.rule.gradients(call):
            if not isinstance(term, Term):
                if not term.shape.is_compatible_with([None, *weight.shape]):
                    raise ValueError(
                        f"The rule for weight '{weight.path}' must give a gradient of shape "
                        f"{('batch', *weight.shape)}. Received one of shape {term.shape}."
                    )
                term = Explicit(term)
            yield weight, term


class Taps(contextlib.ExitStack):
    """Taps the calls of the watched layers, in this thread and this graph, until it is left."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.calls: list[TappedCall] = []
        self.paused, self._enabled = False, enabled
        self._open: TappedCall | None = None
        self._watched: set[int] = set()
        self._graph = _current_graph()

    def is_listening(self) -> bool:
        """False while paused, and in a loop or a nested function, whose tensors cannot leave it."""
        return not self.paused and _current_graph() is self._graph

    def watch(self, layer: keras.Layer) -> None:
        found = find_rule(layer) if self._enabled else None
        if found is None or not layer.trainable or id(layer) in self._watched:
            return
        self._watched.add(id(layer))
        # Without an activation, the result is what the activation would have received.
        inside = found.method and getattr(layer, found.method)
        rule = found if inside else LayerRule(found.gradients)

        def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
            return self._call(layer, rule, original, args, kwargs)

        def method(original: Callable, *args: Any, **kwargs: Any) -> Any:
            tapped = self._open
            if rule.intercept and tapped and tapped.layer is layer and self.is_listening():
                return rule.intercept(tapped, original, *args, **kwargs)
            return original(*args, **kwargs)

        self.enter_context(on_layer_method(layer, "call", call))
        if rule.method is not None:
            self.enter_context(on_layer_method(layer, rule.method, method))

    def _call(
        self, layer: keras.Layer, rule: LayerRule, original: Callable, args: tuple, kwargs: dict
    ) -> Any:
        arguments = dict(kwargs)
        inputs = args[0] if args else arguments.pop(next(iter(arguments)))
        dense = all(isinstance(leaf, tf.Tensor) for leaf in keras.tree.flatten(inputs))
        if len(args) > 1 or not dense or not self.is_listening():
            return original(*args, **kwargs)
        call = self._open = TappedCall(layer, rule, inputs, arguments, self._open)
        try:
            call.output = original(*args, **kwargs)
        finally:
            self._open = call.parent
        if rule.method is None:
            call.output = call.tap(call.output)
        if len(call.taps) == 1:
            self.calls.append(call)
        return call.output


def operands(call: TappedCall) -> list[tf.Tensor]:
    return tensors_in([call.inputs, call.arguments])


def _current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
