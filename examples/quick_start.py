"""Trains a digit classifier with no learning rate and no validation set."""

import keras
from sklearn import datasets, model_selection

import tfprobopt

x, y = datasets.load_digits(return_X_y=True)
x, x_test, y, y_test = model_selection.train_test_split(x / 16, y, random_state=0)
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])

model.compile(tfprobopt.ProbLineSearchRMSprop(), "sparse_categorical_crossentropy", metrics=["acc"])
model.fit(x, y, epochs=100, callbacks=[tfprobopt.EBStopping(verbose=1)], verbose=2)

accuracy = model.evaluate(x_test, y_test, verbose=0)[1]
print(f"Test accuracy: {accuracy:.1%}")
