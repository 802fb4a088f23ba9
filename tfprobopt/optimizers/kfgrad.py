"""Gradient descent on a Kalman-filtered gradient."""

from typing import Any

import keras

from tfprobopt import arguments
from tfprobopt.filters.gradient import FilteredDescent
from tfprobopt.ops.tensors import Tensors
from tfprobopt.optimizers import posterior
from tfprobopt.optimizers.base import StatisticalOptimizer


@keras.saving.register_keras_serializable(package="tfprobopt")
class KFGrad(StatisticalOptimizer):
    """Like SGD with momentum, but a Kalman filter sets the momentum (Mahsereci, ch. 8).

    The filter weighs each batch's gradient y by its measured noise, m += gain·(y - m), and the
    weights move by -learning_rate·m. `fit` logs the mean gain as `kalman_gain`.

    Args:
        learning_rate: A number or a schedule. It corresponds to plain SGD's, or to ten times
            that of SGD with momentum 0.9.
        covariance: `"scalar"` for one gain for all weights (Algorithm 6), or `"diagonal"` for one
            each (Algorithm 5).
        **kwargs: Keras's common options, such as `weight_decay` and `clipnorm`.

    Examples:
        >>> optimizer = KFGrad(0.1, covariance="diagonal")
    """

    def __init__(
        self, learning_rate: Any = 0.01, covariance: str = "scalar", **kwargs: Any
    ) -> None:
        covariance = arguments.one_of("covariance", covariance, ["scalar", "diagonal"])
        method, rate = FilteredDescent(covariance == "scalar"), arguments.rate(learning_rate)
        super().__init__(method, f"kfgrad, {covariance}", learning_rate=rate, **kwargs)
        self.covariance = covariance

    def gradient_posterior(self) -> list[Any]:
        """Returns the belief over the latest true gradient: a `tfp` `Normal` for each weight."""

        def moments() -> tuple[Tensors, Tensors]:
            mean, variance, *_ = self.state.read().method.belief
            return mean, variance * len(mean) if self.covariance == "scalar" else variance

        return posterior.normals(self, moments)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"covariance": self.covariance}
