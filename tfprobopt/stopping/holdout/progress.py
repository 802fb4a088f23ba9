"""Which epoch is the best so far, and whether to wait for a better one."""

import dataclasses
import math
from typing import Any, NamedTuple

import keras

from tfprobopt.patches import private
from tfprobopt.stopping.holdout import constants


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `EBStopping`. All but `groups` are those of Keras's `EarlyStopping`."""

    monitor: str = "loss"
    min_delta: float = 0.0
    patience: int | None = None
    mode: str = "auto"
    restore_best_weights: bool = True
    start_from_epoch: int = 0
    groups: Any = dataclasses.field(default=None, compare=False)

    def get_sign(self, model: keras.Model, names: list[str]) -> int:
        """Returns -1 if a higher value of `monitor`, which must be in `names`, is better, or 1."""
        if (name := self.monitor) not in names:
            raise ValueError(
                f'EBStopping cannot monitor "{name}". Pass one of {names}, or add it to the '
                "`metrics` of `compile`."
            )
        if self.mode != "auto" or name == "loss" or name.endswith("_loss"):
            return -1 if self.mode == "max" else 1
        metrics = [inner for outer in model.metrics for inner in getattr(outer, "metrics", [outer])]
        # With several outputs, a log's name begins with its output's.
        named = [metric for metric in metrics if f"_{name}".endswith(f"_{metric.name}")]
        if not (named and (direction := private.direction(max(named, key=lambda m: len(m.name))))):
            raise ValueError(
                f'Keras does not say whether a higher "{name}" is better. Pass `mode="max"` or '
                '`mode="min"`.'
            )
        return -1 if direction == "up" else 1


class Values(NamedTuple):
    """Of one epoch. Lower is better."""

    monitored: float
    loss: float
    training_loss: float


@dataclasses.dataclass
class Progress:
    """Epochs count from 1, over all the fits that continue one another. Backups hold the fields."""

    epoch: float = 0
    best: float = math.inf
    best_epoch: float = 0
    # Of the latest epoch that counted as an improvement: its number, loss and training loss.
    reference_epoch: float = 0
    reference_loss: float = math.inf
    reference_training_loss: float = math.inf
    wait: float = 0
    has_stopped: float = False

    def update(self, values: Values, options: Options, may_lag: bool = False) -> str | None:
        """Takes the values of `epoch`, and returns the reason to stop if there is one.

        With `may_lag`, a rising loss is no sign of overfitting.
        """
        improves = values.monitored < self.best - options.min_delta
        if improves:
            self.best, self.best_epoch = values.monitored, self.epoch
        if options.patience is None:
            falls = values.loss + constants.MIN_IMPROVEMENT * abs(values.loss) < self.reference_loss
            improves = falls and (improves or options.monitor != "loss")
        self.wait += 1
        if improves:
            self.reference_epoch, self.wait = self.epoch, 0
            self.reference_loss, self.reference_training_loss = values.loss, values.training_loss
        self.has_stopped = bool(reason := self._get_stop_reason(values, options, may_lag))
        return reason

    def _get_stop_reason(
        self, values: Values, options: Options, may_lag: bool = False
    ) -> str | None:
        stalled = f"the estimated test {options.monitor} no longer improves"
        if options.patience is not None:
            return stalled if self.wait >= max(options.patience, 1) else None
        # On a plateau the two losses move together.
        rise, fall = (
            values.loss - self.reference_loss,
            self.reference_training_loss - values.training_loss,
        )
        threshold, wait = constants.CLEAR_CHANGE * abs(self.reference_loss), constants.PLATEAU_WAIT
        if overfits := not may_lag and fall > 0 and rise + fall > threshold:
            wait = constants.RISE_WAIT if rise > threshold else constants.OVERFIT_WAIT
        if self.wait < _count_epochs(wait, self.reference_epoch):
            return None
        metric_wait = _count_epochs(constants.METRIC_WAIT, self.best_epoch)
        if options.monitor != "loss" and self.epoch - self.best_epoch < metric_wait:
            return None
        return f"the model overfits, and {stalled}" if overfits else stalled


def _count_epochs(wait: tuple[float, float], earlier_epochs: float) -> float:
    minimum, fraction = wait
    return max(minimum, fraction * earlier_epochs)
