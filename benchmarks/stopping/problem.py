"""What a stopping problem is, and how it is trained and tested."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfprobopt
from benchmarks.data import take, without_autotuning

TEST_SIZE = 3000
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BINARY = keras.losses.BinaryCrossentropy(from_logits=True)

# Each takes the number of steps that the epochs allow.
OPTIMIZERS: dict[str, Callable[[int], keras.Optimizer]] = {
    "search SOAP": lambda steps: tfprobopt.ProbLineSearchSOAP(),
    "search RMSprop": lambda steps: tfprobopt.ProbLineSearchRMSprop(),
    "search SGD": lambda steps: tfprobopt.ProbLineSearchSGD(),
    "Adam": lambda steps: keras.optimizers.Adam(),
    "AdamW": lambda steps: keras.optimizers.AdamW(0.003, weight_decay=0.1),
    "RMSprop": lambda steps: keras.optimizers.RMSprop(),
    "SGD, cosine": lambda steps: keras.optimizers.SGD(
        keras.optimizers.schedules.CosineDecay(0.02, steps), momentum=0.9
    ),
}


def size_of(examples: Any) -> int:
    return len(keras.tree.flatten(examples)[0])


def split_off_last_fifth(examples: tuple) -> tuple[tuple, tuple]:
    """Splits as Keras's `validation_split=0.2` does."""
    index = size_of(examples) * 4 // 5
    return take(examples, slice(index)), take(examples, slice(index, None))


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model, its data and its optimizer.

    Attributes:
        load: Takes a seed. Returns the training and the test examples, each `(x, y, weights)` or
            the start of that.
        prepare: Maps every batch, of the test too.
        augment: Maps every training batch.
        shuffle: If False, the rows of a batch belong together, in the test too.
        as_arrays: Whether `fit` gets the arrays, and so their stored order, and not a dataset.
        split: Divides the training examples into those to fit and those to validate on.
    """

    build: Callable[[], keras.Model]
    load: Callable[[int], Any]
    optimizer: str
    epochs: int
    loss: Any = CROSS_ENTROPY
    batch: int = 32
    prepare: Callable | None = None
    augment: Callable | None = None
    class_weight: Mapping[int, float] | None = None
    policy: str = "float32"
    shuffle: bool = True
    as_arrays: bool = False
    split: Callable[[tuple], tuple[tuple, tuple]] = split_off_last_fifth

    def examples(self, seed: int) -> tuple[tuple, tuple]:
        train, test = self.load(seed)
        # Rare classes need every test example that there is.
        return train, test if self.class_weight else take(test, slice(TEST_SIZE))

    def model(self, seed: int, size: int) -> keras.Model:
        keras.config.set_dtype_policy(self.policy)
        keras.utils.set_random_seed(seed)
        model = self.build()
        metrics = ["accuracy"] if self.loss is CROSS_ENTROPY else None
        steps = self.epochs * -(-size // self.batch)
        model.compile(
            OPTIMIZERS[self.optimizer](steps), self.loss, metrics=metrics, jit_compile=False
        )
        return model

    def fit(self, model: keras.Model, examples: tuple, **options: Any) -> dict[str, list]:
        options = {"epochs": self.epochs, "class_weight": self.class_weight} | options
        if self.as_arrays:
            return model.fit(*examples, batch_size=self.batch, verbose=0, **options).history
        batches = self._batches(examples, self.batch, self.shuffle)
        batches = batches.map(self.augment) if self.augment else batches
        return model.fit(batches, shuffle=False, verbose=0, **options).history

    def test_batches(self, examples: tuple) -> tf.data.Dataset:
        if self.class_weight:
            weights = np.vectorize(self.class_weight.get)(examples[1])
            examples = (*examples, weights.astype("float32"))
        # A loss of its own may couple the examples of a batch.
        size = 250 if self.loss and self.shuffle else self.batch
        return self._batches(examples, size, shuffle=False).cache()

    def _batches(self, examples: tuple, size: int, shuffle: bool) -> tf.data.Dataset:
        tensors, count = tf.nest.map_structure(tf.constant, examples), size_of(examples)
        rows = tf.data.Dataset.range(count)
        rows = (rows.shuffle(count) if shuffle else rows).batch(size)
        batches = rows.map(lambda i: tf.nest.map_structure(lambda t: tf.gather(t, i), tensors))
        return without_autotuning(batches.map(self.prepare) if self.prepare else batches)


def score(model: keras.Model, batches: tf.data.Dataset) -> dict[str, float]:
    """The loss without the weights' penalties, and the metrics."""
    if hasattr(model, "objective"):
        return {"loss": float(np.mean([model.test_objective(*batch) for batch in batches]))}
    found = model.evaluate(batches, verbose=0, return_dict=True)
    penalties = [w.regularizer(w) for w in model.trainable_weights if w.regularizer]
    return found | {"loss": found["loss"] - float(sum(penalties))}
