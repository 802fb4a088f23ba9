"""Trains a job through `fit`: with the search, with AdamW, and its head alone."""

import math

import keras
import numpy as np

import tfprobopt
from benchmarks import runner, tuning
from benchmarks.data import take
from benchmarks.finetune.convolution import as_products
from benchmarks.finetune.jobs import JOBS
from benchmarks.suite.problems import CROSS_ENTROPY, batch_indices

BUDGETS = (50, 300)
FIRST_STAGE = 100  # steps of the head
SEARCHES = {"RMSprop": tfprobopt.ProbLineSearchRMSprop, "SOAP": tfprobopt.ProbLineSearchSOAP}


class Trainer:
    """One traced model for all seeds, rates and budgets."""

    def __init__(self, job: str, optimizer: keras.Optimizer, xla: bool = True) -> None:
        self._name, self._job = job, JOBS[job]
        (self._train, self._test), self.model = self._job.load(), self._job.build()
        self.model.compile(optimizer, CROSS_ENTROPY, jit_compile=xla)

    def reset(self, seed: int) -> None:
        start = np.load(runner.RUNS / f"{self._name} {seed}.npz")
        for variable, value in zip(self.model.variables, start.values(), strict=True):
            variable.assign(value)
        for variable in self.model.optimizer.variables:
            variable.assign(np.zeros(variable.shape))

    def fit(self, seed: int, first: int, last: int) -> None:
        rows = batch_indices(len(self._train[1]), self._job.batch, last, seed)[first:].ravel()
        self.model.fit(*take(self._train, rows), self._job.batch, shuffle=False, verbose=0)

    def test_loss(self) -> float:
        logits = self.model.predict(self._test[0], 50, verbose=0)
        return float(np.nan_to_num(CROSS_ENTROPY(self._test[1], logits), nan=math.inf))


def prepare(job: str, seeds: list[int]) -> dict:
    """Saves each seed's start, and returns the test loss of training the head alone."""
    chosen, head, rate, result = JOBS[job], None, None, {}
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        model = chosen.build()
        head = head or (chosen.fresh_head and _Head(model, job))
        if chosen.head_first:
            rate = rate or head.tuned(FIRST_STAGE, seeds)["rate"]
            head.train(rate, seed, FIRST_STAGE)
            model.layers[-1].set_weights(head.model.get_weights())
        np.savez(runner.RUNS / f"{job} {seed}.npz", *(v.numpy() for v in model.variables))
    for steps in BUDGETS if head else ():
        result[f"{steps} steps"] = head.tuned(steps + FIRST_STAGE * chosen.head_first, seeds)
    return result | {"weights": sum(math.prod(w.shape) for w in model.trainable_weights)}


class _Head:
    """The last layer on the frozen base's features."""

    def __init__(self, model: keras.Model, job: str) -> None:
        base = keras.Model(model.input, model.layers[-1].input)
        self._train, self._test = ((base.predict(x, 64, verbose=0), y) for x, y in JOBS[job].load())
        self._batch, self._schedule = JOBS[job].batch, tuning.Schedule(tuning.warm_linear)
        self._units = model.layers[-1].units

    def tuned(self, steps: int, seeds: list[int]) -> dict:
        return tuning.best_rate(lambda rate, seed: self.train(rate, seed, steps), 0.01, seeds)

    def train(self, rate: float, seed: int, steps: int) -> float:
        self._schedule.peak.assign(rate)
        self._schedule.steps.assign(steps)
        start = keras.initializers.GlorotUniform(seed)
        self.model = keras.Sequential([keras.layers.Dense(self._units, kernel_initializer=start)])
        self.model.compile(keras.optimizers.AdamW(self._schedule), CROSS_ENTROPY)
        rows = batch_indices(len(self._train[1]), self._batch, steps, seed).ravel()
        self.model.fit(*take(self._train, rows), self._batch, shuffle=False, verbose=0)
        return float(CROSS_ENTROPY(self._test[1], self.model(self._test[0])))


@as_products()
def adamw(job: str, seeds: list[int]) -> dict:
    schedule, result, middle = tuning.Schedule(tuning.warm_linear), {}, JOBS[job].rate
    trainer = Trainer(job, keras.optimizers.AdamW(schedule))

    def train(rate: float, seed: int) -> float:
        trainer.reset(seed)
        schedule.peak.assign(rate)
        trainer.fit(seed, 0, int(schedule.steps))
        return trainer.test_loss()

    for steps in BUDGETS:
        schedule.steps.assign(steps)
        result[f"{steps} steps"] = tuning.best_rate(train, middle, seeds)
        middle = result[f"{steps} steps"]["rate"] / tuning.RUNG  # a longer run wants a lower one
    return result


@as_products()
def search(job: str, method: str, seeds: list[int]) -> dict:
    """The search does not know its budget, so the short run is the start of the long one."""
    trainer = Trainer(job, SEARCHES[method](), xla=False)
    result = {f"{steps} steps": {"losses": []} for steps in BUDGETS}
    for seed in seeds:
        trainer.reset(seed)
        for first, last in zip((0, *BUDGETS), BUDGETS):
            trainer.fit(seed, first, last)
            result[f"{last} steps"]["losses"].append(trainer.test_loss())
    return result
