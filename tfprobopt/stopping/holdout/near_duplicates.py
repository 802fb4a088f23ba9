"""Finds rows that are one example in several forms. Training on one would leak the others."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfprobopt.stopping.criterion import State, add_prefix, select_prefix
from tfprobopt.stopping.holdout import constants, hashing
from tfprobopt.stopping.holdout.keys import project_targets
from tfprobopt.stopping.holdout.rows import Rows


class Sketched(NamedTuple):
    sketches: np.ndarray  # rows × kinds × width
    targets: np.ndarray  # a scalar projection of each row's target

    def select(self, rows: np.ndarray | slice) -> Sketched:
        return Sketched(self.sketches[rows], self.targets[rows])


def _compute_squared_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    center = np.median(queries, 0)  # the inner products are in float32
    queries, points = queries - center, points - center
    squares = np.einsum("ij,ij->i", queries, queries)[:, None]
    distances = squares + np.einsum("ij,ij->i", points, points) - 2 * queries @ points.T
    return np.maximum(distances, 1e-5 * squares + 1e-30)  # less would be rounding


def _split_indices(indices: np.ndarray) -> list[np.ndarray]:
    return np.array_split(indices, -(-len(indices) // 128))  # which bounds the workspace


def find_first_duplicates(known: Sketched, kind: int, rows: np.ndarray) -> np.ndarray:
    """Returns for each of `rows` the first row before the last gap in its neighbors' distances."""
    points, targets = known.sketches[:, kind], known.targets
    # A cluster that is a third of a class or more is that class, and not one example.
    class_count = len(np.unique(targets)) if np.all(targets == np.round(targets)) else 2
    count = min(constants.MAX_NEIGHBOR_COUNT, len(points) // (3 * class_count))
    firsts = []
    for block in _split_indices(rows):
        distances = _compute_squared_distances(points[block], points)
        distances[np.arange(len(block)), block] = 0
        nearest = np.argpartition(distances, count, axis=1)[:, : count + 1]
        distances = np.take_along_axis(distances, nearest, 1)
        ordered = np.sort(distances, 1)
        has_gap = ordered[:, 1:] > constants.DISTANCE_GAP**2 * ordered[:, :-1]
        radii = np.max(ordered[:, :-1] * has_gap, 1, keepdims=True, initial=0)
        firsts.append(np.where(distances <= radii, nearest, len(points)).min(1))
    return np.concatenate(firsts)


def select_kind_for_duplicates(known: Sketched) -> int | None:
    """Returns the kind of sketch that finds the most near duplicates, if many rows have one.

    Equal inputs with unrelated targets are independent examples, such as one shop's days.
    """
    count, targets, fractions = len(known.targets), known.targets, []
    probes = np.random.default_rng(0).permutation(count)[: constants.PROBE_COUNT]
    for kind in range(known.sketches.shape[1]):
        firsts = find_first_duplicates(known, kind, probes)
        match_count, distance = (
            np.sum(firsts != probes),
            np.sum((targets[firsts] - targets[probes]) ** 2),
        )
        agrees = distance <= constants.MAX_TARGET_DISTANCE * 2 * targets.var() * match_count
        fractions.append(agrees * match_count / len(probes))
    return _select_kind(fractions)


def find_nearest(
    known: Sketched, kind: int, queries: Sketched, rank: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nearest known row with each query's target, and its distance over the next one's.

    A `rank` of 1 skips the nearest for that ratio, as is right for queries that are known rows.
    """
    indices, ratios = np.zeros(len(queries.targets), int), np.zeros(len(queries.targets))
    order = np.argsort(known.targets)
    starts, stops = (
        np.searchsorted(known.targets[order], queries.targets, s) for s in ("left", "right")
    )
    is_unmatched = stops - starts <= rank  # the targets change too, as masks do
    starts[is_unmatched], stops[is_unmatched] = 0, len(order)
    for start, stop in set(zip(starts, stops)):
        points = known.sketches[order[start:stop], kind]
        for block in _split_indices(np.flatnonzero((starts == start) & (stops == stop))):
            distances = _compute_squared_distances(queries.sketches[block, kind], points)
            indices[block] = order[start + distances.argmin(1)]
            distances = np.pad(distances, [(0, 0), (0, 2)], constant_values=np.finfo("f4").max)
            least = np.partition(distances, [rank, rank + 1], axis=1)
            ratios[block] = least[:, rank] / least[:, rank + 1]
    return indices, ratios


def select_kind_for_augmentation(known: Sketched, new: Sketched) -> int | None:
    """Returns the kind by which the most new rows are nearer to a known one than by chance."""
    probes, fractions = (
        known.select(slice(0, None, -(-len(known.targets) // constants.PROBE_COUNT))),
        [],
    )
    for kind in range(known.sketches.shape[1]):
        threshold = np.quantile(find_nearest(known, kind, probes, rank=1)[1], 0.1)
        fractions.append(float(np.mean(find_nearest(known, kind, new)[1] < threshold)))
    return _select_kind(fractions)


def _select_kind(fractions: list[float]) -> int | None:
    return int(np.argmax(fractions)) if max(fractions) > constants.MIN_MATCH_FRACTION else None


class References:
    """Sketches of the rows with the lowest hashes, against which new rows are matched.

    Attributes:
        kind: That of the sketch which matches rows, if any does.
        is_augmented: Whether the rows return in other forms in each epoch.
    """

    def __init__(self, state: State) -> None:
        state = state | select_prefix(state, "unsaved")
        empty = np.zeros((0, 3, constants.SKETCH_WIDTH), np.float32)
        self._known = Sketched(state.get("sketches", empty), state.get("targets", np.zeros(0)))
        self._groups = state.get("groups", np.zeros(0, np.uint64))
        self.kind, self.is_augmented = json.loads(str(state.get("matching", "[null, false]")))

    def extend(self, parts: Iterable[Rows]) -> None:
        """Adds rows, unless a kind is selected. The first call looks for near duplicates."""
        is_first, limit = not len(self._groups), constants.REFERENCE_ROWS
        for rows in parts if self.kind is None else ():
            keys, firsts = np.unique(hashing.hash_rows(rows.columns, len(rows)), return_index=True)
            highest = np.union1d(self._groups, keys)[:limit][-1]
            if (is_added := (keys <= highest) & ~np.isin(keys, self._groups)).any():
                kept, added = self._groups <= highest, compute_sketched(rows[firsts[is_added]])
                self._known = Sketched(*map(np.concatenate, zip(self._known.select(kept), added)))
                self._groups = np.r_[self._groups[kept], keys[is_added]]
        if is_first and (kind := select_kind_for_duplicates(self._known)) is not None:
            firsts = find_first_duplicates(self._known, kind, np.arange(len(self._groups)))
            self.kind, self._groups = kind, self._groups[firsts[firsts[firsts]]]

    def find_groups(self, rows: Rows) -> np.ndarray:
        """Returns the key of the first duplicate of each row's nearest reference."""
        return self._groups[find_nearest(self._known, self.kind or 0, compute_sketched(rows))[0]]

    def recognize(self, rows: Rows, is_first_epoch: bool) -> tuple[bool, bool]:
        """Returns whether new `rows` are augmented references, and whether they are mixtures."""
        if not len(self._groups) or (self.is_augmented and not is_first_epoch):
            return self.is_augmented, False
        rows, has_targets = rows[: constants.PROBE_COUNT], rows.input_count < len(rows.columns)
        kind = select_kind_for_augmentation(self._known, new := compute_sketched(rows))
        # An augmentation keeps a label, though it may change a target such as an image's mask.
        is_mixed = False
        if has_targets and np.isin(new.targets, self._known.targets).mean() < 0.75:
            labels = hashing.to_matrix(rows.columns[rows.input_count])
            is_soft = labels.shape[1] > 1 and labels.min() >= 0 and np.allclose(labels.sum(1), 1)
            is_mixed = (kind is not None or is_soft) and not hashing.is_detailed(labels)
        self.is_augmented = kind is not None and not is_mixed
        self.kind = kind if self.is_augmented else self.kind
        return self.is_augmented, is_mixed

    def get_state(self) -> State:
        """A sketch tells much of its row, so a backup has them only if a resume needs them."""
        state = self._known._asdict() | {"groups": self._groups}
        state["matching"] = np.array(json.dumps([self.kind, self.is_augmented]))
        return state if self.is_augmented else add_prefix(state, "unsaved")


def compute_sketched(rows: Rows) -> Sketched:
    inputs = rows.columns[: rows.input_count]
    step = max(2**18 * len(rows) // sum(column.size for column in inputs), 1)  # a bounded workspace
    blocks = [
        hashing.compute_sketches([c[i : i + step] for c in inputs])
        for i in range(0, len(rows), step)
    ]
    return Sketched(np.concatenate(blocks), project_targets(rows))
