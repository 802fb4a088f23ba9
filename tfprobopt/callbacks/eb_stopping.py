"""Early stopping with no validation set."""

import dataclasses
import re
import warnings
from typing import Any

import keras
import tensorflow as tf

from tfprobopt import arguments
from tfprobopt.callbacks.backup import find_backup
from tfprobopt.patches.private import resolve_monitor_mode
from tfprobopt.stopping.criterion import Criterion, Judgement, UnsupportedDataError
from tfprobopt.stopping.evidence import EpochCriterion, EpochSums, MinibatchCriterion, Smoother
from tfprobopt.stopping.holdout.criterion import ESTIMATE_PREFIX, HoldoutCriterion
from tfprobopt.stopping.holdout.progress import Options
from tfprobopt.stopping.result import StoppingResult
from tfprobopt.training.fit_call import FitCall, inspect_fit_call
from tfprobopt.training.hooks import ObservingCallback
from tfprobopt.training.observer import Observer

_DEFAULT = "holdout"


class EBStopping(ObservingCallback):
    """Stops training before the model overfits, and restores the weights of its best epoch.

    The model trains on all the data, exactly as it would without the callback, under any optimizer.

    Args:
        criterion: `"holdout"` monitors the validation data of `fit`. Without any, it trains a
            second copy of the model without a third of the rows, and logs that copy's results on
            them as `val_<name>`. `"epoch"` stops when the gradient of a whole epoch is no more than
            noise. `"minibatch"` is the thesis's rule on each batch, which suits full-batch
            training. The default is `"holdout"`, or with a warning `"epoch"` where no holdout can
            be trusted.
        monitor: `"loss"`, or the name of a compiled metric. A prefix `val_` or `estimated_test_`
            makes no difference. This and the next five require `"holdout"`.
        min_delta: The least change that counts as an improvement.
        patience: Number of epochs without one after which to stop. By default that is short if the
            model overfits, and long on a plateau.
        mode: `"min"` or `"max"`, whichever is better. `"auto"` asks the metric.
        restore_best_weights: If False, the model keeps the weights of the last epoch.
        groups: An id for each row of the arrays given to `fit`, or a function from a batch, such as
            `(x, y)`, to its rows' ids. Rows with one id are all held out, or none of them is.
        smoothing: Decay of the running mean for `"minibatch"`; 0.999.
        start_from_epoch: Number of epochs to wait before stopping or keeping weights.
        verbose: 1 to print `result` when `fit` ends.

    Attributes:
        result: The `StoppingResult` of the latest `fit`, or None before one has ended.
        stopped_epoch: The epoch, counted from 0, after which training stopped; 0 if it did not.
        best_epoch: That of `result`.

    Raises:
        ValueError: For an invalid argument. `fit` raises it too, if no holdout can be trusted and
            an argument requires one.

    Examples:
        >>> stopping = EBStopping(verbose=1)  # model.fit(x, y, epochs=100, callbacks=[stopping])
        >>> stopping = EBStopping(monitor="accuracy", groups=lambda batch: batch[0]["patient"])
    """

    quiet_logs = (ESTIMATE_PREFIX,)  # they repeat the `val_` logs

    def __init__(
        self,
        criterion: str | None = None,
        *,
        monitor: str = "loss",
        min_delta: float = 0.0,
        patience: int | None = None,
        mode: str = "auto",
        restore_best_weights: bool | None = None,
        groups: Any = None,
        smoothing: float | None = None,
        start_from_epoch: int = 0,
        verbose: int = 0,
    ) -> None:
        super().__init__()
        choices = [_DEFAULT, "epoch", "minibatch"]
        self.criterion = arguments.one_of(
            "criterion", _DEFAULT if criterion is None else criterion, choices
        )
        if not isinstance(monitor, str):
            raise ValueError(f"`monitor` must be a metric's name. Received: monitor={monitor!r}")
        is_default = self.criterion == _DEFAULT
        restores = is_default if restore_best_weights is None else restore_best_weights
        self._options = Options(
            re.sub("^(val|estimated_test)_", "", monitor),
            abs(arguments.number("min_delta", min_delta, low=-float("inf"))),
            None if patience is None else arguments.integer("patience", patience, 0),
            arguments.one_of("mode", mode, ["auto", "min", "max"]),
            arguments.one_of("restore_best_weights", restores, [True, False]),
        )
        last = Options(restore_best_weights=False)  # as the thesis's criteria do
        given = [
            name for name, value in vars(self._options).items() if value != getattr(last, name)
        ]
        for name in [] if is_default else given + ["groups"] * (groups is not None):
            raise ValueError(
                f'`{name}` requires `criterion="{_DEFAULT}"`. Received: criterion={criterion!r}'
            )
        self._groups = groups
        self._may_fall_back = criterion is groups is None and self._options in (Options(), last)
        if smoothing is not None and criterion != "minibatch":
            raise ValueError(
                f'`smoothing` requires `criterion="minibatch"`. Received: criterion={criterion!r}'
            )
        smoothing = 0.999 if smoothing is None else smoothing
        self.smoothing = arguments.number("smoothing", smoothing, high=1, closed=True)
        self.start_from_epoch = arguments.integer("start_from_epoch", start_from_epoch, 0)
        self.verbose = arguments.one_of("verbose", verbose, [0, 1, 2, False, True])
        self.stopped_epoch = self.best_epoch = 0
        self.result: StoppingResult | None = None
        self._active: Criterion | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._stoppers = [c for c in self.other_callbacks if isinstance(c, EBStopping)]
        if sum(callback.criterion == _DEFAULT for callback in self._stoppers) > 1:
            raise ValueError(
                f'Only one `EBStopping` of a `fit` can use "{_DEFAULT}". Remove the others.'
            )
        self.stopped_epoch = self.best_epoch = self._ended_epoch_count = 0
        self.result = self._active = None
        self._reason: str | None = None
        self._fit_call = inspect_fit_call()
        self._epoch = (self.params or {}).get(
            "epochs", 0
        ) - 1  # a resumed fit may have no epoch left

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_test_begin(self, logs: Any = None) -> None:
        if isinstance(self._active, HoldoutCriterion):
            self._active.estimator.validation_logs.clear()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if isinstance(self._active, HoldoutCriterion):
            self._active.estimator.validation_logs.append(logs)

    def batches(self, iterator: Any) -> Any:
        try:
            return (self._active or self._begin(self._select_criterion())).batches(iterator)
        except UnsupportedDataError as error:
            self._fall_back(error)
            return iterator

    def observer(self) -> Observer | None:
        return self._active.observer if self._active else None

    def _select_criterion(self) -> str:
        """A resumed run goes on under the criterion that it had."""
        backup = find_backup(self.other_callbacks, "eb_stopping_epoch")
        fell_back = self._may_fall_back and len(self._stoppers) == 1 and backup and backup.exists()
        return "epoch" if fell_back else self.criterion

    def _fall_back(self, error: UnsupportedDataError) -> None:
        cause = f'The criterion "{_DEFAULT}" cannot judge {error}.'
        if not self._may_fall_back:
            raise ValueError(
                f'{cause} Pass `validation_data` to `fit`, or use `EBStopping("epoch")`.'
            ) from error
        warnings.warn(
            f'{cause} Using "epoch", which keeps the last weights. `validation_data` would stop '
            "more reliably.",
            stacklevel=2,
        )
        self._begin("epoch")

    def _begin(self, name: str) -> Criterion:
        self._name, reused = name, self.model.train_function.reused
        if name == _DEFAULT:
            is_last_epoch = self._epoch + 1 == self.params.get("epochs")
            options = dataclasses.replace(
                self._options, start_from_epoch=self.start_from_epoch, groups=self._groups
            )
            self._active = HoldoutCriterion(self.model, self._fit_call, options, is_last_epoch)
        elif name == "epoch":
            observer = reused(EpochSums(self.params.get("steps")))
            self._active = EpochCriterion(observer, self._ended_epoch_count)
        else:
            self._active = MinibatchCriterion(reused(Smoother(self.smoothing)))
        self._backup = find_backup(self.other_callbacks, f"eb_stopping_{name}")
        if state := self._load_backup():
            self._active.set_state(state)
            self._protect_checkpoints(state)
        return self._active

    def _protect_checkpoints(self, state: dict[str, Any]) -> None:
        """A resumed `ModelCheckpoint` has lost its best value, and would overwrite its file."""
        name = self._options.monitor
        for callback in self.other_callbacks if f"estimate {name}" in state else ():
            if (
                isinstance(callback, keras.callbacks.ModelCheckpoint)
                and callback.monitor in (f"val_{name}", ESTIMATE_PREFIX + name)
                and callback.best is None
                and tf.io.gfile.exists(str(callback.filepath))
            ):
                callback.best = float(state[f"estimate {name}"][0])

    def _load_backup(self) -> dict[str, Any] | None:
        if self._backup is None:
            return None
        state = self._backup.load(self._epoch)
        if state is None and self._name == _DEFAULT:  # the name under versions 2 and 3
            released = find_backup(self.other_callbacks, "eb_stopping_leave_one_out")
            return released.load(self._epoch) if released else None
        return state

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._active is None:
            return
        self.attach()
        self._ended_epoch_count += 1
        try:
            judgement = self._active.judge(epoch, logs)
        except UnsupportedDataError as error:
            self._fall_back(error)
            judgement = Judgement({"eb_criterion": float("nan")})
        logs.update(judgement.logs)
        if self._name != self.criterion:  # it supersedes what the holdout has logged
            logs["kept_epoch"] = epoch + 1.0
        for callback in self.other_callbacks if "kept_epoch" in logs else ():
            resolve_monitor_mode(callback, ESTIMATE_PREFIX)
        if self._backup:
            self._backup.save(epoch + 1, self._active.get_state())
        if judgement.reason and epoch >= self.start_from_epoch:
            self.stopped_epoch, self._reason = epoch, judgement.reason
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        has_backup = find_backup(self.other_callbacks, "") is not None
        if self._active is None and has_backup:  # the interrupt came after the last epoch
            self.attach()
            self._begin(self._select_criterion())
        criterion, self._active, self._fit_call = self._active, None, FitCall()
        if criterion is not None:
            self.attach()
            stopped_epoch = self.stopped_epoch if self._reason else None
            result = StoppingResult(self._name, self._epoch, stopped_epoch, self._reason)
            self.result = criterion.finish(self._epoch, result)
            self.best_epoch = self.result.best_epoch
            if self.verbose:
                print(self.result)
        super().on_train_end(logs)
