"""A quasi-Newton method whose Hessian estimate is a Kalman filter."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from tfprobopt import arguments
from tfprobopt.filters.newton import NewtonFilter, NoisyNewton
from tfprobopt.linesearch.backtracking.newton import FullBatchNewton
from tfprobopt.optimizers.base import StatisticalOptimizer

_MOST_DENSE_WEIGHTS = 2000
_CHANGE_THE_OBJECTIVE = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "gradient_accumulation_steps",
)


@keras.saving.register_keras_serializable(package="tfprobopt")
class KFHess(StatisticalOptimizer):
    """Takes Newton steps with a filtered Hessian (Mahsereci, ch. 9).

    Args:
        full_batch: `True` if every step sees all the data: the method is then noise-free, needs
            no learning rate, and logs `step_size` and `evaluations_per_search` of its Wolfe
            search. `False` for mini-batches, where it is experimental.
        filter: `"limited"`, linear in the number of weights; or, for up to 2,000 weights,
            `"dense"` (symmetric) or `"nonsymmetric"`.
        memory: How many vectors `"limited"` keeps; 5.
        learning_rate: For `full_batch=False`, the fraction of the Newton step to take; 0.3.
        **kwargs: Keras's common options. Weight decay, clipping and gradient accumulation need
            `full_batch=False`.

    Examples:
        >>> optimizer = KFHess(full_batch=True)  # model.fit(x, y, batch_size=len(x), epochs=100)
    """

    def __init__(
        self,
        *,
        full_batch: bool,
        filter: str = "limited",
        memory: int | None = None,
        learning_rate: Any = None,
        **kwargs: Any,
    ) -> None:
        full_batch = arguments.one_of("full_batch", full_batch, [True, False])
        filter = arguments.one_of("filter", filter, ["limited", "dense", "nonsymmetric"])
        if memory is not None and filter != "limited":
            raise ValueError('`memory` belongs to `filter="limited"`. Remove it.')
        if full_batch and learning_rate is not None:
            self._refuse_rate("a `learning_rate` with `full_batch=True`")
        for option in _CHANGE_THE_OBJECTIVE if full_batch else ():
            if kwargs.get(option):
                raise ValueError(
                    f"`{option}` would hide the exact gradient that `full_batch=True` needs. "
                    "Remove it; a regularizer can take the place of weight decay."
                )
        rate = arguments.rate(0.3 if learning_rate is None else learning_rate)
        memory = None if memory is None else arguments.integer("memory", memory, 2)
        size = memory or 5
        newton = NewtonFilter(filter, size, noisy=not full_batch)
        method = FullBatchNewton(newton) if full_batch else NoisyNewton(newton)
        layout = f"kfhess, {filter}, full batch {full_batch}"
        super().__init__(method, layout, learning_rate=rate, **kwargs)
        self.full_batch, self.filter, self.memory = full_batch, filter, memory

    def build(self, variables: Sequence[Any]) -> None:
        count = sum(math.prod(variable.shape) for variable in variables)
        if self.filter != "limited" and count > _MOST_DENSE_WEIGHTS:
            raise ValueError(
                f'`filter="{self.filter}"` takes cubic time and is for at most '
                f'{_MOST_DENSE_WEIGHTS} weights, but there are {count}. Use `filter="limited"`.'
            )
        super().build(variables)

    def get_config(self) -> dict[str, Any]:
        options = {"full_batch": self.full_batch, "filter": self.filter, "memory": self.memory}
        return super().get_config() | options
