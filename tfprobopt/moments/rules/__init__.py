"""Exact per-example gradients, one rule for each kind of layer."""

from tfprobopt.moments.rules import convolution, dense, elementwise, embedding, recurrent  # noqa: F401
from tfprobopt.moments.rules.registry import LayerCall, LayerRule, find_rule, register_rule

__all__ = ["LayerCall", "LayerRule", "find_rule", "register_rule"]
