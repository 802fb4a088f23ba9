"""A model's own training step, run with no update. Only it knows the loss, if it is overridden."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.moments import BatchStatistics, Needs, Recording
from tfprobopt.moments.recording import current_recording
from tfprobopt.ops.tensors import Tensors
from tfprobopt.patches import temporary
from tfprobopt.patches.private import trained_weights
from tfprobopt.training.models import inline_train_step, loss_is_summed, loss_scale, optimizers_of
from tfprobopt.training.optimizer import MethodOptimizer

is_dry_run = contextvars.ContextVar("is_dry_run", default=False)


@contextlib.contextmanager
def skip_updates(model: keras.Model, batch: Any) -> Iterator[list[BatchStatistics]]:
    """Turns every optimizer's `apply` into a measurement. The caller guards the layers' state.

    Yields:
        A list that receives the statistics of each update, in the order of the step.
    """
    updates: list[BatchStatistics] = []

    def record_update(
        original: Callable, optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> None:
        recording = current_recording()
        weights = list(trainable_variables or trained_weights(optimizer))
        if recording and recording.taps.is_listening() and recording.select_source(grads, weights):
            updates.append(recording.statistics(weights))

    scale, summed = loss_scale(model.optimizer), loss_is_summed(model)
    with (
        is_dry_run.set(True),
        temporary.on_any_apply(record_update, [MethodOptimizer], optimizers_of(model)),
        Recording(batch, model, summed=summed, loss_scale=scale, needs=Needs.NOTHING),
    ):
        yield updates


def build_by_tracing(model: keras.Model, batch: Any) -> None:
    """A trace creates every layer and weight, and runs nothing."""

    def run_step(data: Any) -> None:
        with skip_updates(model, data):
            inline_train_step(model)(data)

    specs = keras.tree.map_structure(
        lambda t: t if t is None else tf.type_spec_from_value(t), batch
    )
    # Not under `tf.init_scope`, which would stop the step's tapes.
    tf.function(run_step, autograph=False).get_concrete_function(specs)


def half_gradients(model: keras.Model, batch: Any, update_index: int) -> list[Tensors] | None:
    """Returns an update's gradients on the even and on the odd examples, unless they are sparse."""
    if any(isinstance(leaf, tf.SparseTensor) for leaf in tf.nest.flatten(batch)):
        return None

    def compute_gradients(parity: int) -> Tensors:
        rows = tf.nest.map_structure(lambda t: t if t is None else t[parity::2], batch)
        with keras.StatelessScope(collect_losses=True) as scope:
            for weight in model.trainable_weights:  # Keras's regularizers look them up there
                scope.add_update((weight, weight.value))
            with temporary.without_metrics(model), skip_updates(model, rows) as updates:
                inline_train_step(model)(rows)
        return updates[update_index].gradients

    return [compute_gradients(0), compute_gradients(1)]
