"""Each function runs in a new process, with TensorFlow's and the allocator's default settings."""

import contextlib
import math
import resource
import time
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf

import tfprobopt
from benchmarks.speed.cases import CASES
from benchmarks.speed.turns import epoch_seconds

ROUNDS = 7
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SEARCHES = ["ProbLineSearchRMSprop", "ProbLineSearchSOAP", "ProbLineSearchSGD"]
OPTIMIZERS = {
    name: getattr(tfprobopt, name) for name in [*SEARCHES, "KFGrad", "AdaBayes", "AdaBayesFP"]
} | {
    "Adam": keras.optimizers.Adam,
    "SGD": keras.optimizers.SGD,
    "KFHess": partial(tfprobopt.KFHess, full_batch=False),
    "ElementwiseEB": partial(tfprobopt.ElementwiseEB, "adam"),
    'rule="published"': partial(tfprobopt.ProbLineSearchRMSprop, rule="published"),
}
# Each with the optimizer that it watches. `"epoch"` computes and adds up all second moments.
CALLBACKS = {
    "EBStopping()": ("Adam", partial(tfprobopt.EBStopping, patience=10**6)),
    'EBStopping("epoch")': ("SGD", partial(tfprobopt.EBStopping, "epoch", start_from_epoch=10**6)),
    "GradientMonitor()": ("Adam", tfprobopt.GradientMonitor),
}
MODES = {
    "Default": {},
    "`jit_compile=True`": {"jit_compile": True},
    "`steps_per_execution=25`": {"steps_per_execution": 25},
    "Two replicas": {},
}


def contender(case: str, name: str, **options: object) -> tuple[keras.Model, list]:
    optimizer, callback = CALLBACKS.get(name, (name, None))
    keras.utils.set_random_seed(0)
    model = CASES[case].build()
    model.compile(OPTIMIZERS[optimizer](), LOSS, **{"jit_compile": "auto"} | options)
    return model, [callback()] if callback else []


def _summary(names: list[str], seconds: np.ndarray, steps: int) -> dict:
    """Each one's milliseconds a step, and its ratio to its peer's, as medians over the turns."""
    times = dict(zip(names, seconds))
    peers = {name: CALLBACKS.get(name, names)[0] for name in names}
    return {
        "ms": {name: 1000 * np.median(found) / steps for name, found in times.items()},
        "ratios": {name: np.median(times[name] / times[peer]) for name, peer in peers.items()},
    }


def fit(case: str, names: list[str], mode: str = "Default") -> dict:
    strategy = tf.distribute.get_strategy()
    if mode == "Two replicas":
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], halves
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        contenders = [contender(case, name, **MODES[mode]) for name in names]
    seconds = epoch_seconds(contenders, CASES[case].batches(contenders[0][0]), ROUNDS)
    together = contenders[0][0].steps_per_execution  # an epoch is rounded up to whole calls
    return _summary(names, seconds, math.ceil(CASES[case].steps / together) * together)


def _own_step(model: keras.Model) -> Callable:
    optimizer, weights = model.optimizer, model.trainable_weights
    ours = not isinstance(optimizer, keras.optimizers.Adam)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with (
            tfprobopt.training_step(model, (x, y), optimizer) if ours else contextlib.nullcontext()
        ):
            with tf.GradientTape() as tape:
                loss = LOSS(y, model(x, training=True))
            optimizer.apply(tape.gradient(loss, weights), weights)

    return step


def _gradient(model: keras.Model, x: tf.Tensor, y: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        loss = LOSS(y, model(x))
    tape.gradient(loss, model.trainable_weights)


def by_batch(case: str, mode: str) -> dict:
    """The peer of `gradient_statistics` is an eager gradient."""
    names = ["Adam", *SEARCHES]
    found = [contender(case, name)[0] for name in names]
    calls = [
        model.train_on_batch if mode == "`train_on_batch`" else _own_step(model) for model in found
    ]
    if mode == "`gradient_statistics`":
        names = ["An eager gradient", "gradient_statistics"]
        calls = [partial(f, found[0]) for f in (_gradient, tfprobopt.gradient_statistics)]
    batches = list(CASES[case].batches(found[0]).take(30))

    def seconds(call: Callable) -> float:
        start = time.perf_counter()
        for batch in batches:
            call(*batch)
        return time.perf_counter() - start

    turns = np.array([list(map(seconds, calls)) for _ in range(ROUNDS + 1)])
    return _summary(names, turns[1:].T, len(batches))


def start_up(case: str, name: str) -> dict:
    """The seconds of a process's first step, and what a short `fit` adds to its peak memory."""

    def megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    (model, callbacks), ends = contender(case, name), []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    batches, before, start = CASES[case].batches(model), megabytes(), time.perf_counter()
    model.fit(batches, epochs=3, callbacks=[*callbacks, note], shuffle=False, verbose=0)
    return {"seconds": ends[0] - start, "megabytes": megabytes() - before}
