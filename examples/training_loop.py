"""A hand-written training loop. The only addition is the `training_step` context."""

import keras
import numpy as np
import tensorflow as tf
from sklearn import datasets, model_selection

import tfprobopt

x, y = datasets.load_digits(return_X_y=True)
x, x_test, y, y_test = model_selection.train_test_split(x / 16, y, random_state=0)
batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(32, drop_remainder=True)

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = tfprobopt.ProbLineSearchSGD()


@tf.function
def train_step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    with tfprobopt.training_step(model, (images, labels), optimizer):
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(images, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


for epoch in range(1, 9):
    mean_loss = np.mean([train_step(*batch) for batch in batches])
    optimizer.check_progress()  # raises if no recent batch was usable
    print(f"Epoch {epoch}: loss {mean_loss:.3f}, step size {optimizer.learning_rate:.3f}")

accuracy = np.mean(np.argmax(model(x_test), 1) == y_test)
print(f"Test accuracy: {accuracy:.1%}")
