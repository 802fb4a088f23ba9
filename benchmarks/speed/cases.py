"""The models that are timed, on random data."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks import data, models

TABULAR, MLP, CNN = (
    "Tabular MLP, 64 and 64 units",
    "MLP 784-1000-500-250-10",
    "CNN, 32 and 64 filters",
)
TRANSFORMER, LSTM = "Transformer, 2 blocks of width 64", "LSTM, 128 units"
MORE_DATA = "The tabular MLP, 10 × data"


class Case(NamedTuple):
    build: Callable[[], keras.Model]
    batch: int
    steps: int  # in a turn
    goal: float | None = None  # for a step of `ProbLineSearchRMSprop` over Adam's
    ids: int = 0  # how many there are, if the inputs are ids
    pretrained: bool = False

    def batches(self, model: keras.Model) -> tf.data.Dataset:
        random, count = np.random.default_rng(0), self.batch * self.steps
        if self.pretrained:
            from benchmarks.finetune import jobs  # keras-hub takes long to import

            examples = data.take(jobs.sayings()[0], slice(count))
        else:
            x = random.random((count, *model.input_shape[1:]), "float32")
            y = random.integers(model.output_shape[-1], size=(count, *model.output_shape[1:-1]))
            examples = (x * self.ids).astype("int32") if self.ids else x, y
        rows = tf.data.Dataset.from_tensor_slices(examples)
        return data.without_autotuning(rows.batch(self.batch, drop_remainder=True).cache())


def _embedding() -> keras.Model:
    stack = [layers.Embedding(200_000, 32), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    return keras.Sequential([keras.Input((20,), dtype="int32"), *stack])


def _minilm(lora_rank: int | None = None) -> keras.Model:
    from benchmarks.finetune import jobs

    return jobs.minilm(lora_rank)


_tabular = partial(models.mlp, (30,), (64, 64), 2)
_mlp = partial(models.mlp, (784,), (1000, 500, 250), 10)

CASES = {
    TABULAR: Case(_tabular, 32, 150, 1.25),
    MLP: Case(_mlp, 128, 12, 1.1),
    CNN: Case(models.cnn, 128, 5, 1.1),
    TRANSFORMER: Case(partial(models.transformer, 256, 32), 128, 3, 1.1, ids=256),
    "Embedding of 200,000 rows": Case(_embedding, 128, 4, 1.0, ids=200_000),
    "MiniLM, all layers": Case(_minilm, 16, 2, 1.15, pretrained=True),
    "MiniLM, LoRA": Case(partial(_minilm, 8), 16, 2, 1.15, pretrained=True),
    LSTM: Case(models.lstm, 128, 6),
    "ResNet with BatchNorm, 12 and 24 filters": Case(models.resnet, 64, 15),
    MORE_DATA: Case(_tabular, 32, 1500),
    "The MLP, 10 × batch": Case(_mlp, 1280, 3),
    "The MLP, 10 × weights": Case(partial(models.mlp, (784,), (4000, 2000, 1500), 10), 128, 2),
}
