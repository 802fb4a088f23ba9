"""Trains with no learning rate and no validation set, beside default Adam with a validation split.

The data ship with scikit-learn: handwritten digits and breast-cancer diagnoses (WDBC).
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from sklearn import datasets, model_selection, preprocessing  # noqa: E402

import tfprobopt  # noqa: E402


def digits(seed):
    x, y = datasets.load_digits(return_X_y=True)
    return model_selection.train_test_split(x / 16, y, train_size=500, random_state=seed)


def diagnoses(seed):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x, x_test, y, y_test = model_selection.train_test_split(x, y, train_size=200, random_state=seed)
    scaler = preprocessing.StandardScaler().fit(x)
    return scaler.transform(x), scaler.transform(x_test), y, y_test


def train(data, seed, optimizer, **fit_options):
    x, x_test, y, y_test = data(seed)
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(int(y.max()) + 1, "softmax")]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x, y, verbose=0, **fit_options)
    return len(history.epoch), *model.evaluate(x_test, y_test, verbose=0)


def ours(data, seed, epochs):
    callbacks = [tfprobopt.EBStopping()]
    return train(data, seed, tfprobopt.ProbLineSearchSGD(), epochs=epochs, callbacks=callbacks)


def usual(data, seed, epochs):
    callbacks = [keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)]
    return train(data, seed, "adam", epochs=epochs, callbacks=callbacks, validation_split=0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=200, help="the most that a run may take")
    options = parser.parse_args()
    tf.get_logger().setLevel("ERROR")  # training many models looks like retracing to TensorFlow

    print(f"{f'Means over {options.seeds} seeds':48} epochs  test loss  test accuracy")
    methods = {"ProbLineSearchSGD + EBStopping": ours, "Adam + 20% validation split": usual}
    for data in (digits, diagnoses):
        for name, method in methods.items():
            runs = [method(data, seed, options.epochs) for seed in range(options.seeds)]
            epochs, loss, accuracy = np.mean(runs, axis=0)
            print(
                f"{data.__name__:12}{name:36} {epochs:6.0f} {loss:10.3f} {accuracy:14.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
