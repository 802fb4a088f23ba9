"""The loss and the metrics on some batches, with their standard errors."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfprobopt.moments.recording import batch_size
from tfprobopt.patches import private, temporary
from tfprobopt.patches.permanent import keras_train_function
from tfprobopt.stopping.result import Estimate
from tfprobopt.training.batches import as_batch, create_batch_mapper
from tfprobopt.training.dry_run import skip_updates
from tfprobopt.training.models import inline_train_step
from tfprobopt.training.optimizer import members
from tfprobopt.training.variables import restored, write

# By name, a row of the batches' values above a row of their sizes.
type Samples = dict[str, np.ndarray]
_SIZE, _LOSS = "batch size", "differentiated loss"


class Evaluation:
    """Runs `test_step`, or else `train_step` with no update: a VAE or a GAN may have only that.

    The caller restores the model's variables.
    """

    def __init__(self, model: keras.Model, uses_train_step: bool) -> None:
        self._model = model
        self._uses_train_step = uses_train_step
        self._map_batches = create_batch_mapper(model, keras_train_function(model, self._run_step))

    def __call__(self, batches: list[Any], drops_undefined: bool = False) -> Samples:
        """With `drops_undefined`, removes the batches whose loss is 0/0 or NaN, unless all are."""
        self._model.reset_metrics()
        logs = self._map_batches(batches)
        sizes = [int(log.pop(_SIZE)) for log in logs]
        samples = to_samples(logs, sizes, self._model.get_metrics_result())
        if drops_undefined and not _is_defined(samples):
            batches[:] = [batch for batch in batches if _is_defined(self([batch]))] or batches
            return self(batches)
        if _LOSS in samples:
            samples["loss"] = samples.pop(_LOSS)
        return samples

    def _run_step(self, data: Any) -> dict[str, Any]:
        model, data = self._model, as_batch(data)
        with temporary.without_penalties(model):
            if not self._uses_train_step:
                return {**model.test_step(data), _SIZE: batch_size(data)}
            with skip_updates(model, data) as updates, temporary.inference_mode(model):
                logs = {**inline_train_step(model)(data), _SIZE: batch_size(data)}
        # The sum of a GAN's two losses would mean nothing.
        return logs | {_LOSS: updates[0].loss} if len(updates) == 1 else logs


def _is_defined(samples: Samples) -> bool:
    return all(np.isfinite(v).all() for name, v in samples.items() if name.endswith("loss"))


def select_evaluation(model: keras.Model, batch: Any, monitor: str) -> tuple[Evaluation, list[str]]:
    """Returns one that yields `monitor` for the training `batch` if any does, and its names."""

    def try_evaluation(uses_train_step: bool) -> tuple[Evaluation, list[str]]:
        new, key = Evaluation(model, uses_train_step), (Evaluation, uses_train_step)
        evaluation = model.train_function.remembered.setdefault(key, new)
        return evaluation, list(evaluation([batch]))

    has_own_train_step, has_own_test_step = (
        getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)
        for name in ("train_step", "test_step")
    )
    if has_own_test_step or not has_own_train_step:
        with contextlib.suppress(Exception):  # it may expect batches of another structure
            if monitor in (selected := try_evaluation(False))[1]:
                return selected
    return try_evaluation(True)


def to_samples(logs: Sequence[Mapping], sizes: Sequence[int], metric_results: Mapping) -> Samples:
    """The log of a metric is over all the batches so far, and yields its differences.

    Their weighted mean is the metric's result, also for one such as AUC that is no mean.
    """
    samples = {}
    for name in sorted(logs[0]):
        values = np.array([np.asarray(log[name], float).mean() for log in logs])
        if result := np.mean(metric_results.get(name, 0)):  # else the step does not update it
            totals = np.r_[np.nan_to_num(values[:-1], posinf=0), result] * np.cumsum(sizes)
            values = np.diff(totals, prepend=0) / sizes
        samples[name] = np.array([values, sizes])
    return samples


def compute_estimates(folds: Sequence[Samples]) -> dict[str, Estimate]:
    """Returns the mean over the batches of all `folds`, and its standard error."""
    estimates = {}
    for name in folds[0]:
        values, sizes = np.hstack([samples[name] for samples in folds])
        mean, error = float(np.average(values, weights=sizes)), math.nan
        if len(sizes) > 1 and math.isfinite(mean):
            error = math.sqrt(np.average((values - mean) ** 2, weights=sizes) / (len(sizes) - 1))
        estimates[name] = Estimate(mean, error)
    return estimates


@contextlib.contextmanager
def use_moving_averages(model: keras.Model) -> Iterator[None]:
    """Under `use_ema`, gives the model the weights that `fit` would leave it with."""
    averaging = [m for m in members(model.optimizer) if m and m.use_ema and m.built]
    weights = [weight for member in averaging for weight in private.trained_weights(member)]
    with restored(weights):
        write(weights, [a for member in averaging for a in private.moving_averages(member)])
        yield
