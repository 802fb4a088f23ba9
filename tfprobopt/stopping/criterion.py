"""What `EBStopping` asks of a criterion."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfprobopt.stopping.result import StoppingResult
from tfprobopt.training.observer import Observer

type State = dict[str, Any]  # arrays or tensors, by name


class UnsupportedDataError(Exception):
    """No holdout can be trusted. The message names the kind of data, after "cannot judge"."""


class Judgement(NamedTuple):
    """The logs to add at the end of an epoch, and the reason to stop if there is one."""

    logs: Mapping[str, float] = {}
    reason: str | None = None


class Criterion:
    """By default a criterion does not look at the batches, and keeps the last weights."""

    observer: Observer | None = None

    def batches(self, iterator: Any) -> Any:
        """Returns `iterator`, or the very batches that it has read from it for the next call."""
        return iterator

    def judge(self, epoch: int, logs: dict[str, Any]) -> Judgement:
        raise NotImplementedError

    def finish(self, epoch: int, result: StoppingResult) -> StoppingResult:
        """Leaves the model on the weights to keep, and completes `result`."""
        return result

    def get_state(self) -> State:
        raise NotImplementedError

    def set_state(self, state: State) -> None:
        """Runs before the first step."""
        raise NotImplementedError


def add_prefix(state: State, prefix: str) -> State:
    return {f"{prefix} {name}": value for name, value in state.items()}


def select_prefix(state: State, prefix: str) -> State:
    start = f"{prefix} "
    return {name.removeprefix(start): v for name, v in state.items() if name.startswith(start)}
