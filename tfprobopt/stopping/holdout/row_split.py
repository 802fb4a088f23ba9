"""Holds out rows, together with their duplicates and their augmented forms."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfprobopt.stopping.criterion import State, UnsupportedDataError
from tfprobopt.stopping.holdout import constants, hashing
from tfprobopt.stopping.holdout.folds import FoldTable
from tfprobopt.stopping.holdout.keys import KeyScheme, detect_key_scheme, project_targets
from tfprobopt.stopping.holdout.near_duplicates import References
from tfprobopt.stopping.holdout.rows import (
    Rows,
    concatenate_by_shape,
    convert_batches,
    rebatch,
)
from tfprobopt.training.fit_call import FitCall
from tfprobopt.training.models import loss_is_summed


class RowSplit:
    """Divides each buffer of batches into folds.

    Args:
        model: The model.
        fit: Its call of `fit`.
        groups: A function of a batch, or an id for each stored row, or None.
        state: That of an earlier fit on what may be the same data.

    Attributes:
        first_folds: The folds of the rows, in stored order or else in that of the first epoch.
    """

    def __init__(self, model: keras.Model, fit: FitCall, groups: Any, state: State) -> None:
        self._model, self._fit, self._groups = model, fit, groups
        self._get_groups = groups if callable(groups) else None
        self._scheme = KeyScheme(*json.loads(str(state.get("scheme", "[]"))))
        self.table, self._references = FoldTable(state), References(state)
        self.first_folds: list[np.ndarray] = []
        self._checked_epoch = -1
        self._samples: dict[int, list[Rows]] = {}  # by fold; their `indices` are priorities

    def load(self, batches: Sequence[Any], epoch: int) -> None:
        """Takes a buffer of the epoch with the index `epoch` in this fit."""
        self._parts, self._ends = convert_batches(self._model, batches)
        if epoch > self._checked_epoch:
            self._check_recurrence(is_first_epoch=not epoch)
            self._checked_epoch = epoch
        if not (epoch or self._fit.row_count):
            self._folds = self._register(lambda: self._parts)
            return
        if not self.first_folds:
            has_ids = self._groups is not None and not self._get_groups
            ids = (
                hashing.hash_rows([np.asarray(self._groups)], self._fit.row_count)
                if has_ids
                else None
            )
            self._register(self._read_stored_rows, ids)
        self._folds = self._get_folds(self._parts)

    def _register(self, read_parts: Callable, ids: np.ndarray | None = None) -> np.ndarray:
        if self._is_matched():
            self._references.extend(read_parts())
        self.first_folds.append(self._get_folds(read_parts(), ids))
        return self.first_folds[-1]

    def _check_recurrence(self, is_first_epoch: bool) -> None:
        """Starts afresh on new data, and raises if rows return in forms that match no known row."""
        rows, fit = max(self._parts, key=len), self._fit
        is_new = self.table.look_up(self._scheme.compute_keys(rows, self._get_groups)).min(1) < 0
        is_recognized = is_mixed = False
        if is_new.mean() > 0.1 and self._is_matched() and not fit.row_count:
            is_recognized, is_mixed = self._references.recognize(rows[is_new], is_first_epoch)
        is_other_data = is_new.mean() > 0.95 and not is_recognized
        if not is_first_epoch and (is_mixed or (is_other_data and fit.restarts_data)):
            raise UnsupportedDataError("rows that are mixed or changed anew in each epoch")
        if is_first_epoch and is_other_data:
            rows = next(self._read_stored_rows(), rows)
            self._scheme = detect_key_scheme(rows) if self._groups is None else KeyScheme()
            self.table, self._references = FoldTable({}), References({})

    def _read_stored_rows(self) -> Iterator[Rows]:
        limits = constants.BUFFER_ROWS, constants.BUFFER_BYTES
        chunks = self._fit.read_arrays(*limits)
        return (convert_batches(self._model, [batch], start)[0][0] for start, batch in chunks)

    def _is_matched(self) -> bool:
        """Whether a row's key is its own hash, so that its other forms must be searched for."""
        scheme = self._scheme
        is_shared = scheme.repeats_by_chance or scheme.has_windows or scheme.shared_parts
        return self._groups is None and not is_shared

    def _get_folds(self, parts: Iterable[Rows], ids: np.ndarray | None = None) -> np.ndarray:
        """Returns a matrix with the fold of each key of each row, by the row's index."""
        features = []
        for rows in parts:
            keys = self._scheme.compute_keys(rows, self._get_groups)
            groups, is_new = keys.copy(), self.table.look_up(keys[:, 0]) < 0
            if self._references.kind is not None and is_new.any():
                groups[is_new, 0] = self._references.find_groups(rows[is_new])
            features.append((rows.indices, keys, groups, project_targets(rows)))
        indices, *columns = map(np.concatenate, zip(*features))
        keys, groups, targets = (column[np.argsort(indices)] for column in columns)
        if self._scheme.repeats_by_chance:
            keys = groups = hashing.number_occurrences(keys[:, 0])[:, None]
        keys = groups if self._references.is_augmented else keys
        if ids is None and (folds := self.table.look_up(keys)).min() >= 0:
            return folds
        order = None if self._scheme.is_unordered else targets.repeat(keys.shape[1])
        return self.table.add(keys.ravel(), groups.ravel() if ids is None else ids, order).reshape(
            keys.shape
        )

    def iterate_training_batches(self, fold: int) -> Iterator[tuple[int, Any]]:
        """Yields the buffer's batches without `fold`, each after the index of its source batch."""
        parts = [rows[(self._folds[rows.indices] != fold).all(1)] for rows in self._parts]
        # With several shared parts fewer rows remain, yet each part must recur as often.
        extra_keys = max(len(self._scheme.shared_parts) - 1, 0)
        for batch in rebatch(parts, (1 - 1 / constants.FOLD_COUNT) ** -extra_keys):
            yield (
                int(np.searchsorted(self._ends, batch.indices[0], "right")),
                batch.to_batch(self._model),
            )

    def collect(self, fold: int) -> None:
        """Samples the buffer's rows of `fold` for evaluation, or those of the training sample."""
        parts = self._samples.get(fold, [])
        for rows in self._parts:
            folds = self._folds[rows.indices]
            rows = rows[(folds == fold if fold >= 0 else folds != 0).all(1)]
            priorities = hashing.hash_rows(rows.columns, len(rows)) if len(rows) else rows.indices
            parts.append(dataclasses.replace(rows, indices=priorities))
        self._samples[fold] = _select_lowest(parts, fold < 0)

    def get_evaluation_batches(self, fold: int) -> list[Any]:
        """Returns the collected rows. A partial batch would weigh too little in a summed loss."""
        batches = []
        for rows in self._samples.pop(fold, []):
            size, min_count = rows.batch_size, 1 if loss_is_summed(self._model) else 4
            stop = len(rows) - len(rows) % size * (len(rows) >= min_count * size)
            batches += [rows[i : i + size].to_batch(self._model) for i in range(0, stop, size)]
        return batches

    def get_state(self) -> State:
        scheme = np.array(json.dumps(dataclasses.astuple(self._scheme)))
        table = {"keys": self.table.keys, "folds": self.table.folds}
        return {"scheme": scheme} | table | self._references.get_state()


def _select_lowest(parts: list[Rows], is_training_sample: bool) -> list[Rows]:
    """Keeps the rows with the lowest `indices`: a fair sample, whatever the order of arrival."""
    if not (parts := list(filter(len, parts))):
        return []
    priorities = np.sort(np.concatenate([rows.indices for rows in parts]))
    row_bytes = sum(column.nbytes for rows in parts for column in rows.columns) // len(priorities)
    count = min(constants.MAX_EVALUATED_ROWS, constants.MAX_EVALUATED_BYTES // row_bytes)
    count = max(count, constants.MIN_EVALUATED_ROWS)
    count = min(constants.TRAINING_SAMPLE_ROWS, count // 4) if is_training_sample else count
    size = parts[0].batch_size
    threshold = priorities[: -(-count // size) * size][-1]
    return concatenate_by_shape(rows[rows.indices <= threshold] for rows in parts)
