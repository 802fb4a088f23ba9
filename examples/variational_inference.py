"""Fits a Bayesian linear regression's posterior with TensorFlow Probability, with no learning rate.

The "examples" of a batch are Monte Carlo draws, so their spread is the noise that the search sees.
"""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

import tfprobopt

random = np.random.default_rng(0)
x = random.normal(size=(100, 3)).astype("float32")
y = (x @ [1.0, -2.0, 0.5] + random.normal(size=100)).astype("float32")

mean, log_scale = tf.Variable(tf.zeros(3)), tf.Variable(tf.zeros(3))
optimizer = tfprobopt.ProbLineSearchRMSprop()
optimizer.build([mean, log_scale])


def negative_elbo(draws: tf.Tensor) -> tf.Tensor:
    posterior = tfp.distributions.Normal(mean, tf.exp(log_scale))
    weights = mean + tf.exp(log_scale) * draws
    likelihood = tfp.distributions.Normal(tf.matmul(weights, x, transpose_b=True), 1.0)
    divergence = posterior.kl_divergence(tfp.distributions.Normal(0.0, 1.0))
    return tf.reduce_sum(divergence) - tf.reduce_mean(tf.reduce_sum(likelihood.log_prob(y), 1))


@tf.function
def train_step(draws: tf.Tensor) -> None:
    with tfprobopt.training_step([], draws, optimizer):
        with tf.GradientTape() as tape:
            loss = negative_elbo(draws)
        optimizer.apply(tape.gradient(loss, [mean, log_scale]), [mean, log_scale])


for _ in range(1000):
    train_step(tf.random.normal((32, 3)))

precision = x.T @ x + np.eye(3)
exact = np.stack([np.linalg.solve(precision, x.T @ y), precision.diagonal() ** -0.5])
fitted = np.stack([mean, tf.exp(log_scale)])
print(f"Means and scales:\n{fitted.round(3)}\nThe best possible:\n{exact.round(3)}")
