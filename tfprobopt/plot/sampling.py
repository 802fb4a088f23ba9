"""Batches for a figure, from the kinds of data that `fit` takes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfprobopt import arguments
from tfprobopt.training.batches import as_batch
from tfprobopt.training.models import is_built


def sample_batches(
    model: keras.Model, x: Any, y: Any, sample_weight: Any, batch_size: int | None
) -> Iterator[Any]:
    """Returns random batches of arrays, or a dataset's batches over and over. Builds the model."""
    if not model.compiled:
        raise ValueError("The model has no loss yet. Call `model.compile` first.")
    if isinstance(x, (tf.data.Dataset, keras.utils.PyDataset, Iterator)):
        if not (y is None and sample_weight is None and batch_size is None):
            raise ValueError(
                "A dataset brings its own targets and batches. Remove `y`, `sample_weight` and "
                "`batch_size`."
            )
        batches: Iterator[Any] = map(as_batch, _repeated(x))
    else:
        size = arguments.integer("batch_size", 32 if batch_size is None else batch_size, 2)
        batches = _random_rows(
            as_batch(keras.utils.pack_x_y_sample_weight(x, y, sample_weight)), size
        )
    first = next(batches, None)
    if first is None:
        raise ValueError("`x` holds no batch.")
    if not is_built(model):
        model(keras.utils.unpack_x_y_sample_weight(first)[0])
    return itertools.chain([first], batches)


def _repeated(batches: Iterable[Any]) -> Iterator[Any]:
    fresh = True
    while fresh:
        fresh = False
        for batch in batches:
            fresh = True
            yield batch


def _random_rows(data: Any, size: int) -> Iterator[Any]:
    random, length = np.random.default_rng(0), len(tf.nest.flatten(data)[0])
    while True:
        rows = random.choice(length, min(size, length), replace=False)
        yield tf.nest.map_structure(lambda t: t if t is None else tf.gather(t, rows), data)  # noqa: B023
