"""What identifies an example: a whole row, or something that several rows share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tfprobopt.stopping.holdout import constants, hashing
from tfprobopt.stopping.holdout.rows import Rows
from tfprobopt.training.fit_call import FitCall


@dataclasses.dataclass(frozen=True)
class KeyScheme:
    """Backups hold its fields.

    Attributes:
        is_unordered: The inputs are a few ids or coordinates, so test rows lie among the others.
        repeats_by_chance: Equal rows are independent examples.
        has_windows: The rows are overlapping windows of a series.
        shared_parts: Indices of the inputs that recur in several rows, as images do in pairs.
    """

    is_unordered: bool = False
    repeats_by_chance: bool = False
    has_windows: bool = False
    shared_parts: tuple[int, ...] = ()

    def compute_keys(self, rows: Rows, get_groups: Callable | None) -> np.ndarray:
        """Returns a matrix with one key for each row, or one for each shared part of it."""
        keyed = [rows.columns]
        if get_groups:
            keyed = [[to_ids(get_groups(rows.to_tensors()), len(rows))]]
        elif self.shared_parts:
            keyed = [[_list_parts(rows)[index]] for index in self.shared_parts]
        elif self.has_windows:
            return hashing.compute_min_hashes(rows.columns[: rows.input_count])[0][:, None]
        return np.stack([hashing.hash_rows(columns, len(rows)) for columns in keyed], 1)


def detect_key_scheme(rows: Rows) -> KeyScheme:
    inputs = rows.columns[: rows.input_count]
    if hashing.has_low_entropy(inputs) or any(map(_is_sorted_id, inputs)):
        return KeyScheme(True, hashing.has_low_entropy(rows.columns))
    row_count, shared_parts = len(np.unique(hashing.hash_rows(rows.columns, len(rows)))), []
    for index, part in enumerate(_list_parts(rows)):
        distinct_count = len(np.unique(hashing.hash_rows([part], len(rows))))
        recurs = 4 * constants.FOLD_COUNT <= distinct_count < 0.95 * row_count
        if recurs and hashing.is_detailed(part) and not hashing.has_low_entropy([part]):
            shared_parts.append(index)
    # Most windows share their least shingle with others, which have it at another offset.
    hashes, offsets = hashing.compute_min_hashes(inputs)
    sizes, pair_count = (
        np.unique_counts(hashes).counts,
        len(np.unique(hashes + offsets.astype("u8"))),
    )
    has_windows = pair_count - len(sizes) > row_count / 2 and sizes.max() < len(rows) / 4
    return KeyScheme(has_windows=bool(has_windows), shared_parts=tuple(shared_parts))


def _list_parts(rows: Rows) -> list[np.ndarray]:
    """The inputs. One that stacks a pair or a triplet along axis 1 is taken apart."""
    inputs = rows.columns[: rows.input_count]
    return [p for c in inputs for p in (c.swapaxes(0, 1) if c.ndim > 2 and c.shape[1] < 4 else [c])]


def _is_sorted_id(column: np.ndarray) -> bool:
    """Whether it is an id whose rows are adjacent, as in ratings that are sorted by user."""
    if column.dtype.kind not in "iuO" or column.size != len(column):
        return False
    ids = hashing.hash_rows([column], len(column))
    return 1 < len(np.unique(ids)) == 1 + int(np.count_nonzero(np.diff(ids))) < len(ids) / 2


def check_groups(groups: Any, fit: FitCall) -> None:
    if groups is not None and fit.validation is not None:
        raise ValueError(
            "`groups` divides a holdout, but `fit` has validation data. Remove either."
        )
    if groups is not None and not callable(groups):
        if not fit.row_count:
            raise ValueError(
                "`groups` can list ids only for arrays, as other data have no fixed order. Pass a "
                "function that returns the ids of a batch."
            )
        to_ids(groups, fit.row_count)


def to_ids(groups: Any, row_count: int) -> np.ndarray:
    ids = np.asarray(groups)
    if ids.shape[:1] != (row_count,):
        raise ValueError(
            f"`groups` must give one id for each of the {row_count} rows. Received: ids of shape "
            f"{ids.shape}"
        )
    return ids


def project_targets(rows: Rows) -> np.ndarray:
    """Returns a scalar for each row's first target, which is an integer for a class label."""
    if rows.input_count == len(rows.columns):
        return np.zeros(len(rows))
    matrix = hashing.to_matrix(rows.columns[rows.input_count])
    factors = np.random.default_rng(0).integers(1, 2**20, matrix.shape[1]) ** (matrix.shape[1] > 1)
    return np.einsum("ij,j", matrix, factors, dtype=float)
