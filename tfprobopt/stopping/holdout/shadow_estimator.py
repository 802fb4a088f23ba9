"""Estimates each epoch's test loss and metrics by shadows that train without a holdout."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfprobopt.patches.private import sublayers
from tfprobopt.stopping.criterion import State, UnsupportedDataError, add_prefix, select_prefix
from tfprobopt.stopping.holdout import constants
from tfprobopt.stopping.holdout.batch_split import BatchSplit
from tfprobopt.stopping.holdout.constants import TRAINING_SAMPLE
from tfprobopt.stopping.holdout.estimator import Estimates, Estimator
from tfprobopt.stopping.holdout.evaluation import (
    compute_estimates,
    select_evaluation,
    use_moving_averages,
)
from tfprobopt.stopping.holdout.keys import to_ids
from tfprobopt.stopping.holdout.progress import Options
from tfprobopt.stopping.holdout.row_split import RowSplit
from tfprobopt.stopping.holdout.rows import convert_batches
from tfprobopt.stopping.holdout.shadow import Shadow
from tfprobopt.training.batches import count_bytes, count_rows, local_parts, stack_batches
from tfprobopt.training.fit_call import FitCall
from tfprobopt.training.step_variables import StepVariables


class ShadowEstimator(Estimator):
    """Buffers the batches that the model has trained on, and trains the shadows on each buffer.

    Args:
        model: The model.
        fit: Its call of `fit`.
        options: Those of the callback.
        state: That of an earlier fit, which this one continues, or an empty one.
    """

    _variables: StepVariables  # from the first batch on

    def __init__(self, model: keras.Model, fit: FitCall, options: Options, state: State) -> None:
        super().__init__(model, fit)
        self._options, self._split_state = options, select_prefix(state, "split")
        folds = range(max(sum(bool(select_prefix(state, f"shadow {f}")) for f in range(9)), 1))
        self._stored = [select_prefix(state, f"shadow {fold}") for fold in folds]
        self._best = self._latest = [select_prefix(state, f"best shadow {fold}") for fold in folds]
        self._shadows: list[Shadow] = []
        self._split: RowSplit | BatchSplit | None = None
        self._buffer: list[tuple[Any, Any]] = []  # batches, each with the shared scalars' values
        self._buffer_fill, self._epoch, self._pass_count = 0.0, 0, int(state.get("passes", 1))
        self._evaluation_batches: dict[int, list[Any]] = {}

    def read_batches(self, iterator: Any) -> Any:
        # Whatever may raise `UnsupportedDataError` comes before the read, so that no batch is lost.
        model = self._model
        if not self._shadows and any(getattr(one, "stateful", False) for one in sublayers(model)):
            raise UnsupportedDataError("a stateful layer, whose examples depend on earlier ones")
        if self._shadows and self._variables.find_new_variables():
            self._shadows[0].add_new_variables()
        if self._buffer_fill >= 1 and len(self._buffer) >= constants.FOLD_COUNT:
            self._train_shadows()
        if not (batches := list(itertools.islice(iterator, model.steps_per_execution))):
            raise StopIteration
        if not self._shadows:
            self._variables = StepVariables(model, batches[0])
            self._shadows = [Shadow(self._variables, self._stored.pop(0)) for _ in self._stored[:]]
            with self._shadows[0].activate():
                self._evaluate, names = select_evaluation(model, batches[0], self._options.monitor)
            self._options.get_sign(model, names)
            if callable(groups := self._options.groups):
                part = local_parts(model, batches[0])[0]
                to_ids(groups(part), count_rows(model, part))
        self._add_batches(batches)
        return stack_batches(model, batches, model.steps_per_execution)

    def _add_batches(self, batches: list[Any]) -> None:
        settings = self._variables.read_settings()
        for batch in batches:
            if row_count := count_rows(self._model, batch):
                self._buffer.append((batch, settings))
                fill = (
                    row_count / constants.BUFFER_ROWS,
                    count_bytes(batch) / constants.BUFFER_BYTES,
                )
                self._buffer_fill += max(fill)

    def _train_shadows(self) -> None:
        (batches, settings), is_whole_epoch = zip(*self._buffer), self._buffer_fill < 1
        is_first = self._split is None and not self._split_state
        self._buffer, self._buffer_fill = [], 0.0
        self._split = split = self._split or self._create_split(batches)
        split.load(batches, self._epoch)
        del batches
        self.has_new_data = split.table.has_grown
        weight_count = (
            sum(math.prod(weight.shape) for weight in self._model.weights) if is_first else 0
        )
        if is_first and is_whole_epoch and weight_count <= constants.MAX_WEIGHTS_FOR_FOLDS:
            count = round(constants.MIN_EVALUATED_ROWS / max(len(self.list_holdout_indices()), 1))
            values = self._shadows[0].values
            self._shadows = [
                Shadow(self._variables, values)
                for _ in range(np.clip(count, 1, constants.FOLD_COUNT))
            ]
        for fold in () if self._epoch else (TRAINING_SAMPLE, *range(len(self._shadows))):
            split.collect(fold)
        for fold, shadow in [*enumerate(self._shadows)] * self._pass_count:
            with _report_failure():
                shadow.train(self._model, split.iterate_training_batches(fold), settings)

    def _create_split(self, batches: Sequence[Any]) -> RowSplit | BatchSplit:
        state = self._split_state
        if "scheme" in state if state else self._can_reorder_rows(batches):
            return RowSplit(self._model, self._fit, self._options.groups, state)
        if self._options.groups is not None:
            raise UnsupportedDataError("`groups` within batches whose rows belong together")
        return BatchSplit(self._model, state)

    def _can_reorder_rows(self, batches: Sequence[Any]) -> bool:
        """Whether the losses ignore the order of a batch's rows. A random loss tells nothing."""
        model = self._model
        try:
            rows = convert_batches(model, batches[:9])[0][0]
        except UnsupportedDataError:
            return False
        rows = rows[: rows.batch_size]
        # Within each replica's part, since replicas have their own moving statistics.
        parts = np.array_split(np.arange(len(rows)), model.distribute_strategy.num_replicas_in_sync)
        shuffled = rows[np.concatenate(list(map(np.random.default_rng(0).permutation, parts)))]
        with Shadow(self._variables, {}).activate(), _report_failure():
            first, second, third = (
                self._evaluate([r.to_batch(model)]) for r in (rows, rows, shuffled)
            )
        names = [n for n in first if n.endswith("loss") and np.array_equal(first[n], second[n])]
        return all(np.allclose(first[name], third[name], rtol=1e-3, atol=1e-6) for name in names)

    def estimate(self, logs: dict[str, Any]) -> Estimates:
        if self._buffer:
            self._train_shadows()
        if not self._epoch:
            for fold in (TRAINING_SAMPLE, *range(len(self._shadows))):
                batches = self._split.get_evaluation_batches(fold) if self._split else []
                self._evaluation_batches[fold] = batches
            if not all(self._evaluation_batches.values()):
                raise UnsupportedDataError("so few distinct examples")
        estimates, self._latest = self._evaluate_shadows(self._shadows, use_moving_averages)
        self._epoch, self._pass_count = self._epoch + 1, 1
        if math.isfinite(logs.get("loss", 0)):
            if math.isnan(estimates.test.get("loss", [0])[0]):
                raise UnsupportedDataError("data on which the loss is NaN without some rows")
        elif not all(np.isfinite(weight).all() for weight in self._model.trainable_weights):
            test = {name: e._replace(value=math.nan) for name, e in estimates.test.items()}
            return Estimates(test)  # the model has diverged, whatever its shadows have done
        return estimates

    def _evaluate_shadows(
        self, shadows: list[Shadow], context: Any
    ) -> tuple[Estimates, list[State]]:
        """Also returns the weights that were evaluated, under `context(model)`."""
        samples, weights = [], []
        for fold, shadow in enumerate(shadows):
            with shadow.activate(), context(self._model), _report_failure():
                weights.append(shadow.read_weights())
                for key in [fold] if fold else [TRAINING_SAMPLE, fold]:
                    batches = self._evaluation_batches[key]
                    samples.append(self._evaluate(batches, drops_undefined=not self._epoch))
        training = {name: value for name, (value, _) in compute_estimates(samples[:1]).items()}
        return Estimates(compute_estimates(samples[1:]), training), weights

    def estimate_best(self, candidates: list[list[Any]]) -> list[Estimates]:
        """Evaluates the shadows' best weights, or without those each of the model's candidates."""
        named = [{f"weight {i}": w for i, w in enumerate(weights)} for weights in candidates]
        stored = [self._best] if all(self._best) else [[n] * len(self._shadows) for n in named]
        shadows = [[Shadow(self._variables, weights) for weights in folds] for folds in stored]
        return [self._evaluate_shadows(folds, contextlib.nullcontext)[0] for folds in shadows]

    def keep_best(self) -> None:
        self._best = self._latest

    def restore_best(self) -> None:
        for shadow, weights in zip(self._shadows, self._best):
            shadow.values |= weights

    def list_holdout_indices(self) -> np.ndarray:
        folds = np.concatenate(self._split.first_folds) if self._split else np.zeros((0, 1))
        return np.flatnonzero((folds == folds[:, :1]).all(1) & (folds[:, 0] < len(self._shadows)))

    def get_state(self) -> State:
        state = add_prefix(self._split.get_state() if self._split else self._split_state, "split")
        for fold, values in enumerate([shadow.values for shadow in self._shadows] or self._stored):
            state |= add_prefix(values, f"shadow {fold}")
        for fold, weights in enumerate(self._best):
            state |= add_prefix(weights, f"best shadow {fold}")
        return state


class SingleEpochEstimator(ShadowEstimator):
    """One epoch leaves nothing to decide, so no shadow trains.

    The weights from shortly before its end are evaluated on the batches that follow them. If
    another fit continues the run, its shadows catch up in two passes over its first epoch.
    """

    _batch_count = _next_fork = 0.0

    def _add_batches(self, batches: list[Any]) -> None:
        self._batch_count += len(batches)
        if self._batch_count > self._next_fork:
            self._fork = Shadow(self._variables, {})
            self._fork.values = self._fork.read_weights()
            self._buffer, self._buffer_fill = [], 0.0
            last_fork = (
                math.floor(self._fit.step_count * 7 / 8) if self._fit.step_count else math.inf
            )
            is_last = self._batch_count > last_fork
            self._next_fork = math.inf if is_last else min(1.5 * self._batch_count, last_fork)
        if self._buffer_fill < 0.2 or len(self._buffer) < constants.FOLD_COUNT:
            super()._add_batches(batches)

    def _train_shadows(self) -> None:
        pass

    def estimate(self, logs: dict[str, Any]) -> Estimates:
        if not (batches := [batch for batch, _ in self._buffer]):
            return Estimates({})
        with self._fork.activate():
            return Estimates(
                compute_estimates([self._evaluate(batches, drops_undefined=True)]), logs
            )

    def get_state(self) -> State:
        return super().get_state() | {"passes": np.array(2)}


@contextlib.contextmanager
def _report_failure() -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, ValueError) as error:
        cause = " ".join(str(error).split())[-200:]
        raise UnsupportedDataError(f"batches that fail without some rows ({cause})") from error
