"""Divides rows into folds along their order, which keeps subjects and periods together."""

import numpy as np

from tfprobopt.stopping.criterion import State
from tfprobopt.stopping.holdout.constants import FOLD_COUNT, MAX_TABLE_SIZE, MIN_STRATUM_ROWS


def assign_folds(groups: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns each row's fold. Rows with an equal value in `groups` get the same one.

    Fold 0 is the last third. If its targets are unlike the others, as in sorted data, it is the
    last third of each of 2, 4 or 8 blocks, or else of each class or quartile.
    """
    _, firsts, inverse, sizes = np.unique_all(groups)
    values, strata = np.unique_inverse(targets)
    if len(values) > len(firsts) / (2 * FOLD_COUNT):
        strata = np.searchsorted(np.quantile(targets, [0.25, 0.5, 0.75]), targets)
    positions = _compute_positions(firsts, sizes, np.zeros_like(firsts))[inverse]
    for block_count in 1, 2, 4, 8:
        if _is_representative(folds := _to_folds(block_count * positions % 1), strata):
            return folds
    return _to_folds(_compute_positions(firsts, sizes, strata[firsts])[inverse])


def _compute_positions(firsts: np.ndarray, sizes: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Returns the middle of each group within its stratum, between 0 and 1."""
    order, totals = np.lexsort((firsts, strata)), np.bincount(strata, sizes)
    middles = (np.cumsum(sizes[order]) - sizes[order] / 2)[np.argsort(order)]
    return (middles - (np.cumsum(totals) - totals)[strata]) / totals[strata]


def _to_folds(positions: np.ndarray) -> np.ndarray:
    return (FOLD_COUNT - 1 - np.floor(FOLD_COUNT * positions)).astype(np.int8)


def _is_representative(folds: np.ndarray, strata: np.ndarray) -> bool:
    """Whether fold 0 has 0.5 to 1.5 times its fraction of each large stratum, and of most rows'."""
    sizes = np.bincount(strata)
    is_skewed = np.abs(FOLD_COUNT * np.bincount(strata, folds == 0) - sizes) > sizes / 2
    return not any(sizes[is_skewed] >= MIN_STRATUM_ROWS) and sum(sizes[is_skewed]) < len(folds) / 2


class FoldTable:
    """Maps keys to folds. A key gets its fold when it first passes, and keeps it."""

    def __init__(self, state: State) -> None:
        self.keys = state.get("keys", np.zeros(0, np.uint64))
        self.folds = state.get("folds", np.zeros(0, np.int8))
        self.has_grown = False

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """Returns the fold of each key, or -1."""
        if not len(self.keys):
            return np.full(keys.shape, -1, np.int8)
        indices = np.searchsorted(self.keys, keys) % len(self.keys)
        return np.where(self.keys[indices] == keys, self.folds[indices], -1)

    def add(self, keys: np.ndarray, groups: np.ndarray, targets: np.ndarray | None) -> np.ndarray:
        """Returns the folds of `keys`. Without `targets` their order does not count.

        A group that is a known key, or that has one, keeps that fold.
        """
        known, inverse = self.look_up(keys), np.unique_inverse(groups).inverse_indices
        group_folds = np.full(len(groups), -1, np.int8)
        np.maximum.at(group_folds, inverse, np.maximum(known, self.look_up(groups)))
        folds, has_room = group_folds[inverse], len(self.keys) < MAX_TABLE_SIZE
        if (is_new := folds < 0).any():
            folds[is_new] = groups[is_new] % FOLD_COUNT
            if targets is not None and has_room:
                folds[is_new] = assign_folds(groups[is_new], targets[is_new])
        self.has_grown |= bool((changes := folds != known).any())
        if has_room and changes.any():
            self.keys, firsts = np.unique(np.r_[keys[changes], self.keys], return_index=True)
            self.folds = np.r_[folds[changes], self.folds][firsts]
        return folds
