"""A batch as tensors, and the compiled loss on it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

MIN_LOOP_LENGTH = 32  # for fewer batches, a loop in a graph does not repay its compilation


class Stacked(NamedTuple):
    """Batches of one shape along a new first axis, for one call of a train function."""

    tensors: Any
    used: tf.Tensor  # how many of them; the rest only keep the shape


def looped(function: Callable) -> Callable:
    """Lets a train function take `Stacked` batches. Keras loops in a graph only on iterators."""

    @tf.function(autograph=False)
    def loop(tensors: Any, count: tf.Tensor) -> Any:
        def step(index: tf.Tensor, _: Any = None) -> tuple:
            return index + 1, function([_select_batch(tensors, index)])

        return tf.while_loop(lambda index, _: index < count, step, step(tf.constant(0)))[1]

    return lambda batches: loop(*batches) if isinstance(batches, Stacked) else function(batches)


def as_batch(data: Any) -> Any:
    """Converts the arrays in `data` to tensors. A list of numbers is an array, not a structure."""
    if data is None or tf.is_tensor(data):
        return data
    if keras.tree.is_nested(data) and not all(map(np.isscalar, keras.tree.flatten(data))):
        if isinstance(data, dict):
            return {key: as_batch(value) for key, value in data.items()}
        parts = map(as_batch, data)
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    try:
        return tf.convert_to_tensor(np.asarray(data))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Expected arrays or tensors that hold one batch, but received {type(data).__name__}. "
            "From a dataset or a generator, take a batch with `next(iter(data))`."
        ) from error


def local_parts(model: keras.Model, batch: Any) -> list[Any]:
    """Returns each local replica's part of a batch from `fit`'s iterator, with None as None."""

    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, tf.experimental.Optional):
            return leaf.get_value() if leaf.has_value() else None
        return leaf

    strategy = model.distribute_strategy
    parts = (
        strategy.experimental_local_results(batch) if strategy.num_replicas_in_sync > 1 else [batch]
    )
    if not any(isinstance(leaf, tf.experimental.Optional) for leaf in tf.nest.flatten(parts)):
        return list(parts)
    return [tf.nest.map_structure(unwrap, part) for part in parts]


def stack_batches(model: keras.Model, batches: Sequence[Any], length: int) -> Any:
    """Returns `batches` as `Stacked`, padded to `length`, or as a list if they cannot be."""
    if len(batches) == 1 or model.run_eagerly:
        return list(batches)
    columns = list(zip(*map(tf.nest.flatten, batches)))
    for column in columns:
        is_dense = isinstance(column[0], tf.Tensor) and len({tuple(t.shape) for t in column}) == 1
        if not (is_dense or column[0] is None):
            return list(batches)
    stacks = [None if c[0] is None else tf.stack(c + c[:1] * (length - len(c))) for c in columns]
    return Stacked(tf.nest.pack_sequence_as(batches[0], stacks), tf.constant(len(batches)))


def create_batch_mapper(model: keras.Model, function: Callable) -> Callable:
    """Returns a function from batches to the logs of each, which runs many of them in one call."""

    @tf.function(autograph=False)
    def loop(tensors: Any, count: tf.Tensor, dtypes: Any) -> Any:
        def step(index: tf.Tensor) -> Any:
            return function([_select_batch(tensors, index)])

        return tf.map_fn(step, tf.range(count), fn_output_signature=dtypes, parallel_iterations=1)

    def map_batches(batches: Sequence[Any]) -> list[dict[str, Any]]:
        first, rest = function(batches[:1]), batches[1:]
        if len(rest) < MIN_LOOP_LENGTH or isinstance(
            stacked := stack_batches(model, rest, 0), list
        ):
            return [first, *(function([batch]) for batch in rest)]
        logs = loop(*stacked, {name: value.dtype for name, value in first.items()})
        return [
            first,
            *(dict(zip(logs, values)) for values in zip(*map(np.asarray, logs.values()))),
        ]

    return map_batches


def _select_batch(tensors: Any, index: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda t: t if t is None else t[index], tensors)


def count_rows(model: keras.Model, batch: Any) -> int:
    """Returns the length of the batch's first tensor, over the local replicas."""
    first = next(leaf for leaf in tf.nest.flatten(batch) if leaf is not None)
    parts = [first] if tf.is_tensor(first) else local_parts(model, first)
    return sum(part.shape[0] if part is not None and part.shape.rank else 1 for part in parts)


def count_bytes(batch: Any) -> int:
    tensors = [t for t in tf.nest.flatten(batch, True) if isinstance(t, tf.Tensor)]
    strings = [text for t in tensors if t.dtype == tf.string for text in np.ravel(t.numpy())]
    return sum(t.shape.num_elements() * t.dtype.size for t in tensors) + sum(map(len, strings))


def forward_loss(model: keras.Model, batch: Any, training: bool) -> tf.Tensor:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    mode = {"training": training}
    if "training" not in inspect.signature(model.compute_loss).parameters:
        mode = {}
    return model.compute_loss(x, y, model(x, training=training), sample_weight, **mode)
