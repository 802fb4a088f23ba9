"""One batch: propose, measure, update, observe. The forward and backward pass are the caller's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.method import Report
from tfprobopt.moments import Measurement, Needs, Recording, measure
from tfprobopt.moments.needs import combine_needs
from tfprobopt.ops.tensors import Tensors
from tfprobopt.patches import temporary
from tfprobopt.patches.private import trained_weights
from tfprobopt.training.dry_run import is_dry_run
from tfprobopt.training.layer_state import LayerState
from tfprobopt.training.models import is_built, loss_scale
from tfprobopt.training.observation import active_observation, join_reports, make_plain_report
from tfprobopt.training.optimizer import MethodOptimizer, members, method_optimizers
from tfprobopt.training.variables import (
    distinct,
    operation_count,
    read,
    read_if_written,
    undone_unless,
    wait_for_writes,
    write,
)


@contextlib.contextmanager
def training_step(
    model: Any, batch: Any, optimizer: keras.optimizers.Optimizer, *, summed: bool = False
) -> Iterator[Recording]:
    """Lets a hand-written training step use this package's optimizers.

    Put the forward pass, `tape.gradient` and `optimizer.apply` inside the context. It works in
    eager mode, in a `tf.function`, in `strategy.run` and in an overridden `train_step`.

    Args:
        model: A model or layer, or a list of them. In a `tf.function` of your own it must be
            built. To train other variables as well, call `optimizer.build(variables)` beforehand.
        batch: The tensors that hold the examples along their first axis, in any structure.
        optimizer: The optimizer, or a `LossScaleOptimizer` or `MultiOptimizer` that holds it.
        summed: Whether the loss is a sum over the examples and not their mean.

    Yields:
        The step's `Recording`.
    """
    if is_dry_run.get():
        scale = loss_scale(optimizer)
        with Recording(batch, model, summed=summed, loss_scale=scale) as recording:
            yield recording
        return
    with Step(model, batch, optimizer, summed, needs=Needs.ALL) as step:
        yield step.recording
    for member in method_optimizers(optimizer):
        member.runs_unattended |= not tf.executing_eagerly()


def build_optimizer(optimizer: keras.Optimizer, model: Any) -> None:
    if may_hold_method(optimizer) and not optimizer.built:
        # Before Keras 3.16, variables made in a trace would have no value until it has run.
        with tf.init_scope():
            optimizer.build(_list_trainable_weights(model))


class Step(contextlib.ExitStack):
    """Entering it proposes the point. The caller's `optimizer.apply` runs the rest."""

    def __init__(
        self,
        model: Any,
        batch: Any,
        optimizer: keras.Optimizer,
        summed: bool,
        needs: Needs = Needs.NOTHING,
    ) -> None:
        super().__init__()
        self._model, self._optimizer = model, optimizer
        self._observation = active_observation.get()
        self._starts: list[tuple[MethodOptimizer, Tensors, Tensors]] = []
        self.report: Report | None = None
        # An eager step may be the one that builds the model. It then starts where the model is.
        self._late = not (optimizer.built or is_built(model)) and tf.executing_eagerly()
        self._weight_count = len(_list_trainable_weights(model))
        self._ours = [] if self._late else self._built_optimizers()
        needs |= combine_needs(member.needs for member in method_optimizers(optimizer))
        self.recording = Recording(
            batch,
            model,
            summed=summed,
            loss_scale=loss_scale(optimizer),
            seed=tf.convert_to_tensor(optimizer.iterations),
            needs=Needs.ALL if self._late else needs,
        )

    def _built_optimizers(self) -> list[MethodOptimizer]:
        build_optimizer(self._optimizer, self._model)
        return [member for member in method_optimizers(self._optimizer) if member.built]

    def __enter__(self) -> Step:
        with contextlib.ExitStack() as stack:
            self._layer_state = LayerState(self._model)
            stack.callback(self._restore_if_unfinished)
            self._propose()
            stack.enter_context(
                self._layer_state.counting(lambda: self.recording.taps.is_listening())
            )
            stack.enter_context(self.recording)
            stack.enter_context(temporary.on_apply(self._optimizer, self._apply))
            self.push(stack.pop_all())
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        if kind is None and self.report is None:
            raise RuntimeError(
                f"The training step never called `apply` on optimizer '{self._optimizer.name}'. "
                "Apply the gradients with it, outside any nested `tf.function` or `tf.cond`."
            )

    def _propose(self) -> None:
        for optimizer in self._ours:
            optimizer.check_state()
            weights = read(trained_weights(optimizer))
            self._starts.append((optimizer, weights, optimizer.propose(weights)))
        self._first_op = operation_count()

    def _apply(self, original: Callable, grads: Any, trainable_variables: Any = None) -> None:
        if self._late and self.report is None:
            self._ours = self._built_optimizers()
            self._propose()
        if self._ours and (self.report or not self.recording.taps.is_listening()):
            raise RuntimeError(
                f"Optimizer '{self._ours[0].name}' must be applied exactly once in a step, "
                "outside any nested `tf.function` or `tf.cond`. To update less often, pass it "
                "`gradient_accumulation_steps`."
            )
        variables = list(trainable_variables or trained_weights(self._optimizer))
        self._check_weights_existed()
        self.recording.check_source(grads, variables)
        # A graph that fails before or after the update must not have run a part of it.
        with self.recording.paused(), wait_for_writes(self._first_op if self._ours else None):
            first_update_op = operation_count()
            # Everything is measured while the model still holds the point.
            if self._observation:
                self._observation.measure_update(self.recording, variables)
            measured = [self._measure(o, point, grads, variables) for o, _, point in self._starts]
            reports = [o.update(weights, m) for (o, weights, _), m in zip(self._starts, measured)]
            self.report = join_reports(reports or [make_plain_report(self.recording, variables)])
            if self._optimizer not in self._ours:
                with self._only_keras_updates(self.report):
                    original(grads, trainable_variables)
            if self._ours:
                self._layer_state.settle(self.report)
            if self._observation:
                self._observation.reports.append(self.report)
        self.enter_context(wait_for_writes(first_update_op if self._ours else None))

    def _check_weights_existed(self) -> None:
        created_count = len(_list_trainable_weights(self._model)) - self._weight_count
        if created_count > 0 and self._ours and not self._late:
            raise ValueError(
                f"The forward pass created {created_count} weights after optimizer "
                f"'{self._optimizer.name}' was built. Build the model, or call it on a batch, "
                "before the first `training_step`."
            )

    def _measure(
        self, optimizer: MethodOptimizer, point: Tensors, grads: Any, variables: list[Any]
    ) -> Measurement:
        applied = optimizer.own_gradients(grads, variables, len(members(self._optimizer)) == 1)
        weights = trained_weights(optimizer)
        found = measure(self.recording, weights, optimizer.needs, optimizer.probes, applied)
        return found._replace(point=point, written=read_if_written(weights, point, self._first_op))

    @contextlib.contextmanager
    def _only_keras_updates(self, report: Report) -> Iterator[None]:
        """A wrapper adjusts its loss scale, and steps its Keras optimizers on a finite batch."""
        others = [m for m in members(self._optimizer) if self._ours and m not in self._ours]
        variables = [v for other in others for v in (*trained_weights(other), *other.variables)]
        with temporary.without_updates(self._ours), undone_unless(report.finite, variables):
            yield

    def _restore_if_unfinished(self) -> None:
        """A graph has run nothing yet, and is its caller's to protect."""
        if self.report is None and self._ours and tf.executing_eagerly():
            write(self._layer_state.variables, self._layer_state.before)
            for optimizer, weights, _ in self._starts:
                write(trained_weights(optimizer), weights)


def may_hold_method(optimizer: Any) -> bool:
    """A `MultiOptimizer` that maps weights by a function shows no members until it is built."""
    return bool(method_optimizers(optimizer)) or not members(optimizer)


def _list_trainable_weights(model: Any) -> list[Any]:
    return distinct([w for layer in keras.tree.flatten(model) for w in layer.trainable_weights])
