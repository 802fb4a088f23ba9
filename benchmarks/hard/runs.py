"""Trains the jobs through `fit`, and the games through `training_step`."""

import contextlib
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy.spatial.distance import cdist
from sklearn.preprocessing import StandardScaler

import tfprobopt
from benchmarks import models
from benchmarks.hard.jobs import JOBS, Game, Job
from benchmarks.hard.tasks import Phase, Task
from benchmarks.suite.problems import CROSS_ENTROPY, batch_indices

OPTIMIZERS = {
    "Adam": keras.optimizers.Adam,
    "SOAP": tfprobopt.ProbLineSearchSOAP,
    "RMSprop": tfprobopt.ProbLineSearchRMSprop,
    "SGD": tfprobopt.ProbLineSearchSGD,
}
_LOSSES = {"binary": keras.losses.BinaryCrossentropy(from_logits=True), "softmax": CROSS_ENTROPY}
_NOISE = 4  # the generator's inputs


def run(job: str, optimizer: str, standardised: bool, seeds: list[int]) -> dict:
    """Returns each seed's error, which is infinite if training diverged."""
    chosen, make = JOBS[job], OPTIMIZERS[optimizer]
    if isinstance(chosen, Game):
        return {"errors": _play(chosen, make, seeds)}
    tasks = [chosen.task(np.random.default_rng(seed)) for seed in seeds]
    tasks = [_standardise(task) for task in tasks] if standardised else tasks

    def build() -> keras.Model:
        return _network(chosen, tasks[0].x_test.shape[1])

    model, errors = build(), []
    model.compile(make(), _LOSSES.get(chosen.head, chosen.head), steps_per_execution=50)
    reset = _resetter(model, model.optimizer, build)
    for seed, task in zip(seeds, tasks):
        reset(seed)
        if task.start:
            model.set_weights(task.start)
        try:
            for phase in task.phases:
                _fit(model, phase, chosen.batch, seed)
            outputs = np.asarray(model(task.x_test), "float64")
        except FloatingPointError:
            outputs = np.array(math.nan)
        errors.append(float(task.error(outputs)) if np.isfinite(outputs).all() else math.inf)
    return {"errors": errors}


def _network(job: Job, inputs: int) -> keras.Model:
    if job.body == "batch norm":
        return models.normalized_mlp(inputs, job.widths, job.outputs)
    if job.body == "convolution":
        shape = (math.isqrt(inputs),) * 2 + (1,)
        stack = [layers.Reshape(shape), models.cnn(job.widths, (), shape, job.outputs)]
    else:
        stack = [models.mlp((inputs,), job.widths, job.outputs, job.body)]
    link = [layers.Activation("exponential")] if job.head == "poisson" else []
    return keras.Sequential([keras.Input((inputs,)), *stack, *link])


def _resetter(
    model: keras.Model, optimizer: keras.Optimizer, build: Callable[[], keras.Model]
) -> Callable[[int], None]:
    """Lets one traced model serve every seed."""
    optimizer.build(model.trainable_variables)
    fresh = [variable.numpy() for variable in optimizer.variables]

    def reset(seed: int) -> None:
        keras.utils.set_random_seed(seed)
        for variable, new in zip(model.variables, build().variables):
            variable.assign(new)
        optimizer.set_weights(fresh)

    return reset


def _standardise(task: Task) -> Task:
    scale = StandardScaler().fit(task.phases[0].x).transform
    phases = [phase._replace(x=scale(phase.x)) for phase in task.phases]
    return task._replace(phases=phases, x_test=scale(task.x_test))


def _fit(model: keras.Model, phase: Phase, batch: int, seed: int) -> None:
    """The order is drawn here, so that every optimizer gets the same batches."""
    size = len(phase.x)
    rows = np.arange(batch * phase.steps) % size
    rows = batch_indices(size, batch, phase.steps, seed).ravel() if phase.shuffle else rows
    model.fit(
        phase.x[rows],
        phase.y[rows].astype("float32"),
        batch,
        class_weight=phase.class_weight,
        sample_weight=None if phase.sample_weight is None else phase.sample_weight[rows],
        shuffle=False,
        verbose=0,
    )


def _play(game: Game, make: Callable, seeds: list[int]) -> list[float]:
    """The error is the energy distance to the data, at five times in the second half of the run."""
    builders = [
        lambda: models.mlp((_NOISE,), game.widths, 2),
        lambda: models.mlp((2,), game.widths, 1),
    ]
    players, optimizers = [build() for build in builders], [make(), make()]
    resets = list(map(_resetter, players, optimizers, builders))
    generator, critic = players

    def update(
        model: keras.Model, optimizer: keras.Optimizer, batch: tuple, loss: Callable
    ) -> None:
        ours = isinstance(optimizer, tfprobopt.ProbLineSearch)
        with tfprobopt.training_step(model, batch, optimizer) if ours else contextlib.nullcontext():
            with tf.GradientTape() as tape:
                value = tf.reduce_mean(loss(*batch))
            optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)

    def critic_loss(real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
        return tf.nn.softplus(-critic(real)) + tf.nn.softplus(critic(fake))

    @tf.function
    def step(real: tf.Tensor, noise: tf.Tensor) -> None:
        update(critic, optimizers[1], (real, generator(noise)), critic_loss)
        update(generator, optimizers[0], (noise,), lambda z: tf.nn.softplus(-critic(generator(z))))

    errors = []
    for seed in seeds:
        random, distances = np.random.default_rng(seed), []
        for index, reset in enumerate(resets):
            reset(2 * seed + index)
        test = game.draw(random, 500), random.normal(size=(500, _NOISE))
        for _ in range(10):
            for _ in range(game.steps // 10):
                batch = game.draw(random, game.batch), random.normal(size=(game.batch, _NOISE))
                step(*(tf.constant(part, tf.float32) for part in batch))
            distances.append(_energy_distance(test[0], np.asarray(generator(test[1]))))
        errors.append(float(np.nan_to_num(np.mean(distances[5:]), nan=math.inf)))
    return errors


def _energy_distance(real: np.ndarray, fake: np.ndarray) -> float:
    square = 2 * cdist(real, fake).mean() - cdist(real, real).mean() - cdist(fake, fake).mean()
    return np.sqrt(np.maximum(square, 0))
