"""The default criterion through one `fit`: how it begins, judges each epoch, and ends."""

import dataclasses
import functools
import math
import weakref
import zlib
from typing import Any

import keras
import numpy as np

from tfprobopt.stopping.criterion import Criterion, Judgement, State, add_prefix, select_prefix
from tfprobopt.stopping.holdout.estimator import Estimates, Estimator
from tfprobopt.stopping.holdout.evaluation import use_moving_averages
from tfprobopt.stopping.holdout.keys import check_groups
from tfprobopt.stopping.holdout.progress import Options, Progress, Values
from tfprobopt.stopping.holdout.shadow_estimator import ShadowEstimator, SingleEpochEstimator
from tfprobopt.stopping.result import Estimate, StoppingResult
from tfprobopt.training.fit_call import FitCall
from tfprobopt.training.variables import read, write

ESTIMATE_PREFIX = "estimated_test_"
# By model: the state that its latest fit ended with, and checksums of the weights that it left.
_FINISHED_RUNS = weakref.WeakKeyDictionary[keras.Model, tuple[State, list[int]]]()


class HoldoutCriterion(Criterion):
    """Keeps the epoch with the best estimate, from the validation data or else from a holdout.

    A fit of a model that is as the latest fit left it continues that run, as from a backup.
    """

    def __init__(
        self, model: keras.Model, fit: FitCall, options: Options, is_last_epoch: bool
    ) -> None:
        check_groups(options.groups, fit)
        self._model, self._fit, self._options = model, fit, options
        state, checksums = _FINISHED_RUNS.pop(model, ({}, []))
        if not state or checksums != _compute_checksums(model):
            state = {}
        elif model.train_function.remembered.pop(Progress, None) is not state:  # a new `compile`
            state = {name: value for name, value in state.items() if " state " not in name}
        self._is_last_epoch = is_last_epoch
        self._prefixes = [ESTIMATE_PREFIX] + ["val_"] * (fit.validation is None)
        self._load(state)
        # Each fit of a loop ends on one of its own epochs, until the run has stopped once.
        self._first_epoch = 0 if self._progress.has_stopped else self._progress.epoch + 1
        self._progress.has_stopped = self._is_resumed = False

    def set_state(self, state: State) -> None:
        if is_released := state["format"][0] < 4:
            from tfprobopt.stopping.holdout.migration import migrate_state

            state = migrate_state(state)
        self._load(state)
        self._first_epoch, self._is_resumed = 0, True
        # These have trained on the new holdout, so an epoch must beat them too.
        self._rivals = [read(self._model.weights)] if is_released else []
        self._is_comparable = not is_released and self._fit.validation is not None

    def _load(self, state: State) -> None:
        self._state, self._progress = state, Progress(*state.get("progress", ()))
        names = [f"best {index}" for index in range(len(self._model.weights))]
        self._best_weights = [state[name] for name in names if name in state]
        stored = select_prefix(state, "estimate")
        self._best_estimates = {name: Estimate(*map(float, pair)) for name, pair in stored.items()}
        self._is_comparable, self._rivals = not state, []

    @functools.cached_property
    def estimator(self) -> Estimator:
        state, self._state = self._state, {}
        if self._fit.validation is not None:
            return Estimator(self._model, self._fit)
        is_single = self._is_last_epoch and not state and self._options.groups is None
        kind = SingleEpochEstimator if is_single else ShadowEstimator
        return kind(self._model, self._fit, self._options, state)

    def batches(self, iterator: Any) -> Any:
        if self._progress.has_stopped:  # it was interrupted between its decision and its end
            self._model.stop_training = True
            return iterator
        return self.estimator.read_batches(iterator)

    def judge(self, epoch: int, logs: dict[str, Any]) -> Judgement:
        self._progress.epoch += 1
        if self._progress.has_stopped:
            undefined = {
                p + name: math.nan for p in self._prefixes for name in self._best_estimates
            }
            return Judgement(undefined, "the run had stopped before it was interrupted")
        if not (estimates := self.estimator.estimate(logs)).test:  # as under `validation_freq`
            return Judgement()
        if not self._is_comparable:
            self._evaluate_earlier_best()
        progress, values, reason = self._progress, self._to_values(estimates), None
        if epoch >= self._options.start_from_epoch:
            reason = progress.update(values, self._options, self.estimator.has_lagging_statistics())
        if progress.best_epoch == progress.epoch:
            with use_moving_averages(self._model):
                self._best_weights, self._best_estimates = read(self._model.weights), estimates.test
            self.estimator.keep_best()
        new_logs = {
            p + name: value for p in self._prefixes for name, (value, _) in estimates.test.items()
        }
        restores = self._best_weights and self._options.restore_best_weights
        new_logs["kept_epoch"] = 1.0 + (self._get_best_epoch(epoch) if restores else epoch)
        gap, scale = values.loss - values.training_loss, abs(values.training_loss)
        return Judgement(new_logs | {"eb_criterion": gap / scale if scale else math.inf}, reason)

    def _to_values(self, estimates: Estimates) -> Values:
        (test, training), monitor = estimates, self._options.monitor
        sign = self._options.get_sign(self._model, list(test))
        name, factor = ("loss", 1) if monitor != "loss" and "loss" in test else (monitor, sign)
        losses = factor * test[name].value, factor * float(np.mean(training.get(name, math.nan)))
        return Values(sign * test[monitor].value, *losses)

    def _evaluate_earlier_best(self) -> None:
        """An earlier fit's best epoch competes on this fit's terms, unless there are new rows."""
        progress, candidates = self._progress, [self._best_weights, *self._rivals]
        self._is_comparable, self._rivals = True, []
        if not self._best_weights or (self.estimator.has_new_data and not self._is_resumed):
            self._progress, self._first_epoch = Progress(epoch=1), 1
            self._best_weights, self._best_estimates = [], {}
            return
        results = self.estimator.estimate_best(candidates)
        values = min(map(self._to_values, results))
        if not math.isclose(values.monitored, progress.best, rel_tol=1e-6):
            progress.best, progress.reference_loss, progress.reference_training_loss = values
            self._best_estimates = results[0].test

    def _get_best_epoch(self, epoch: int) -> int:
        """Returns it as `fit` counts, where `epoch` is the latest."""
        return max(epoch - int(self._progress.epoch - self._progress.best_epoch), -1)

    def finish(self, epoch: int, result: StoppingResult) -> StoppingResult:
        model, progress = self._model, self._progress
        is_final = progress.has_stopped or progress.best_epoch >= self._first_epoch
        if self._best_weights and is_final and self._options.restore_best_weights:
            write(model.weights, self._best_weights)
            self.estimator.restore_best()
            progress.wait = 0 if progress.best_epoch < progress.epoch else progress.wait
        result = dataclasses.replace(
            result,
            criterion=result.criterion if self._fit.validation is None else "validation",
            best_epoch=self._get_best_epoch(epoch) if self._best_weights else epoch,
            estimates=self._best_estimates,
            holdout_indices=self.estimator.list_holdout_indices(),
        )
        progress.has_stopped = bool(
            progress.has_stopped or result.best_epoch < 0 == self._first_epoch
        )
        if isinstance(self.estimator, SingleEpochEstimator):  # no holdout can compare its estimate
            self._best_weights = []
        _FINISHED_RUNS[model] = (state := self.get_state()), _compute_checksums(model)
        model.train_function.remembered[Progress] = state
        return result

    def get_state(self) -> State:
        estimates = {name: np.array(estimate) for name, estimate in self._best_estimates.items()}
        state = self.estimator.get_state() | add_prefix(estimates, "estimate")
        state |= {f"best {index}": weight for index, weight in enumerate(self._best_weights)}
        return state | {"progress": np.array(dataclasses.astuple(self._progress), float)}


def _compute_checksums(model: keras.Model) -> list[int]:
    return [zlib.crc32(np.asarray(weight).tobytes()) for weight in model.weights]
