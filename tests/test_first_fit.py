"""Models whose optimizer is built while the first step is traced. Keras versions differ there."""

import keras
import numpy as np
import pytest
from keras import layers

import tfprobopt

pytestmark = pytest.mark.oldest_keras
OPTIMIZERS = {
    "search": tfprobopt.ProbLineSearchRMSprop,
    "scaled search": lambda: keras.optimizers.LossScaleOptimizer(tfprobopt.ProbLineSearchSGD()),
    "adam": lambda: keras.optimizers.Adam(0.05),
}


def fit(stack, optimizer, x, y):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(stack())
    model.compile(OPTIMIZERS[optimizer](), "mse")
    callbacks = [tfprobopt.EBStopping(), tfprobopt.GradientMonitor(every=100)]
    history = model.fit(x, y, 8, 8, shuffle=False, callbacks=callbacks, verbose=0).history
    assert np.isfinite(history["estimated_test_loss"]).all()
    return model.evaluate(x, y, verbose=0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_model_without_an_input_layer(optimizer):
    x = np.random.default_rng(0).normal(size=(128, 4)).astype("float32")
    assert fit(lambda: [layers.Dense(8, "relu"), layers.Dense(1)], optimizer, x, x[:, 0]) < 0.2


def test_a_model_that_vectorizes_text():
    words = np.random.default_rng(0).choice(["good", "bad", "film"], (128, 3))
    x = np.array([" ".join(row) for row in words], object)
    y = (words == "good").sum(1) - 1.0 * (words == "bad").sum(1)

    def stack():
        vectorize = layers.TextVectorization(output_mode="count")
        vectorize.adapt(x)
        return [keras.Input((), dtype="string"), vectorize, layers.Dense(1)]

    assert fit(stack, "search", x, y) < 0.2 * y.var()
