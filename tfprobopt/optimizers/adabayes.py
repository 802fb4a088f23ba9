"""Aitchison's AdaBayes and its fixed-point variant."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfprobopt import arguments
from tfprobopt.filters.weights import FixedPointFilter, WeightFilter
from tfprobopt.ops.tensors import Tensors
from tfprobopt.optimizers import posterior
from tfprobopt.optimizers.base import StatisticalOptimizer
from tfprobopt.patches.private import trained_weights
from tfprobopt.training.variables import read


@keras.saving.register_keras_serializable(package="tfprobopt")
class AdaBayes(StatisticalOptimizer):
    """Steps each weight by its posterior variance times the momentum (Aitchison, 2020).

    It acts like SGD with momentum where gradients are small and like AdamW where they are large.
    It reads the batch size from each batch.

    Args:
        learning_rate: The rate in the AdamW limit; a number or a schedule.
        sgd_learning_rate: The rate in the SGD limit. It follows later changes of `learning_rate`
            in proportion; under a schedule it is the value at the schedule's peak.
        beta_1: Decay of the momentum.
        weight_decay: Decoupled, as in Keras's AdamW: each step shrinks the weights by
            `learning_rate * weight_decay`. The default gives the paper's 5e-5.
        **kwargs: Keras's common options, such as `clipnorm`.

    Examples:
        >>> optimizer = AdaBayes(weight_decay=0.01)
    """

    method: WeightFilter
    _kind = "adabayes"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        sgd_learning_rate: float = 0.1,
        beta_1: float = 0.9,
        weight_decay: float | None = 0.05,
        **kwargs: Any,
    ) -> None:
        learning_rate = arguments.rate(learning_rate)
        # A saved configuration has the ratio, which stays valid when a callback changes the rate.
        ratio = kwargs.pop("sgd_ratio", None) or (
            arguments.number("sgd_learning_rate", sgd_learning_rate) / _peak(learning_rate)
        )
        beta_1 = arguments.number("beta_1", beta_1, high=1, closed=True)
        kwargs.update(learning_rate=learning_rate, weight_decay=weight_decay)
        super().__init__(WeightFilter(ratio, beta_1), self._kind, **kwargs)
        self.sgd_ratio, self.beta_1 = ratio, beta_1

    def weight_posterior(self) -> list[Any]:
        """Returns the belief over the weights: a `tfp` `Normal` for each trainable weight."""

        def moments() -> tuple[Tensors, Tensors]:
            state, variances = self.state.read().method, []
            for spread in state.spreads:
                rate, size = (
                    tf.cast(v, spread.dtype) for v in (self.learning_rate, state.mean_size)
                )
                variances.append(self.method.rate(spread, state.steps, rate, size) / size)
            return read(trained_weights(self)), variances

        return posterior.normals(self, moments)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"sgd_ratio": self.sgd_ratio, "beta_1": self.beta_1}


@keras.saving.register_keras_serializable(package="tfprobopt")
class AdaBayesFP(AdaBayes):
    """`AdaBayes` with each variance at its fixed point, given Adam's mean squared gradient.

    Args:
        beta_2: Decay of the mean squared gradient.
        epsilon: Added to the mean square of the summed loss's gradient.
        *args: As for `AdaBayes`.
        **kwargs: As for `AdaBayes`.
    """

    _kind = "adabayes, fixed point"

    def __init__(
        self, *args: Any, beta_2: float = 0.999, epsilon: float = 1e-8, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.beta_2 = arguments.number("beta_2", beta_2, high=1, closed=True)
        self.epsilon = arguments.number("epsilon", epsilon, closed=True)
        self.method = FixedPointFilter(self.sgd_ratio, self.beta_1, self.beta_2, self.epsilon)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"beta_2": self.beta_2, "epsilon": self.epsilon}


def _peak(learning_rate: Any) -> float:
    if isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        steps = {
            0,
            *np.geomspace(1, 1e7, 200).astype(int),
            getattr(learning_rate, "warmup_steps", 0),
        }
        learning_rate = max(float(learning_rate(step)) for step in steps)
    elif callable(learning_rate):
        learning_rate = float(learning_rate())
    return arguments.number("learning_rate", learning_rate)
