"""A GAN with an optimizer for each player. Each update goes inside its own `training_step`."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfprobopt

MEAN, NOISE_WIDTH = [3.0, -2.0], 4


def network(inputs: int, outputs: int) -> keras.Model:
    return keras.Sequential(
        [keras.Input((inputs,)), layers.Dense(16, "relu"), layers.Dense(outputs)]
    )


def update(
    player: keras.Model, optimizer: keras.Optimizer, batch: tuple, losses: Callable
) -> tf.Tensor:
    with tfprobopt.training_step(player, batch, optimizer):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(*batch))
        optimizer.apply(tape.gradient(loss, player.trainable_weights), player.trainable_weights)
    return loss


class GAN(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = network(NOISE_WIDTH, 2), network(2, 1)
        self.generator_optimizer = tfprobopt.ProbLineSearchSOAP()
        self.critic_optimizer = tfprobopt.ProbLineSearchSOAP()

    def critic_losses(self, real: tf.Tensor, fake: tf.Tensor) -> tf.Tensor:
        return tf.nn.softplus(-self.critic(real)) + tf.nn.softplus(self.critic(fake))

    def generator_losses(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.nn.softplus(-self.critic(self.generator(noise)))

    def train_step(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        noise = tf.random.normal([tf.shape(real)[0], NOISE_WIDTH])
        fake = self.generator(noise)
        return {
            "critic": update(self.critic, self.critic_optimizer, (real, fake), self.critic_losses),
            "generator": update(
                self.generator, self.generator_optimizer, (noise,), self.generator_losses
            ),
        }


gan = GAN()
gan.compile()
data = np.random.default_rng(0).normal(MEAN, 1, (19_200, 2)).astype("float32")
gan.fit(data, batch_size=64, epochs=5, verbose=2)

mean = np.mean(gan.generator(tf.random.normal([1000, NOISE_WIDTH])), 0)
print(f"The samples' mean is {mean.round(1)}, and the data's is {MEAN}.")
