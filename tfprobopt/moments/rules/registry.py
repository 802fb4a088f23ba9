"""Which rule a layer gets."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfprobopt.moments.terms import Term

# A subclass that overrides nothing but these still computes what its base's rule assumes.
_HARMLESS = {"build", "build_from_config", "compute_output_shape", "from_config", "get_config"}


class LayerCall(NamedTuple):
    """One call of a layer, as a rule sees it. Tensors are batch-major and at full precision.

    Attributes:
        layer: The layer.
        inputs: The first argument of its `call`.
        arguments: The keyword arguments of its `call`, such as `training`.
        output_gradient: The loss's gradient with respect to the call's result.
    """

    layer: Any
    inputs: Any
    arguments: dict[str, Any]
    output_gradient: tf.Tensor

    def operands(self) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """Returns the layer, its input as floats even if it was integers, and the gradient."""
        return self.layer, tf.cast(self.inputs, self.output_gradient.dtype), self.output_gradient


Gradients = Iterable[tuple[Any, Term | tf.Tensor]]
RuleFunction = Callable[[LayerCall], Gradients]


class LayerRule(NamedTuple):
    """How to get a layer's per-example gradients, and where to tap it.

    If `method` names one of the layer's, `intercept(call, original, *args, **kwargs)` runs in its
    place and taps one tensor with `call.tap`. Otherwise the tap is on the layer's result.
    """

    gradients: RuleFunction
    method: str | None = None
    intercept: Callable | None = None


RULES: dict[type, LayerRule] = {}


def register_rule(
    *layer_classes: type, before_activation: bool = False
) -> Callable[[RuleFunction], RuleFunction]:
    """Decorates a function that gives the exact per-example gradients of a layer's weights.

    The function takes a `LayerCall` and yields pairs of a weight and its gradient for each
    example: a tensor of shape `(batch, *weight.shape)`, or an `Outer` for a matrix, which is
    never multiplied out. Weights that it leaves out use the fallback, as do calls whose result is
    not a single tensor.

    Args:
        *layer_classes: The classes that the rule is for. A subclass inherits it unless it
            overrides part of the computation.
        before_activation: Take the gradient at the input of `layer.activation`, which `call`
            must apply once and last.
    """
    if not layer_classes or not all(
        isinstance(cls, type) and issubclass(cls, keras.Layer) for cls in layer_classes
    ):
        raise TypeError(
            "`register_rule` takes layer classes, as in `@register_rule(MyLayer)`. "
            f"Received: {layer_classes}"
        )

    def register(function: RuleFunction) -> RuleFunction:
        rule = (
            LayerRule(function, "activation", _tap_argument)
            if before_activation
            else LayerRule(function)
        )
        RULES.update(dict.fromkeys(layer_classes, rule))
        return function

    return register


def _tap_argument(call: Any, activation: Callable, tensor: tf.Tensor) -> tf.Tensor:
    return activation(call.tap(tensor))


def computes_like(layer: keras.Layer, base: type) -> bool:
    """Whether `layer` is a `base` whose computation no subclass has changed."""
    if not isinstance(layer, base):
        return False
    subclasses = type(layer).__mro__[: type(layer).__mro__.index(base)]
    return not any(
        hasattr(base, name) and not name.startswith("__") and name not in _HARMLESS
        for subclass in subclasses
        for name, member in vars(subclass).items()
        if callable(member) or isinstance(member, property)
    )


def find_rule(layer: keras.Layer) -> LayerRule | None:
    base = next((cls for cls in type(layer).__mro__ if cls in RULES), None)
    return RULES[base] if base is not None and computes_like(layer, base) else None
