"""Holds out data from batches that cannot be taken apart, such as graphs or arranged pairs."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfprobopt.stopping.criterion import State, UnsupportedDataError
from tfprobopt.stopping.holdout import constants, hashing
from tfprobopt.stopping.holdout.folds import FoldTable
from tfprobopt.training.batches import count_bytes, count_rows, local_parts


class BatchSplit:
    """Has the interface of `RowSplit`, with whole batches in place of rows.

    If there is one batch and its sample weights are a mask, as for a graph's labelled nodes, the
    folds divide that mask.
    """

    def __init__(self, model: keras.Model, state: State) -> None:
        self._model, self.table = model, FoldTable(state)
        self.first_folds: list[np.ndarray] = []
        self._samples: dict[int, dict[int, Any]] = {}  # by fold and by key

    def load(self, batches: Sequence[Any], epoch: int) -> None:
        self._batches, self._mask_folds = list(batches), None
        leaves = [tf.nest.flatten(local_parts(self._model, b), True) for b in self._batches]
        arrays = [[np.reshape(t, (1, -1)) for t in batch if t is not None] for batch in leaves]
        self._keys = keys = np.concatenate([hashing.hash_rows(batch, 1) for batch in arrays])
        if epoch and np.mean(self.table.look_up(keys) < 0) > 0.5:
            raise UnsupportedDataError("batches whose rows belong together, and that never recur")
        # The last tensor has the targets or the weights, by which the batches may be sorted.
        targets = np.array([hashing.to_matrix(batch[-1]).mean() for batch in arrays])
        self._folds = self.table.add(keys, keys, targets)
        weights = keras.utils.unpack_x_y_sample_weight(self._batches[0])[2]
        if len(self.table.keys) == 1 and isinstance(weights, tf.Tensor) and not np.all(weights):
            hashes = hashing.hash_splitmix64(np.arange(np.size(weights))).reshape(weights.shape)
            self._mask_folds = np.where(weights.numpy() != 0, hashes % constants.FOLD_COUNT, np.nan)
        elif len(self.table.keys) < constants.FOLD_COUNT:
            raise UnsupportedDataError("fewer than three batches whose rows belong together")
        if not epoch:
            folds = self._folds.repeat([count_rows(self._model, batch) for batch in batches])
            self.first_folds.append(
                np.c_[folds if self._mask_folds is None else self._mask_folds.ravel()]
            )

    def _select(self, fold: int, is_holdout: bool) -> Iterator[tuple[int, Any]]:
        for index, batch in enumerate(self._batches):
            if self._mask_folds is not None:
                weights = batch[2] * ((self._mask_folds == fold) == is_holdout)
                yield (
                    index,
                    (*batch[:2], weights * tf.reduce_sum(batch[2]) / tf.reduce_sum(weights)),
                )
            elif (self._folds[index] == fold) == is_holdout:
                yield index, batch

    def iterate_training_batches(self, fold: int) -> Iterator[tuple[int, Any]]:
        return self._select(fold, is_holdout=False)

    def collect(self, fold: int) -> None:
        batches = self._samples.setdefault(fold, {})
        for index, batch in self._select(max(fold, 0), is_holdout=fold >= 0):
            row_count = len(batches) * count_rows(self._model, batch)
            limit = constants.MAX_EVALUATED_ROWS if fold >= 0 else constants.TRAINING_SAMPLE_ROWS
            is_full = (
                row_count >= limit
                or len(batches) * count_bytes(batch) > constants.MAX_EVALUATED_BYTES
            )
            if not is_full or len(batches) < 4:
                batches[self._keys[index]] = batch

    def get_evaluation_batches(self, fold: int) -> list[Any]:
        return list(self._samples.pop(fold).values())

    def get_state(self) -> State:
        return {"keys": self.table.keys, "folds": self.table.folds}
