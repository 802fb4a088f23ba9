"""A batch on the host, whose rows can be selected and concatenated whatever its tensors are."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfprobopt.stopping.criterion import UnsupportedDataError
from tfprobopt.training.batches import local_parts


@dataclasses.dataclass(frozen=True)
class Rows:
    """A sparse or ragged tensor becomes an array of objects, one for each row.

    Attributes:
        columns: An array for each tensor of the batch.
        specs: The batch's structure, with the spec of one row in place of each tensor.
        indices: Each row's index among the rows that were converted together.
        batch_size: The size of the largest batch that the rows come from.
    """

    columns: list[np.ndarray]
    specs: Any
    indices: np.ndarray
    batch_size: int

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: Any) -> Rows:
        columns = [column[selection] for column in self.columns]
        return Rows(columns, self.specs, self.indices[selection], self.batch_size)

    @property
    def input_count(self) -> int:
        """The number of columns that are the model's inputs. Targets and weights follow."""
        inputs = self.specs[0] if isinstance(self.specs, (tuple, list)) else self.specs
        return sum(spec is not None for spec in tf.nest.flatten(inputs))

    def to_tensors(self) -> Any:
        columns = iter(self.columns)
        tensors = [spec and _to_tensor(next(columns), spec) for spec in tf.nest.flatten(self.specs)]
        return tf.nest.pack_sequence_as(self.specs, tensors)

    def to_batch(self, model: keras.Model) -> Any:
        """Returns a batch for the model's train function, with a part for each replica."""
        strategy = model.distribute_strategy
        if strategy.num_replicas_in_sync == 1:
            return self.to_tensors()
        parts = np.array_split(np.arange(len(self)), strategy.num_replicas_in_sync)
        return strategy.experimental_distribute_values_from_function(
            lambda replica: self[parts[replica.replica_id_in_sync_group]].to_tensors()
        )


def convert_batches(
    model: keras.Model, batches: Iterable[Any], start: int = 0
) -> tuple[list[Rows], list[int]]:
    """Returns the rows by shape, indexed from `start`, and the index at which each batch ends.

    Raises:
        UnsupportedDataError: If a batch does not have its examples along each tensor's first axis.
    """
    groups, specs, ends = collections.defaultdict(list), {}, []
    for batch in batches:
        parts = [
            (part, [t for t in tf.nest.flatten(part) if t is not None])
            for part in local_parts(model, batch)
        ]
        if not all(
            t.shape.rank and t.shape[0] == leaves[0].shape[0] for _, leaves in parts for t in leaves
        ):
            raise UnsupportedDataError("batches whose tensors differ in their number of rows")
        batch_size = sum(leaves[0].shape[0] for _, leaves in parts)
        for part, leaves in parts:
            if (key := tuple(tuple(leaf.shape)[1:] for leaf in leaves)) not in specs:
                specs[key] = tf.nest.map_structure(_get_row_spec, part)
            indices = np.arange(start, start := start + leaves[0].shape[0])
            groups[key].append(Rows(list(map(_to_host, leaves)), specs[key], indices, batch_size))
        ends.append(start)
    return list(filter(len, map(_concatenate, groups.values()))), ends


def _concatenate(parts: Sequence[Rows]) -> Rows:
    columns = list(map(np.concatenate, zip(*(part.columns for part in parts))))
    indices = np.concatenate([part.indices for part in parts])
    return Rows(columns, parts[0].specs, indices, max(part.batch_size for part in parts))


def concatenate_by_shape(parts: Iterable[Rows]) -> list[Rows]:
    """Concatenates those that have one shape. Padding may differ from batch to batch."""
    groups = collections.defaultdict(list)
    for part in filter(len, parts):
        groups[tuple(tf.nest.flatten(part.specs))].append(part)
    return list(map(_concatenate, groups.values()))


def rebatch(parts: Sequence[Rows], repeat_factor: float = 1.0) -> list[Rows]:
    """Returns batches of the original size, in order, as a new shape would be traced anew.

    The last batch of a shape is dropped, or is filled from the first rows if it is half full.
    """
    batches = []
    for rows in filter(len, parts):
        size = min(rows.batch_size, len(rows))
        indices = np.arange(round(repeat_factor * len(rows) / size) * size) % len(rows)
        batches += [rows[selection] for selection in indices.reshape(-1, size)]
    return sorted(batches, key=lambda batch: batch.indices[0]) if len(parts) > 1 else batches


def _get_row_spec(leaf: Any) -> Any:
    if leaf is None:
        return None
    if isinstance(leaf, tf.RaggedTensor):
        rank, splits_dtype = leaf.ragged_rank - 1, leaf.row_splits.dtype
        return tf.RaggedTensorSpec(leaf.shape[1:], leaf.dtype, rank, splits_dtype)
    spec_class = tf.SparseTensorSpec if isinstance(leaf, tf.SparseTensor) else tf.TensorSpec
    return spec_class(leaf.shape[1:], leaf.dtype)


def _to_host(leaf: Any) -> np.ndarray:
    if isinstance(leaf, tf.RaggedTensor):
        return np.fromiter(leaf.to_list(), object, leaf.shape[0])
    if not isinstance(leaf, tf.SparseTensor):
        return leaf.numpy()
    leaf = tf.sparse.reorder(leaf)
    indices, values = leaf.indices.numpy(), leaf.values.numpy()
    ends = np.searchsorted(indices[:, 0], np.arange(1, leaf.shape[0]))
    pairs = zip(np.split(indices[:, 1:], ends), np.split(values, ends))
    return np.fromiter(pairs, object, leaf.shape[0])


def _to_tensor(column: np.ndarray, spec: Any) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec):
        inner = tuple(spec.shape[spec.ragged_rank + 1 :])
        rank, splits = spec.ragged_rank + 1, spec.row_splits_dtype
        return tf.ragged.constant(list(column), spec.dtype, rank, inner, row_splits_dtype=splits)
    if not isinstance(spec, tf.SparseTensorSpec):
        return tf.constant(column, spec.dtype)
    rows = np.repeat(np.arange(len(column)), [len(values) for _, values in column])
    indices, values = map(np.concatenate, zip(*column))
    shape = [len(column), *spec.shape]
    return tf.SparseTensor(np.c_[rows, indices], tf.constant(values, spec.dtype), shape)
