"""Trains a CNN, and draws what the optimizer saw into the current folder."""

import keras
from keras import layers
from sklearn import datasets, model_selection

import tfprobopt

digits = datasets.load_digits()
x, x_test, y, y_test = model_selection.train_test_split(
    digits.images[..., None] / 16, digits.target, train_size=640, random_state=0
)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(16, 3, use_bias=False, name="convolution"),
        layers.BatchNormalization(momentum=0.9, name="normalization"),
        layers.ReLU(),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(10, "softmax", name="classifier"),
    ]
)
model.compile(tfprobopt.ProbLineSearchSOAP(), "sparse_categorical_crossentropy", metrics=["acc"])
callbacks = [tfprobopt.EBStopping(verbose=1), tfprobopt.GradientMonitor(every=1)]
history = model.fit(x, y, epochs=60, callbacks=callbacks, verbose=0)

tfprobopt.plot.history(history).savefig("history.png")
tfprobopt.plot.signal_to_noise(history).savefig("signal_to_noise.png")
tfprobopt.plot.line_search(model, x, y).savefig("line_search.png")
tfprobopt.plot.gradient_histograms(model, x, y).savefig("gradient_histograms.png")

accuracy = model.evaluate(x_test, y_test, verbose=0)[1]
print(f"Test accuracy: {accuracy:.1%}")
