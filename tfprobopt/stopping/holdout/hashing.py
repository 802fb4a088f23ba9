"""Hashes and sketches of rows. Keras passes no indices, so a row is identified by its content."""

import functools
import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfprobopt.stopping.holdout.constants import SHINGLE_LENGTH, SKETCH_WIDTH

type Columns = Sequence[np.ndarray]
_MAX_HASH = np.iinfo(np.uint64).max


def hash_splitmix64(values: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele, Lea and Flood, 2014): nearby integers get unrelated hashes."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


@functools.lru_cache(16)
def _get_factors(count: int, salt: int) -> np.ndarray:
    return hash_splitmix64(np.arange(count) + (salt << 40)) | np.uint64(1)


def hash_rows(columns: Columns, row_count: int) -> np.ndarray:
    """Hashes each row's bytes, without any zeros at their end. Backups hold these hashes."""
    hashes = np.zeros(row_count, np.uint64)
    for salt, column in enumerate(columns):
        if column.dtype.kind in "OSU":
            digests = (hashlib.blake2b(_to_bytes(row), digest_size=8).digest() for row in column)
            column = np.frombuffer(b"".join(digests), np.uint64)
        matrix = np.ascontiguousarray(column).reshape(row_count, -1)
        words = matrix.view(f"u{min(matrix.itemsize, 4)}")
        hashes += np.einsum("ij,j", words, _get_factors(words.shape[1], salt))
    return hash_splitmix64(hashes)


def number_occurrences(keys: np.ndarray) -> np.ndarray:
    """Adds to each key the number of equal keys before it."""
    order = np.argsort(keys, kind="stable")
    counts = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys + counts[np.argsort(order)].astype(np.uint64)


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == np.dtype(object):
        return b"[" + b",".join(map(_to_bytes, value)) + b"]"
    return value if isinstance(value, bytes) else np.asarray(value).tobytes()


def to_matrix(column: np.ndarray) -> np.ndarray:
    """Returns finite float32 features. A text or another object has those of its first tokens."""
    if column.dtype != object:
        matrix = np.real(column).astype(np.float32, copy=False).reshape(len(column), -1)
        return matrix if np.isfinite(matrix).all() else np.nan_to_num(matrix, posinf=0, neginf=0)
    matrix = np.zeros((len(column), 2 * SKETCH_WIDTH), np.float32)
    for row, value in zip(matrix, column):
        tokens = _list_tokens(value)[: len(row)]
        row[: len(tokens)] = tokens
    return matrix


def _list_tokens(value: Any) -> list[float]:
    if isinstance(value, bytes):
        return [zlib.crc32(word) % 2**24 for word in value.split(maxsplit=2 * SKETCH_WIDTH)]
    if isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == np.dtype(object):
        return [token for part in value for token in _list_tokens(part)]
    return np.nan_to_num(np.ravel(value)).tolist()


def compute_min_hashes(columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's least shingle hash, which overlapping windows share, and its offset."""
    column: np.ndarray = max(columns, key=lambda c: c.shape[1:2])
    column = column if column.ndim > 1 and column.dtype != object else to_matrix(column)
    steps: np.ndarray = hash_rows([column], math.prod(column.shape[:2])).reshape(column.shape[:2])
    length = max(min(SHINGLE_LENGTH, steps.shape[1] // 2), 1)
    shingles = np.lib.stride_tricks.sliding_window_view(steps, length, axis=1)
    hashes = hash_splitmix64(shingles @ _get_factors(length, 1))
    hashes[shingles[..., 0] == shingles[..., -1]] = _MAX_HASH  # as in padding
    least = hashes.min(1)
    return np.where(least == _MAX_HASH, hash_rows(columns, len(least)), least), hashes.argmin(1)


def compute_count_sketch(matrices: Columns, row_count: int) -> np.ndarray:
    """Adds each feature, under a random sign, into one of a few. That roughly keeps distances."""
    total = np.zeros((row_count, SKETCH_WIDTH), np.float32)
    for salt, matrix in enumerate(matrices):
        signs = 2 * (_get_factors(matrix.shape[1], salt) >> np.uint64(63)).astype(np.float32) - 1
        signed = np.pad(matrix * signs, [(0, 0), (salt, -(salt + len(signs)) % SKETCH_WIDTH)])
        total += signed.reshape(row_count, -1, SKETCH_WIDTH).sum(1)
    return total


def compute_sketches(columns: Columns) -> np.ndarray:
    """Returns three kinds of vector for each row, each nearly invariant to some augmentations.

    The count sketch tolerates noise. The quantiles tolerate flips, shifts and rotations. The set of
    values tolerates padding, and changes to a few words.
    """
    matrices, count = list(map(to_matrix, columns)), len(columns[0])
    values = np.sort(np.hstack(matrices), axis=1)
    quantiles = values[
        :, ((np.arange(SKETCH_WIDTH) + 0.5) * values.shape[1] / SKETCH_WIDTH).astype(int)
    ]
    values = np.ascontiguousarray(values[:, -16 * SKETCH_WIDTH :])  # the set is for token ids
    is_new = values != 0
    is_new[:, 1:] &= values[:, 1:] != values[:, :-1]
    bins = (values.view(np.uint32)[is_new] * _get_factors(1, 0) >> np.uint64(40)) % (
        2 * SKETCH_WIDTH
    )
    bins = bins.astype(int) + np.repeat(2 * SKETCH_WIDTH * np.arange(count), is_new.sum(1))
    signed = np.bincount(bins, minlength=2 * count * SKETCH_WIDTH).reshape(2 * count, -1)
    value_sets = np.float32(signed[::2] - signed[1::2])
    return np.stack([compute_count_sketch(matrices, count), quantiles, value_sets], 1)


def has_low_entropy(columns: Columns) -> bool:
    """Whether n independent rows may well have equal pairs: their entropy is 2·log n at most."""
    entropy, row_count = 0.0, len(columns[0])
    for matrix in map(to_matrix, columns):
        stride = -(-matrix.shape[1] // SKETCH_WIDTH)
        for values in matrix[:, ::stride].T:
            fractions = np.unique_counts(values).counts / row_count
            entropy -= stride * fractions @ np.log(fractions)
    return bool(entropy <= 2 * np.log(len(np.unique(hash_rows(columns, row_count)))) + 1e-6)


def is_detailed(column: np.ndarray) -> bool:
    """Whether the values change often along a row: in an image, but not in a mask or a label."""
    return bool(np.median(np.count_nonzero(np.diff(to_matrix(column)), axis=1)) > 4)
