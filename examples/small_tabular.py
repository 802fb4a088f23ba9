"""Predicts the course of diabetes from 250 patients, none of whom is given up for validation."""

import keras
from sklearn import datasets, model_selection, preprocessing

import tfprobopt

x, y = map(preprocessing.scale, datasets.load_diabetes(return_X_y=True))
x, x_test, y, y_test = model_selection.train_test_split(x, y, train_size=250, random_state=1)
model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(1)])
model.compile(tfprobopt.ProbLineSearchRMSprop(), "mse")

stopping = tfprobopt.EBStopping(verbose=1)
model.fit(x, y, batch_size=25, epochs=500, callbacks=[stopping], verbose=0)

estimate, error = stopping.result.estimates["loss"]
loss = model.evaluate(x_test, y_test, verbose=0)
print(f"Test loss: {loss:.2f}; estimated from the training data: {estimate:.2f} ± {error:.2f}")
