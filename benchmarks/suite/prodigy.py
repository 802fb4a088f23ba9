"""optax's Prodigy, on the same Keras models under the JAX backend."""

import math

import keras
import numpy as np

from benchmarks.suite.problems import PROBLEMS, batch_indices, initial_weights

ENVIRONMENT = {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"}


def train(problem: str) -> dict:
    """It gets the cosine decay that its authors recommend, and so knows the budget."""
    import jax
    import optax

    definition = PROBLEMS[problem]
    (x, y), (x_test, y_test) = definition.load()
    batch, steps, size = definition.batch, definition.steps, definition.test_size
    x_test, y_test = x_test[:size], y_test[:size]
    model, loss = definition.build(), keras.losses.get(definition.loss)
    optimizer = optax.contrib.prodigy(optax.cosine_decay_schedule(1.0, steps))

    def forward(weights, others, x, y, training):
        outputs, others = model.stateless_call(weights, others, x, training=training)
        return loss(y[:, None] if y.ndim == 1 else y, outputs).mean(), others

    @jax.jit
    def step(weights, others, state, x, y):
        gradients, others = jax.grad(forward, has_aux=True)(weights, others, x, y, True)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), others, state

    losses = []
    for seed in range(definition.seeds):
        model.set_weights(initial_weights(problem, seed))
        weights = [variable.value for variable in model.trainable_variables]
        others = [variable.value for variable in model.non_trainable_variables]
        state = optimizer.init(weights)
        for row in batch_indices(len(x), batch, steps, seed):
            weights, others, state = step(weights, others, state, x[row], y[row])
        value = float(np.asarray(forward(weights, others, x_test, y_test, False)[0]))
        losses.append(value if math.isfinite(value) else math.inf)
    return {"losses": losses}
