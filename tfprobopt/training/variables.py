"""Reading, writing and restoring variables."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.ops.buffers import offer
from tfprobopt.ops.tensors import Tensors
from tfprobopt.patches.private import is_in_xla, is_stateful, read_together

_READERS = {"ReadVariableOp", "ResourceGather", "VariableShape"}


def read(variables: Sequence[Any]) -> Tensors:
    return [tf.convert_to_tensor(variable) for variable in variables]


def operation_count() -> int:
    """Of the graph that is being traced."""
    return 0 if tf.executing_eagerly() else tf.compat.v1.get_default_graph().num_operations()


def read_if_written(weights: Sequence[Any], known: Tensors, first_operation: int) -> Tensors:
    """Returns the very tensor in `known` for a weight that nothing since can have changed."""
    if tf.executing_eagerly() or tf.distribute.has_strategy():
        return read(weights)
    graph = tf.compat.v1.get_default_graph()
    later = [op for op in graph.get_operations()[first_operation:] if op.type not in _READERS]
    exposed = {id(tensor) for operation in later for tensor in operation.inputs}
    return [
        tf.convert_to_tensor(weight)
        if weight.constraint or id(graph.capture(weight.handle)) in exposed
        else value
        for weight, value in zip(weights, known, strict=True)
    ]


@contextlib.contextmanager
def wait_for_writes(first_operation: int | None) -> Iterator[None]:
    """Orders the context's operations after those with side effects since `first_operation`."""
    if first_operation is None or tf.executing_eagerly() or is_in_xla():  # XLA writes at its end
        yield
        return
    operations = tf.compat.v1.get_default_graph().get_operations()[first_operation:]
    writes = [op for op in operations if is_stateful(op) and op.type not in _READERS]
    with tf.control_dependencies([tf.group(writes)]), tf.variable_creator_scope(_create_unordered):
        yield


def _create_unordered(create: Callable, **kwargs: Any) -> tf.Variable:
    """TensorFlow runs an initializer apart from the graph, so that must depend on nothing in it."""
    with tf.control_dependencies(None):
        return create(**kwargs)


def reader(variables: Sequence[Any], strategy: tf.distribute.Strategy) -> Callable[[], Tensors]:
    """An eager `read` that is quick enough for every step. It copies nothing."""
    values = [v.value if isinstance(v, keras.Variable) else v for v in variables]
    parts = [strategy.experimental_local_results(value)[0] for value in values]
    runs = [list(run) for _, run in itertools.groupby(parts, lambda part: part.device)]
    calls = [([p.handle for p in run], [p.dtype.as_datatype_enum for p in run]) for run in runs]
    return lambda: [value for arguments in calls for value in read_together(*arguments)]


def write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def write_weights(weights: Sequence[Any], values: Tensors) -> Tensors:
    """Assigns the values under their constraints, and returns them. Frozen weights stay."""
    assigned = []
    for weight, value in zip(weights, values, strict=True):
        if weight.trainable:
            value = value if weight.constraint is None else weight.constraint(value)
            weight.assign(offer(value, weight))
        assigned.append(value)
    return assigned


def distinct(variables: Sequence[Any]) -> list[Any]:
    return list({id(variable): variable for variable in variables}.values())


@contextlib.contextmanager
def restored(variables: Sequence[Any]) -> Iterator[None]:
    """For eager mode. A value that was read shares the variable's memory until that is written."""
    before = read(variables)
    try:
        yield
    finally:
        write(variables, before)


@contextlib.contextmanager
def undone_unless(condition: tf.Tensor, variables: Sequence[Any]) -> Iterator[None]:
    """For Keras's optimizers, which cannot run in a branch under `tf.distribute`."""
    before = read(variables)
    yield
    after = read(variables)
    write(variables, tf.cond(condition, lambda: after, lambda: before))
