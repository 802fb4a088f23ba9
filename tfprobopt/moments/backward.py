"""One recorded backward pass, and which weights its taps account for in full."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.moments.flow import BatchFlow
from tfprobopt.moments.loss_split import LossSplit, Part
from tfprobopt.moments.provenance import handle, is_variable, tensors_in
from tfprobopt.moments.taps import TappedCall, operands
from tfprobopt.moments.terms import Term


class BackwardPass:
    """Runs `differentiate` on the variables and on the few more tensors that statistics need.

    Without a `flow` it yields only the gradients. `tape` is persistent, and serves `repeat`.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        variables: Sequence[Any],
        differentiate: Callable[[list], list],
        flow: BatchFlow | None,
        calls: Sequence[TappedCall],
        tape: tf.GradientTape,
    ) -> None:
        self.loss, self._tape = loss, tape
        taps = {}
        if flow is not None:
            self.flow, self.split = flow, LossSplit(flow, loss)
            taps = {call: tap for call in calls if (tap := _tap_by_example(flow, call)) is not None}
        sources = [*variables, *taps.values(), *(self.split.sources if flow else [])]
        gradients = iter(differentiate(sources))
        self.gradients = [next(gradients) for _ in variables]
        self._by_handle = {
            id(handle(v)): g for v, g in zip(variables, self.gradients) if is_variable(v)
        }
        self._deltas = {call: delta for call, delta in zip(taps, gradients) if delta is not None}
        if flow is not None:
            self.split.bind(gradients)

    def gradient(self, variable: Any) -> tf.Tensor | None:
        return self._by_handle.get(id(handle(variable)))

    def repeat(self, parts: Sequence[Part], variables: Sequence[Any]) -> list[tf.Tensor | None]:
        """Runs the backward pass again, from `parts` in place of the loss."""
        if not parts or not variables:
            return [None] * len(variables)
        tensors, gradients = zip(*parts)
        # A rematerialized layer runs again, and must not update its moving statistics again.
        with keras.StatelessScope():
            return self._tape.gradient(list(tensors), list(variables), list(gradients))

    def terms(self, variables: Sequence[Any], scale: Callable) -> list[list[Term] | None]:
        """Returns each variable's per-example gradient, or None if a part of it is untapped."""
        found: dict[int, list[Term]] = collections.defaultdict(list)
        covered: dict[TappedCall | None, set[int]] = collections.defaultdict(set)
        for call, delta in self._deltas.items():
            for weight, term in call.terms(delta, scale):
                found[id(handle(weight))].append(term)
                covered[call].add(id(handle(weight)))
        untapped = self._uses_outside(covered)
        keys = [id(handle(variable)) for variable in variables]
        return [None if key in untapped else found.get(key) for key in keys]

    def _uses_outside(self, covered: dict[TappedCall | None, set[int]]) -> set[int]:
        """Finds the variables that reach the examples' losses other than through their rule."""
        entries = {
            id(tensor): call
            for call in reversed(list(self._deltas))  # the innermost call wins
            for tensor in [*call.taps, *tensors_in(call.output)]
        }
        exits = {call: set(map(id, operands(call))) for call in self._deltas}
        untapped, seen = set(), set()
        pending: list[tuple[Any, TappedCall | None]]
        pending = [(part.tensor, None) for part in self.split.batch_parts]
        while pending:
            tensor, inside = pending.pop()
            while inside is not None and id(tensor) in exits.get(inside, ()):
                inside = inside.parent
            inside = entries.get(id(tensor), inside)
            if not isinstance(tensor, tf.Tensor) or (id(tensor), inside) in seen:
                continue
            seen.add((id(tensor), inside))
            if tensor.dtype == tf.resource and id(tensor) not in covered[inside]:
                untapped.add(id(tensor))
            operation = self.flow.provenance.producer(tensor)
            if operation.type not in ("StopGradient", "Shape"):
                pending += [(operand, inside) for operand in operation.inputs]
        return untapped


def _tap_by_example(flow: BatchFlow, call: TappedCall) -> tf.Tensor | None:
    """Returns the tensor whose gradient has the call's output gradient for example i in row i."""
    (tap,) = call.taps
    if all(map(flow.is_aligned, [tap, *tensors_in(call.inputs)[:1]])):
        return tap
    # A position embedding's own gradient is already summed over the batch.
    return flow.broadcast_sum(tap) if isinstance(call.layer, keras.layers.Embedding) else None
