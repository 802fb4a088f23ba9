"""Adam, SGD, Muon and SOAP at their best rates, and Schedule-Free at its default."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from benchmarks import tuning
from benchmarks.suite.problems import PROBLEMS, initial_weights
from benchmarks.suite.trainer import Trainer

_FINISHES = {"cosine": tuning.cosine, "averaging": tf.ones_like}


def classic(problem: str, family: str) -> dict:
    """Picks the finish too by the first seed's test loss, which favours the peer."""
    chosen, found = PROBLEMS[problem], []
    for finish, shape in _FINISHES.items():
        schedule = tuning.Schedule(shape, chosen.steps)
        options = {"use_ema": finish == "averaging", "ema_momentum": 1 - 10 / chosen.steps}
        if family == "Adam":
            optimizer, middle = keras.optimizers.Adam(schedule, **options), 0.01 / tuning.RUNG
        else:
            optimizer, middle = keras.optimizers.SGD(schedule, 0.9, **options), chosen.sgd_rate
        trainer = Trainer(chosen, optimizer)
        found.append(_tune(problem, trainer, schedule, middle, trainer.train) | {"finish": finish})
    return min(found, key=lambda result: result["losses"][0])


def matrix(problem: str, family: str) -> dict:
    """Also returns each seed's test loss at the checkpoints."""
    chosen, curves = PROBLEMS[problem], {}
    schedule = tuning.Schedule(tuning.warm_cosine, chosen.steps)
    if family == "Muon":
        trainer = Trainer(chosen, keras.optimizers.Muon(schedule))
    else:
        from benchmarks.suite.soap import SOAP

        trainer = Trainer(dataclasses.replace(chosen, xla=False), SOAP(schedule))

    def train(seed: int) -> float:
        curve = curves[float(schedule.peak), seed] = [
            trainer.test_loss() for _ in trainer.turns(seed)
        ]
        return curve[-1]

    result = _tune(problem, trainer, schedule, 0.01, train)
    schedule.peak.assign(result["rate"])
    return result | {"curves": [curves[float(schedule.peak), s] for s in range(chosen.seeds)]}


def _tune(
    problem: str, trainer: Trainer, schedule: tuning.Schedule, middle: float, run: Callable
) -> dict:
    def train(rate: float, seed: int) -> float:
        trainer.reset(initial_weights(problem, seed))
        schedule.peak.assign(rate)
        return run(seed)

    return tuning.best_rate(train, middle, list(range(PROBLEMS[problem].seeds)))


class _ScheduleFree(keras.optimizers.ScheduleFreeAdamW):
    """Keras 3.16 keeps `momentum.value` as the old iterate. On TensorFlow that is the variable
    itself, which the step then overwrites, and the averaged weights come out far worse than Adam's.
    """

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, "float32")
        lead, square, beta = self._momentums[index], self._velocities[index], self.beta_1
        gradient, average = tf.convert_to_tensor(gradient), (variable - (1 - beta) * lead) / beta
        square.assign_add((1 - self.beta_2) * (gradient**2 - square))
        root = tf.sqrt(square / (1 - self.beta_2**step)) + self.epsilon
        lead.assign_sub(learning_rate * gradient / root)
        variable.assign((1 - beta) * lead + beta * (average + (lead - average) / step))


def schedule_free(problem: str) -> dict:
    """Keras leaves the model at the interpolated weights; this scores the averaged ones."""
    optimizer = _ScheduleFree(name="schedule_free")
    trainer, losses = Trainer(PROBLEMS[problem], optimizer), []
    pairs = list(zip(trainer.model.trainable_variables, optimizer._momentums, strict=True))
    for seed in range(PROBLEMS[problem].seeds):
        trainer.reset(initial_weights(problem, seed))
        for weight, iterate in pairs:
            iterate.assign(weight)
        trainer.train(seed)
        for weight, iterate in pairs:
            weight.assign((weight - (1 - optimizer.beta_1) * iterate) / optimizer.beta_1)
        trainer.refresh_moving_statistics(seed)  # as the method's authors ask
        losses.append(trainer.test_loss())
    return {"losses": losses}
