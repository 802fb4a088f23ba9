"""XLA compilation of pure functions, shared by all models whose weights have the same shapes."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.ops import device
from tfprobopt.ops.tensors import select
from tfprobopt.patches.private import is_deterministic, is_in_xla

# The traces that were used since the latest `clear_session`, and in the session before it.
_traces: list[dict[tuple, tuple]] = [{}, {}]
_refused = contextvars.ContextVar("refused", default=False)


def compiled(function: Callable, jit_compile: bool = True) -> Callable:
    """Fuses a pure function into one operation, whether or not the model is compiled.

    Arguments are structures of tensors and of hashable constants. A tensor that the function
    returns unchanged is not copied.
    """

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        tensors = _tensors_in(arguments)
        template = _template(arguments, tensors)
        # Keras too does without XLA on Apple's GPUs and under op determinism.
        fused = jit_compile and not (_refused.get() or device.has_apple_gpu() or is_deterministic())
        key = function, fused, repr(template), *tf.nest.flatten(template)
        known = _traces[0].get(key) or _traces[1].get(key)
        traced, result = _traces[0][key] = known or _trace(function, arguments, fused)
        return _filled(result, [*tensors, *traced(*tensors)])

    return call


@contextlib.contextmanager
def without_xla(refused: bool) -> Iterator[None]:
    token = _refused.set(refused)
    try:
        yield
    finally:
        _refused.reset(token)


def either(condition: tf.Tensor, chosen: Any, otherwise: Any) -> Any:
    """A branch copies no tensor. But a GPU would wait for one, and XLA fuses a selection."""
    if device.has_gpu() or is_in_xla():
        return select(condition, chosen, otherwise)
    return tf.cond(condition, lambda: chosen, lambda: otherwise)


def release_old_traces() -> None:
    """After a `clear_session`, which restarts Keras's counters, frees the unused traces."""
    if keras.backend.get_uid(__name__) == 1:
        _traces[:] = {}, _traces[0]


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    index: int
    spec: tf.TensorSpec


def _trace(function: Callable, arguments: tuple, jit_compile: bool) -> tuple[Callable, Any]:
    """Returns a function of the tensors alone, and a template of the result."""
    inputs, results = _tensors_in(arguments), []
    template, specs = _template(arguments, inputs), list(map(_spec, inputs))

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        result = function(*_filled(template, tensors))
        known = _tensors_in([tensors, result])
        results.append(_template(result, known))
        return known[len(tensors) :]

    flat.__name__ = function.__name__
    with tf.init_scope(), tf.device(None):  # one trace serves every graph and replica
        traced = tf.function(flat, jit_compile=jit_compile, autograph=False)
        return traced.get_concrete_function(*specs), results[0]


def _spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _tensors_in(structure: Any) -> list[tf.Tensor]:
    return list({id(t): t for t in tf.nest.flatten(structure) if tf.is_tensor(t)}.values())


def _template(structure: Any, tensors: Sequence[tf.Tensor]) -> Any:
    found = {id(t): _Placeholder(i, _spec(t)) for i, t in enumerate(tensors)}
    return tf.nest.map_structure(lambda leaf: found.get(id(leaf), leaf), structure)


def _filled(template: Any, tensors: Sequence[tf.Tensor]) -> Any:
    return tf.nest.map_structure(
        lambda leaf: tensors[leaf.index] if isinstance(leaf, _Placeholder) else leaf, template
    )
