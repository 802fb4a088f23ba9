"""What a callback computes inside the training step."""

from typing import Any

from tfprobopt.method import Report
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.tensors import zeros_like
from tfprobopt.training.state import StateVariables


class Observer:
    """The step creates `state` when it first runs, and keeps it up to date.

    It may serve the model's next `fit` too, so it holds nothing of one but that state.
    """

    needs: Needs
    probes = 1  # of the fallback
    state: StateVariables | None = None

    @property
    def settings(self) -> tuple:
        """Observers of one model with equal settings compute the same."""
        return type(self), self.probes

    def clear(self) -> None:
        if self.state is not None:
            self.state.write(zeros_like(self.state.read()))

    def init(self, weights: list[Any], measurement: Measurement) -> Any:
        """Returns the first state, eagerly. Of the measurement it may use the structure alone."""
        raise NotImplementedError

    def update(self, state: Any, measurement: Measurement, report: Report) -> Any:
        """Returns the next state, which leaves the batch out unless `report.kept`."""
        raise NotImplementedError
