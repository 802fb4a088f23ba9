"""One process of a two-worker run: trains with each optimizer and saves the weights."""

import sys

import keras
import numpy as np
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()

import subjects  # noqa: E402

import tfprobopt  # noqa: E402


def train(subject):
    with strategy.scope():
        keras.utils.set_random_seed(0)
        model, optimizer = subjects.network(), subject.optimizer()
        optimizer.build(model.trainable_weights)

    def step(x, y):
        with tfprobopt.training_step(model, (x, y), optimizer):
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(y, model(x))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    run = tf.function(lambda batch: strategy.run(step, batch))
    data = tf.data.Dataset.from_tensor_slices(subject.data()).batch(subjects.BATCH).repeat(2)
    for batch in strategy.experimental_distribute_dataset(data):
        run(batch)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


np.savez(sys.argv[1], **{name: train(subject) for name, subject in subjects.ON_WORKERS.items()})
