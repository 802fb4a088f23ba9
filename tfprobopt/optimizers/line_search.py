"""The probabilistic line search as a Keras optimizer."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras

from tfprobopt import arguments
from tfprobopt.linesearch.backtracking.rules import PublishedRule
from tfprobopt.linesearch.backtracking.search import BacktrackingSearch
from tfprobopt.linesearch.default.constants import for_direction
from tfprobopt.linesearch.default.search import DefaultSearch
from tfprobopt.linesearch.directions import DIRECTIONS
from tfprobopt.optimizers.base import StatisticalOptimizer

_STEP_SIZES = {"initial_step_size", "max_step_size"}


@keras.saving.register_keras_serializable(package="tfprobopt")
class ProbLineSearch(StatisticalOptimizer):
    """Sizes each step with a probabilistic line search (Mahsereci, ch. 7).

    Each batch is one evaluation of the search. Between steps the model holds the weights to use,
    never a trial point. `fit` logs `step_size`, the latest accepted step, and
    `evaluations_per_search`, the mean so far.

    Args:
        direction: `"sgd"`, `"rmsprop"`, `"soap"`, or `"kfgrad"` for the filtered gradient of
            `KFGrad`.
        rule: `"default"`, which trains best, or `"published"`, the thesis's App. D with its
            misprints corrected.
        c1: Constant of the sufficient-decrease condition; 0.05. Only for `"published"`.
        c2: Constant of the curvature condition; 0.5. Only for `"published"`.
        cW: Wolfe probability above which a point is accepted; 0.3. Only for `"published"`.
        extrapolation: Factor from an accepted step to the next first trial; 1.3. Only for
            `"published"`.
        initial_step_size: The first trial step. Without it `"default"` starts short and triples
            the first steps, and `"published"` uses 1e-4.
        max_step_size: A cap, in the units of a learning rate. Under `"default"` it holds for the
            momentum's effective rate too. Training needs none.
        **kwargs: Keras's common options: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.
    """

    method: DefaultSearch | BacktrackingSearch

    def __init__(
        self,
        *unexpected: Any,
        direction: str = "rmsprop",
        rule: str = "default",
        c1: float | None = None,
        c2: float | None = None,
        cW: float | None = None,
        extrapolation: float | None = None,
        initial_step_size: float | None = None,
        max_step_size: float | None = None,
        **kwargs: Any,
    ) -> None:
        if unexpected or "learning_rate" in kwargs:
            self._refuse_rate("a `learning_rate` or any positional argument")
        options = {
            "c1": c1,
            "c2": c2,
            "cW": cW,
            "extrapolation": extrapolation,
            "initial_step_size": initial_step_size,
            "max_step_size": max_step_size,
        }
        given: dict[str, Any] = {
            name: arguments.number(name, v) for name, v in options.items() if v is not None
        }
        direction = arguments.one_of("direction", direction, DIRECTIONS)
        rule = arguments.one_of("rule", rule, ["default", "published"])
        along, default = DIRECTIONS[direction], rule == "default"
        if given.get("initial_step_size", 0) > given.get("max_step_size", math.inf):
            raise ValueError("`initial_step_size` must not exceed `max_step_size`. Lower it.")
        for option in given.keys() - _STEP_SIZES if default else ():
            raise ValueError(
                f'`{option}` belongs to `rule="published"`. Pass that, or remove `{option}`.'
            )
        method = (
            DefaultSearch(along, for_direction(along, **given))
            if default
            else BacktrackingSearch(along.as_published(), self._published_rule(given))
        )
        super().__init__(method, f"line search, {direction}, {rule}", learning_rate=0.0, **kwargs)
        self._options = {"direction": direction, "rule": rule} | given

    @staticmethod
    def _published_rule(given: dict[str, float]) -> PublishedRule:
        rule = PublishedRule(**given)
        arguments.number("c2", rule.c2, high=1)
        arguments.number("c1", rule.c1, high=rule.c2)
        arguments.number("cW", rule.cW, high=1)
        arguments.number("extrapolation", rule.extrapolation, low=1, closed=True)
        return rule

    def _build_variables(self, variables: Sequence[Any]) -> None:
        direction = self.method.direction.for_weights(variables)
        self.method = dataclasses.replace(self.method, direction=direction)
        super()._build_variables(variables)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dict(self._options)


@keras.saving.register_keras_serializable(package="tfprobopt")
class ProbLineSearchSGD(ProbLineSearch):
    """`ProbLineSearch` along the negative gradient. No argument is required.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile(optimizer=ProbLineSearchSGD(), loss="mse")
    """

    def __init__(self, *unexpected: Any, direction: str = "sgd", **kwargs: Any) -> None:
        arguments.one_of("direction", direction, ["sgd"])
        super().__init__(*unexpected, direction=direction, **kwargs)


@keras.saving.register_keras_serializable(package="tfprobopt")
class ProbLineSearchRMSprop(ProbLineSearch):
    """`ProbLineSearch` along RMSprop's direction. No argument is required.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile(optimizer=ProbLineSearchRMSprop(), loss="mse")
    """

    def __init__(self, *unexpected: Any, direction: str = "rmsprop", **kwargs: Any) -> None:
        arguments.one_of("direction", direction, ["rmsprop"])
        if not kwargs.get("name"):  # Keras would make it "rm_sprop"
            index = keras.backend.get_uid(name := "prob_line_search_rmsprop") - 1
            kwargs["name"] = f"{name}_{index}" if index else name
        super().__init__(*unexpected, direction=direction, **kwargs)


@keras.saving.register_keras_serializable(package="tfprobopt")
class ProbLineSearchSOAP(ProbLineSearch):
    """`ProbLineSearch` along RMSprop's direction in each matrix's eigenbasis, as in SOAP.

    No argument is required.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile(optimizer=ProbLineSearchSOAP(), loss="mse")
    """

    def __init__(self, *unexpected: Any, direction: str = "soap", **kwargs: Any) -> None:
        arguments.one_of("direction", direction, ["soap"])
        super().__init__(*unexpected, direction=direction, **kwargs)
