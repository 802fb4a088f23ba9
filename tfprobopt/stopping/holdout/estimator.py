"""Sources of each epoch's estimates. The base class is the simplest: the validation data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from tfprobopt.patches.private import sublayers
from tfprobopt.stopping.criterion import State
from tfprobopt.stopping.holdout.evaluation import compute_estimates, to_samples
from tfprobopt.stopping.result import Estimate
from tfprobopt.training.fit_call import FitCall
from tfprobopt.training.optimizer import method_optimizers
from tfprobopt.training.variables import restored, write


class Estimates(NamedTuple):
    test: dict[str, Estimate]
    training: Mapping[str, float] = {}  # the same on training rows


class Estimator:
    """Takes the estimates from the validation that `fit` runs, at no cost."""

    has_new_data = False  # since the fit that this one continues

    def __init__(self, model: keras.Model, fit: FitCall) -> None:
        self._model, self._fit = model, fit
        self.validation_logs: list[dict[str, Any]] = []  # of each validation batch

    def read_batches(self, iterator: Any) -> Any:
        """Returns what the next call of the train function takes."""
        return iterator

    def estimate(self, logs: dict[str, Any]) -> Estimates:
        """Ends the epoch that has `logs`."""
        batch_logs, errors = self.validation_logs, {}
        if batch_logs:
            samples = to_samples(
                batch_logs, [1] * len(batch_logs), self._model.get_metrics_result()
            )
            errors = {name: error for name, (_, error) in compute_estimates([samples]).items()}
        values = {name[4:]: value for name, value in logs.items() if name.startswith("val_")}
        return Estimates(_to_estimates(values, errors), logs)

    def has_lagging_statistics(self) -> bool:
        """Whether 1% of a layer's first moving statistics remain, which looks like overfitting."""
        optimizer, kind = self._model.optimizer, keras.layers.BatchNormalization
        if optimizer is None or method_optimizers(optimizer):  # a search keeps them up to date
            return False
        layers = [one for one in sublayers(self._model) if isinstance(one, kind) and one.trainable]
        step_count = int(optimizer.iterations.numpy())
        return any(layer.momentum**step_count > 0.01 for layer in layers)

    def estimate_best(self, candidates: list[list[Any]]) -> list[Estimates]:
        """Evaluates the best epoch of an earlier fit, whose weights are the first candidate."""
        model = self._model
        with restored([*model.variables, *model.metrics_variables]):
            write(model.weights, candidates[0])
            results = model.evaluate(**self._fit.validation or {}, verbose=0, return_dict=True)
        return [Estimates(_to_estimates(results, {}))]

    def keep_best(self) -> None:
        """Runs when the latest epoch is the best so far."""

    def restore_best(self) -> None:
        """Runs when the model returns to that epoch."""

    def list_holdout_indices(self) -> np.ndarray:
        return np.zeros(0, int)

    def get_state(self) -> State:
        return {}


def _to_estimates(values: dict[str, Any], errors: dict[str, float]) -> dict[str, Estimate]:
    return {n: Estimate(float(np.mean(v)), errors.get(n, math.nan)) for n, v in values.items()}
