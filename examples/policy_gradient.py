"""REINFORCE in a hand-written loop. An episode is the batch, so its length varies.

The agent steers a point towards the origin against a random drift.
"""

import keras
import numpy as np
import tensorflow as tf

import tfprobopt

PUSHES, DISCOUNT = [-0.2, 0.0, 0.2], 0.7
generator = np.random.default_rng(0)
policy = keras.Sequential(
    [keras.Input((1,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(len(PUSHES))]
)
optimizer = tfprobopt.ProbLineSearchSOAP()


@tf.function
def sample_action(state: tf.Tensor) -> tf.Tensor:
    return tf.random.categorical(policy(state[None]), 1, tf.int32)[0, 0]


def run_episode() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the states, the actions and the rewards."""
    state, transitions = generator.uniform(-1, 1, 1), []
    for _ in range(generator.integers(20, 40)):
        action = int(sample_action(np.float32(state)))
        next_state = np.clip(state + PUSHES[action] + generator.normal(0, 0.1), -2, 2)
        transitions.append((state, action, abs(state[0]) - abs(next_state[0])))
        state = next_state
    states, actions, rewards = zip(*transitions)
    return np.float32(states), np.int32(actions), np.float32(rewards)


def compute_advantages(rewards: np.ndarray) -> np.ndarray:
    returns = [rewards[i:] @ DISCOUNT ** np.arange(len(rewards) - i) for i in range(len(rewards))]
    return np.float32(returns - np.mean(returns))


# One trace serves every length.
@tf.function(
    input_signature=[
        tf.TensorSpec([None, 1]),
        tf.TensorSpec([None], tf.int32),
        tf.TensorSpec([None]),
    ]
)
def train_step(states: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor) -> None:
    with tfprobopt.training_step(policy, (states, actions, advantages), optimizer):
        with tf.GradientTape() as tape:
            surprises = tf.nn.sparse_softmax_cross_entropy_with_logits(actions, policy(states))
            loss = tf.reduce_mean(advantages * surprises)
        optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)


distances = []
for _ in range(300):
    states, actions, rewards = run_episode()
    train_step(states, actions, compute_advantages(rewards))
    distances.append(np.mean(np.abs(states)))
optimizer.check_progress()
print(
    f"Mean distance: {np.mean(distances[:10]):.2f} at first, {np.mean(distances[-50:]):.2f} at last"
)
