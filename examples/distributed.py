"""Trains on all the GPUs, or on two logical CPUs. The replicas pool their statistics."""

import keras
import tensorflow as tf
from sklearn import datasets, model_selection

import tfprobopt

kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
if kind == "CPU":
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices(kind))

x, y = datasets.load_digits(return_X_y=True)
x, x_test, y, y_test = model_selection.train_test_split(x / 16, y, train_size=1280, random_state=0)

with strategy.scope():
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
    model.compile(tfprobopt.ProbLineSearchSOAP(), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=64, epochs=8, callbacks=[tfprobopt.EBStopping()], verbose=2)

accuracy = (model(x_test).numpy().argmax(1) == y_test).mean()
print(f"Test accuracy on {strategy.num_replicas_in_sync} replicas: {accuracy:.1%}")
