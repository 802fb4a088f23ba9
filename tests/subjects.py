"""What the contract suite runs over, and the small problem that it trains them on."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import pytest

import tfprobopt

BATCH, STEPS = 16, 4


class Subject(NamedTuple):
    """An optimizer, and the callbacks that go through the suite with it."""

    optimizer: Callable
    callbacks: Callable = list
    searches: bool = False
    full_batch: bool = False
    needs_variance: bool = True

    def data(self, steps=STEPS):
        random = np.random.default_rng(0)
        x = random.normal(size=(BATCH * steps, 5)).astype("float32")
        y = np.sin(x[:, :1]) + x[:, 1:2] + 0.3 * random.normal(size=(len(x), 1)).astype("float32")
        if self.full_batch:
            return np.tile(x[:BATCH], (steps, 1)), np.tile(y[:BATCH], (steps, 1))
        return x, y

    def model(self, build=None, options=None, **compile_options):
        keras.utils.set_random_seed(0)
        model = (build or network)()
        model.compile(self.optimizer(**(options or {})), **{"loss": "mse", **compile_options})
        return model

    def traced_model(self, build=None):
        """Like a new `model()`, but one that is traced only once. Fit it with `bare().fit`."""
        model, values = _compiled(self.bare(), build)
        for variable, value in values:
            variable.assign(value)
        model._initial_epoch = None  # which `BackupAndRestore` leaves set
        return model

    def bare(self):
        return self._replace(callbacks=list)

    def fit(self, model, *data, callbacks=(), **options):
        data = data or self.data()
        defaults = {"epochs": 2, "shuffle": False, "verbose": 0}
        defaults |= {"batch_size": BATCH} if len(data) > 1 else {}
        callbacks = [*self.callbacks(), *callbacks]
        return model.fit(*data, callbacks=callbacks, **defaults | options).history


@functools.cache
def _compiled(subject, build):
    model = subject.model(build)
    model.optimizer.build(model.trainable_weights)
    return model, [(v, v.numpy()) for v in model.weights + model.optimizer.variables]


def layers(normalize=False):
    between = [keras.layers.BatchNormalization(name="norm")] if normalize else []
    return [
        keras.layers.Dense(6, "tanh", name="hidden"),
        *between,
        keras.layers.Dense(1, name="head"),
    ]


def network(normalize=False):
    return keras.Sequential([keras.Input((5,)), *layers(normalize)])


def normalized_network():
    return network(normalize=True)


def watching(criterion):
    return lambda: [tfprobopt.EBStopping(criterion, start_from_epoch=10**6)]


def monitoring():
    return [*watching("epoch")(), *watching("minibatch")(), tfprobopt.GradientMonitor(every=1)]


def elementwise_adam(**options):
    return tfprobopt.ElementwiseEB(keras.optimizers.Adam(0.02, **options), smoothing=0.9)


partial = functools.partial
# The recommended search and one optimizer with a rate go through every feature.
MAIN = {
    "search soap": Subject(tfprobopt.ProbLineSearchSOAP, searches=True),
    "kfgrad": Subject(partial(tfprobopt.KFGrad, 0.1, "diagonal")),
}
# The others differ from those only in their method, and are trained, saved and given bad data.
OURS = MAIN | {
    "search rmsprop": Subject(tfprobopt.ProbLineSearchRMSprop, searches=True),
    "search sgd": Subject(tfprobopt.ProbLineSearchSGD, searches=True),
    "search published": Subject(
        partial(tfprobopt.ProbLineSearchRMSprop, rule="published", initial_step_size=0.03),
        searches=True,
    ),
    "kfhess": Subject(partial(tfprobopt.KFHess, full_batch=False)),
    "kfhess full": Subject(
        partial(tfprobopt.KFHess, full_batch=True),
        searches=True,
        full_batch=True,
        needs_variance=False,
    ),
    "adabayes": Subject(partial(tfprobopt.AdaBayes, 0.02), needs_variance=False),
    "adabayes fp": Subject(partial(tfprobopt.AdaBayesFP, 0.02), needs_variance=False),
    "elementwise": Subject(elementwise_adam),
}
OBSERVED = {
    "stock adam": Subject(partial(keras.optimizers.Adam, 0.02), monitoring, needs_variance=False)
}
ALL = OURS | OBSERVED


def some(*names):
    return {name: ALL[name] for name in names}


ON_WORKERS = some("search soap", "elementwise")


def over(table, **having):
    chosen = {
        name: subject
        for name, subject in table.items()
        if all(getattr(subject, field) == value for field, value in having.items())
    }
    return pytest.mark.parametrize("subject", chosen.values(), ids=chosen)


class Weights(keras.callbacks.Callback):
    """Keeps the weights after every step."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(self.model.get_weights())


class Run(NamedTuple):
    weights: list
    history: dict


@functools.cache
def reference(subject):
    """The plain run that the suite's variations must reproduce."""
    model = subject.traced_model()
    history = subject.fit(model)
    return Run(model.get_weights(), history)


def assert_weights(model, expected, tolerance=0.0):
    for actual, wanted in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


def assert_reproduces(subject, model, history=None, tolerance=2e-3):
    expected = reference(subject)
    assert_weights(model, expected.weights, tolerance)
    if history is not None:
        assert history.keys() == expected.history.keys()
        for name, values in expected.history.items():
            np.testing.assert_allclose(history[name], values, rtol=0.02, atol=tolerance)


def loss(model, x, y):
    return float(np.mean(np.square(np.asarray(model(x), "float64") - y)))
