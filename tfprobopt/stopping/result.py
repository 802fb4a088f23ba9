"""What `EBStopping` found in a `fit`."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """An estimate of a test loss or metric.

    Attributes:
        value: The mean over the evaluated rows.
        standard_error: From the spread between the evaluated batches; NaN if there is only one.
    """

    value: float
    standard_error: float


@dataclasses.dataclass(frozen=True)
class StoppingResult:
    """The outcome of a `fit` under `EBStopping`. `print` gives it in one line.

    Attributes:
        criterion: What decided: `"holdout"`, `"validation"`, `"epoch"` or `"minibatch"`.
        best_epoch: Counted from 0, as `fit` counts. It is the last epoch under the evidence
            criteria, and -1 if an earlier `fit` on the same data had the best.
        stopped_epoch: The epoch after which training stopped, or None if it did not.
        reason: Why it stopped, or None.
        estimates: An `Estimate` of the test loss and of each metric at `best_epoch`, by name.
        holdout_indices: The rows that a shadow did not train on. They index the arrays given to
            `fit`, or else the rows in the order of its first epoch.
    """

    criterion: str
    best_epoch: int
    stopped_epoch: int | None = None
    reason: str | None = None
    estimates: Mapping[str, Estimate] = dataclasses.field(default_factory=dict)
    holdout_indices: np.ndarray = dataclasses.field(
        default_factory=lambda: np.zeros(0, int), repr=False, compare=False
    )

    def __str__(self) -> str:
        line = (
            f"Best epoch: {self.best_epoch + 1 if self.best_epoch >= 0 else 'from an earlier fit'}"
        )
        if self.stopped_epoch is not None:
            line = f"Epoch {self.stopped_epoch + 1}: early stopping: {self.reason}. {line}"
        figures = [
            f"{name} {value:.4g} ± {error:.2g}" for name, (value, error) in self.estimates.items()
        ]
        source = (
            f"{len(self.holdout_indices):,} held-out rows"
            if len(self.holdout_indices)
            else "the last batches"
        )
        source = "the validation data" if self.criterion == "validation" else source
        return f"{line}, with {', '.join(figures)} on {source}." if figures else f"{line}."
