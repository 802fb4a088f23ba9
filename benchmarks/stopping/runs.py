"""One problem and seed under every way of stopping."""

import time
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfprobopt
from benchmarks.data import take
from benchmarks.stopping.basic import BASIC
from benchmarks.stopping.held_out import HELD_OUT
from benchmarks.stopping.problem import Problem, score, size_of
from benchmarks.stopping.structured import STRUCTURED
from benchmarks.stopping.varied import VARIED

TUNING = BASIC | VARIED | STRUCTURED
PROBLEMS = TUNING | HELD_OUT
PATIENCE = 10  # of the validation split


class Curve(keras.callbacks.Callback):
    """The scores on some batches after each epoch, and the seconds so far without the scoring."""

    def __init__(self, batches: tf.data.Dataset) -> None:
        super().__init__()
        self.scores: list[dict[str, float]] = []
        self.seconds: list[float] = []
        self._batches, self._start = batches, time.perf_counter()

    @property
    def losses(self) -> list[float]:
        return [found["loss"] for found in self.scores]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.scores.append(score(self.model, self._batches))
        self._start = time.perf_counter() - self.seconds[-1]


class _Runs:
    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._seed = problem, seed
        self._train, test = problem.examples(seed)
        self._test = problem.test_batches(test)

    def _model(self) -> keras.Model:
        return self._problem.model(self._seed, size_of(self._train))

    def warm_up(self) -> None:
        """A process compiles a search once. Whichever method came first would pay for that."""
        self._problem.fit(self._model(), take(self._train, slice(self._problem.batch)), epochs=1)

    def plain(self) -> dict:
        """All the data for all the epochs. A refit is the start of this run."""
        model = self._model()
        self._problem.fit(model, self._train, callbacks=[curve := Curve(self._test)])
        return {"losses": curve.losses, "seconds": curve.seconds}

    def split(self) -> dict:
        """As Keras's `EarlyStopping` with `validation_split=0.2`, on any kind of data."""
        model, (fitted, validation) = self._model(), self._problem.split(self._train)
        curve = Curve(self._problem.test_batches(validation))
        best, start = [], time.perf_counter()

        def stop(epoch: int, logs: Any) -> None:
            if epoch == np.argmin(curve.losses):
                best[:] = model.get_weights()
            model.stop_training = epoch - np.argmin(curve.losses) >= PATIENCE

        callbacks = [curve, keras.callbacks.LambdaCallback(on_epoch_end=stop)]
        self._problem.fit(model, fitted, callbacks=callbacks)
        model.set_weights(best)
        found = {"seconds": time.perf_counter() - start, "kept": int(np.argmin(curve.losses))}
        return found | score(model, self._test)

    def stopped(self, criterion: str | None, **options: Any) -> dict:
        model, stopping = self._model(), tfprobopt.EBStopping(criterion)
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):  # `result.criterion` shows a fallback
            logs = self._problem.fit(model, self._train, callbacks=[stopping], **options)
        record = {"seconds": time.perf_counter() - start, "epochs": len(logs["loss"])}
        record |= {"kept": stopping.best_epoch, "criterion": stopping.result.criterion}
        return (
            record | {"estimate": stopping.result.estimates.get("loss")} | score(model, self._test)
        )

    def time_plain_fit(self, epochs: int) -> float:
        model, start = self._model(), time.perf_counter()
        self._problem.fit(model, self._train, epochs=epochs)
        return time.perf_counter() - start


def peers(problem: str, seed: int) -> dict:
    """Recorded once. They do not depend on the default criterion."""
    runs = _Runs(PROBLEMS[problem], seed)
    runs.warm_up()
    return {"plain": runs.plain(), "split": runs.split(), "epoch": runs.stopped("epoch")}


def ours(problem: str, seed: int) -> dict:
    runs = _Runs(PROBLEMS[problem], seed)
    runs.warm_up()
    record = runs.stopped(None)
    if problem in HELD_OUT:
        record["plain seconds"] = runs.time_plain_fit(record["epochs"])
        record["one epoch"] = runs.stopped(None, epochs=1)["seconds"] / runs.time_plain_fit(1)
    return {"ours": record}
