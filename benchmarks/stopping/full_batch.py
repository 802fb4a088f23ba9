"""The full-batch stopping experiments of chapter 6."""

import keras
import numpy as np
import tensorflow as tf

import tfprobopt
from benchmarks import data, models
from benchmarks.stopping.problem import BINARY
from benchmarks.stopping.runs import Curve

CRITERIA = ("holdout", "epoch", "minibatch")
EPOCHS = 600


def _periodic_features(seed: int) -> data.Data:
    """A noisy straight line, and 48 sines and cosines to overfit it with."""
    random = np.random.default_rng(seed)
    x = random.uniform(-np.pi, np.pi, (1020, 1))
    angles = x * np.arange(1, 25)
    features = np.c_[x, np.sin(angles), np.cos(angles)].astype("float32")
    y = (1 + 2 * x + random.normal(size=x.shape)).astype("float32")
    return (features[:20], y[:20]), (features[20:], y[20:])


# Each with its loss, its rate, and how many of the training examples validation takes.
PROBLEMS = {
    "Least squares (Fig. 28)": (_periodic_features, "mse", 0.02, 6),
    "WDBC (Fig. 32)": (data.wdbc, BINARY, 0.1, 60),
}


def compare(problem: str, seed: int) -> dict:
    """Test losses of gradient descent. An epoch is one step."""
    load, loss, rate, held = PROBLEMS[problem]
    (x, y), test = load(seed)

    test = tf.data.Dataset.from_tensors(test)

    def descend(size: int, *callbacks: keras.callbacks.Callback) -> float:
        model = models.mlp(x.shape[1:], (), 1)
        model.set_weights([0 * weight for weight in model.get_weights()])
        model.compile(keras.optimizers.SGD(rate), loss)
        batches = tf.data.Dataset.from_tensors((x[:size], y[:size]))
        model.fit(batches, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model.evaluate(test, verbose=0)

    whole, part = Curve(test), Curve(test)
    validation = Curve(tf.data.Dataset.from_tensors((x[-held:], y[-held:])))
    descend(len(x), whole)
    descend(len(x) - held, part, validation)
    # The thesis does not smooth the criterion on a full batch.
    stoppers = {
        c: tfprobopt.EBStopping(c, smoothing=0.0 if c == "minibatch" else None) for c in CRITERIA
    }
    return {name: descend(len(x), stopping) for name, stopping in stoppers.items()} | {
        "validation": part.losses[np.argmin(validation.losses)],
        "no stopping": whole.losses[-1],
        "best": min(whole.losses),
    }
