"""Early stopping for each weight on its own, around another optimizer."""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt import arguments
from tfprobopt.method import Report, follow_write
from tfprobopt.moments import RATIO_PROBES, Measurement, Needs
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.tensors import Tensors, select
from tfprobopt.optimizers.base import StatisticalOptimizer
from tfprobopt.optimizers.kfhess import KFHess
from tfprobopt.patches.private import trained_weights
from tfprobopt.stopping.elementwise import ElementwiseCriterion
from tfprobopt.training.variables import read, undone_unless, write

# These act before the criterion or after the freezing, so the wrapper takes them over.
_ADOPTED = {
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
}


@keras.saving.register_keras_serializable(package="tfprobopt")
class ElementwiseEB(StatisticalOptimizer):
    """Freezes each weight while its gradient is no more than noise (Mahsereci, Eq. 101).

    A frozen weight does not move, whatever momentum or weight decay `optimizer` has. `fit` logs
    `frozen_fraction`.

    Args:
        optimizer: The optimizer that takes the steps. Options such as `weight_decay` go there.
        greedy: Never thaw a weight (§6.3.6). Nothing freezes in the first `1 / (1 - smoothing)`
            steps then, while the criterion rests on few batches.
        smoothing: Decay of each weight's running criterion.
        name: The optimizer's name.

    Examples:
        >>> optimizer = ElementwiseEB(keras.optimizers.SGD(0.05, momentum=0.9))
    """

    method: ElementwiseCriterion
    probes = RATIO_PROBES

    def __init__(
        self, optimizer: Any, greedy: bool = False, smoothing: float = 0.99, name: str | None = None
    ) -> None:
        inner = _checked(optimizer)
        layout = f"elementwise, {getattr(inner, 'layout', type(inner).__name__)}"
        method = ElementwiseCriterion(
            arguments.number("smoothing", smoothing, high=1, closed=True),
            arguments.one_of("greedy", greedy, [True, False]),
        )
        adopted = {option: getattr(inner, option) for option in _ADOPTED}
        super().__init__(method, layout, learning_rate=0.0, name=name, **adopted)
        self.greedy, self.smoothing = method.greedy, method.smoothing
        # Out of sight of Keras's saving, which would load it apart and skip what does not match.
        self._hidden = types.SimpleNamespace(optimizer=_hide_adopted_options(inner), given=inner)
        self._wraps_ours = isinstance(inner, StatisticalOptimizer)

    def wrapped(self) -> Any:
        return self._hidden.optimizer

    @property
    def needs(self) -> Needs:
        return self.method.needs | getattr(self.wrapped(), "needs", Needs.NOTHING)

    @property
    def variables(self) -> list[Any]:
        own = super().variables
        return own + self.wrapped().variables if self.built else own

    def _build_variables(self, variables: Sequence[Any]) -> None:
        super()._build_variables(variables)
        if not self.wrapped().built:
            self.wrapped().build(list(variables))

    def named_variables(self) -> dict[str, Any]:
        return super().named_variables() | (_by_name(self.wrapped()) if self.built else {})

    def initial_values(self) -> dict[str, Any]:
        fresh = type(self._hidden.given).from_config(self.wrapped().get_config())
        fresh.build(trained_weights(self))
        return {name: variable.numpy() for name, variable in _by_name(fresh).items()}

    def propose(self, weights: Tensors) -> Tensors:
        return self.wrapped().propose(weights) if self._wraps_ours else weights

    def _move(self, state: Any, weights: Tensors, measurement: Measurement) -> tuple[Any, Report]:
        after, frozen, masked, finite, fraction = self.method.freeze(state, measurement)
        variables = trained_weights(self)
        if self._wraps_ours:
            report = self.wrapped().update(weights, measurement._replace(applied=masked))
        else:
            report = Report(finite, finite & measurement.ready)
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            trained = zip(masked, variables, measurement.has_gradient)
            pairs = [
                (g / replicas, weight) for g, weight, has in trained if has and weight.trainable
            ]
            with undone_unless(report.kept, [*variables, *self.wrapped().variables]):
                self.wrapped().apply_gradients(pairs)
        points = weights, measurement.point, measurement.written
        write(variables, _hold(frozen, report.kept, points, read(variables)))
        logs = {**report.logs, "frozen_fraction": fraction}
        return select(report.kept & finite, after, state), report._replace(logs=logs)

    @property
    def learning_rate(self) -> Any:
        return self.wrapped().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.wrapped().learning_rate = value

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.wrapped().exclude_from_weight_decay(var_list, var_names)

    def check_callback(self, callback: keras.callbacks.Callback) -> None:
        if self._wraps_ours:
            self.wrapped().check_callback(callback)

    def _check(self, non_finite_limit: float, single_limit: float) -> bool:
        if self._wraps_ours:  # for its method's own faults
            self.wrapped()._check(math.inf, math.inf)
        return super()._check(non_finite_limit, single_limit)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        if not self._wraps_ours:
            self.wrapped().finalize_variable_values(var_list)
        super().finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        inner = keras.optimizers.serialize(self._hidden.given)
        inner["config"].update({option: getattr(self, option) for option in _ADOPTED})
        return {
            "optimizer": inner,
            "greedy": self.greedy,
            "smoothing": self.smoothing,
            "name": self.name,
        }


def _checked(optimizer: Any) -> keras.optimizers.Optimizer:
    inner = keras.optimizers.get(optimizer) if isinstance(optimizer, (str, dict)) else optimizer
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise ValueError(
            f"`optimizer` must be a Keras optimizer. Received: optimizer={optimizer!r}"
        )
    if isinstance(inner, (keras.optimizers.LossScaleOptimizer, ElementwiseEB)):
        raise ValueError(
            f"`optimizer` cannot be a {type(inner).__name__}. Wrap the optimizer inside it."
        )
    if isinstance(inner, KFHess) and inner.full_batch:
        raise ValueError(
            "`optimizer` cannot be a full-batch KFHess, which needs the exact gradient."
        )
    return inner


def _hide_adopted_options(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns a view that shares every attribute of `optimizer`, but has those options off."""
    # A property of the class takes precedence over an attribute of the instance.
    defaults = {name: property(functools.partial(_get_default, name)) for name in _ADOPTED}
    view: Any = object.__new__(type(type(optimizer).__name__, (type(optimizer),), defaults))
    object.__setattr__(view, "__dict__", vars(optimizer))
    return view


def _get_default(option: str, _: Any) -> Any:
    return _ADOPTED[option]


def _by_name(inner: Any) -> dict[str, Any]:
    ours = isinstance(inner, StatisticalOptimizer)
    variables = inner.named_variables().items() if ours else enumerate(inner.variables)
    return {f"inner.{name}": variable for name, variable in variables}


@compiled
def _hold(frozen: Tensors, kept: tf.Tensor, points: tuple[Tensors, ...], moved: Tensors) -> Tensors:
    """Only its own layer may change a frozen weight."""
    followed = list(map(tf.where, frozen, map(follow_write, *points), moved))
    return select(kept, followed, points[0])
