"""What the package's optimizers share: checks of Keras's options, and of the learning rate."""

from typing import Any, NoReturn

import keras
import tensorflow as tf

from tfprobopt import arguments
from tfprobopt.method import Method
from tfprobopt.optimizers.saving import SavedOptimizer
from tfprobopt.training.hooks import attach_to_keras

_POSITIVE = {"clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"}
_SCHEDULERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


class StatisticalOptimizer(SavedOptimizer):
    def __init__(self, method: Method, layout: str, /, **kwargs: Any) -> None:
        attach_to_keras()
        kwargs = {name: arguments.convert_numpy_scalar(value) for name, value in kwargs.items()}
        given = {name: value for name, value in kwargs.items() if value is not None}
        for name in given.keys() & _POSITIVE:
            arguments.number(name, given[name])
        arguments.number("weight_decay", given.get("weight_decay", 0), closed=True)
        if (momentum := kwargs.get("ema_momentum", 1)) != 1:
            arguments.number("ema_momentum", momentum, high=1, closed=True)
        name = "gradient_accumulation_steps"
        arguments.integer(name, given.get(name, 2), 2)
        super().__init__(layout, **kwargs)
        self.method = method

    def build(self, variables: Any) -> None:
        if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables):
            raise ValueError(
                f"{type(self).__name__} cannot train float8 layers, whose scales are overwritten "
                "by their gradients. Use a mixed_bfloat16 policy, or one of Keras's optimizers."
            )
        super().build(variables)

    @property
    def learning_rate(self) -> Any:
        """For a search, the latest accepted step size, which cannot be set."""
        if self.method.has_rate:
            return keras.Optimizer.learning_rate.fget(self)
        if not self.built:
            return tf.constant(0.0)
        state = self.state.peek() if tf.executing_eagerly() else self.state.read()
        return tf.cast(self.method.step_size(state.method), tf.float32)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if not self.method.has_rate:
            self._refuse_rate("setting `learning_rate`")
        keras.Optimizer.learning_rate.fset(self, value)

    def check_callback(self, callback: keras.callbacks.Callback) -> None:
        if not self.method.has_rate and isinstance(callback, _SCHEDULERS):
            self._refuse_rate(f"the callback `{type(callback).__name__}`")

    def _refuse_rate(self, what: str) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} finds its own step size, so {what} can have no effect. "
            "Remove it, or use an optimizer with a learning rate."
        )

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {n: v for n, v in config.items() if self.method.has_rate or n != "learning_rate"}
