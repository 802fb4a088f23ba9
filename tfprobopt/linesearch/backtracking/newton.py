"""Full-batch KFhess (Mahsereci, ch. 9): a Wolfe search along the noise-free Newton direction."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.filters.hessian import Observation
from tfprobopt.filters.newton import NewtonFilter, Track
from tfprobopt.linesearch.backtracking import search
from tfprobopt.linesearch.backtracking.rules import NewtonRule
from tfprobopt.linesearch.directions.base import Direction, Inputs
from tfprobopt.method import Fault, Method, Rates, Report
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.tensors import Tensors, all_finite, flatten, unflatten, zero


@dataclasses.dataclass(frozen=True)
class NewtonDirection(Direction):
    filter: NewtonFilter

    def init(self, weights: Tensors) -> Track:
        return self.filter.init(flatten(weights))

    def update(self, slots: Track, inputs: Inputs) -> tuple[Tensors, Track]:
        moved = flatten(inputs.displacement())
        observation = Observation(flatten(inputs.gradients), moved, zero())
        track, direction = self.filter.observe(slots, observation)
        return unflatten(direction, inputs.gradients), track


class State(NamedTuple):
    search: search.State
    checksum: tf.Tensor  # of the first finite batch
    other_checksum: tf.Tensor  # of one that differed from it


@dataclasses.dataclass(frozen=True)
class FullBatchNewton(Method):
    """It takes no step on a batch other than its first."""

    filter: NewtonFilter
    has_rate = False
    needs = Needs.CHECKSUM

    @property
    def _search(self) -> search.BacktrackingSearch:
        return search.BacktrackingSearch(NewtonDirection(self.filter), NewtonRule())

    def init(self, weights: Tensors) -> State:
        return State(self._search.init(weights), zero(), zero())

    def propose(self, state: State, weights: Tensors, decays: list[float]) -> Tensors:
        return self._search.propose(state.search, weights, decays)

    def update(
        self, state: State, weights: Tensors, measurement: Measurement, rates: Rates
    ) -> tuple[Tensors, Any, Report]:
        if measurement.is_random:
            raise ValueError(
                "`KFHess(full_batch=True)` needs a noise-free loss, but this model draws random "
                "numbers in training, as dropout does. Use `full_batch=False` or another optimizer "
                "for that."
            )
        found, finite = measurement.checksum, all_finite([measurement.loss, measurement.gradients])
        first = tf.where((state.checksum == 0) & finite, found, state.checksum)
        other = tf.where((first != found) & finite, found, state.other_checksum)
        measurement = measurement._replace(ready=measurement.ready & (other == 0))
        weights, searched, report = self._search.update(state.search, weights, measurement, rates)
        return weights, State(searched, first, other), report

    def step_size(self, state: State) -> tf.Tensor:
        return self._search.step_size(state.search)

    def diagnose(self, state: State, weights: Tensors) -> Fault | None:
        if state.other_checksum == 0:
            return None
        error = ValueError(
            "`KFHess(full_batch=True)` needs the same examples in every step, but the batches "
            "differ. Pass `batch_size=len(x)`, and a new optimizer for new data. For "
            "mini-batches use `full_batch=False` or another optimizer."
        )
        return Fault(error, weights, State(state.search, zero(), zero()))
