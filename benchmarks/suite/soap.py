"""pytorch_optimizer's SOAP, on the gradients of the same Keras models."""

from typing import Any

import keras
import numpy as np
import pytorch_optimizer
import tensorflow as tf
import torch

from tfprobopt.linesearch.directions.sides import side_of
from tfprobopt.patches.private import owners

WIDEST = 1024  # of the sides that it rotates; all but a vocabulary's fit


class SOAP(keras.optimizers.Optimizer):
    """It sees each weight as the same matrix as ours does."""

    def build(self, variables: list) -> None:
        super().build(variables)
        sides = map(side_of, variables, owners(variables))
        self._shapes = tuple(tuple(side) for side in sides)

    def _backend_update_step(self, grads: list, weights: list, learning_rate: Any) -> None:
        tensors = map(tf.convert_to_tensor, [*weights, *grads])
        matrices = list(map(tf.reshape, tensors, map(list, self._shapes * 2)))
        arguments = [self.iterations, learning_rate, *matrices]
        moved = tf.numpy_function(self._step, arguments, [tf.float32] * len(weights))
        for weight, value in zip(weights, moved):
            weight.assign(tf.reshape(value, weight.shape))

    def _step(self, count: np.ndarray, rate: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        tensors, half = [torch.tensor(array).squeeze() for array in arrays], len(arrays) // 2
        if count == 0:
            weights = list(map(torch.atleast_1d, tensors[:half]))
            self._library = pytorch_optimizer.SOAP(weights, max_precondition_dim=WIDEST)
        (group,) = self._library.param_groups
        group["lr"] = float(rate)
        for weight, gradient in zip(group["params"], tensors[half:]):
            weight.grad = gradient.reshape(weight.shape).nan_to_num(0, 0, 0)
        self._library.step()
        return [weight.numpy().copy() for weight in group["params"]]
