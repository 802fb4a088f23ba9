"""Records a forward and a backward pass that somebody else's code runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.moments.backward import BackwardPass
from tfprobopt.moments.flow import BatchFlow
from tfprobopt.moments.needs import Needs
from tfprobopt.moments.provenance import Provenance, is_variable, tensors_in
from tfprobopt.moments.replicas import Replicas
from tfprobopt.moments.statistics import BatchStatistics
from tfprobopt.moments.taps import Taps
from tfprobopt.patches.private import is_any_tape_recording, sublayers
from tfprobopt.patches.temporary import on_gradient, without_cudnn

_local = threading.local()


def current_recording() -> Recording | None:
    return getattr(_local, "recording", None)


def batch_size(batch: Any) -> tf.Tensor:
    """Returns the number of examples, as a constant where it is known."""
    first = next(leaf for leaf in keras.tree.flatten(batch) if tf.is_tensor(leaf))
    size = first.shape[0]
    return tf.cast(tf.shape(first)[0], tf.int32) if size is None else tf.constant(size)


class Recording:
    """A context in which `tf.GradientTape.gradient` also yields per-example statistics.

    Run the forward pass and take the gradient inside it. Layers of `tfprobopt.layers` join by
    themselves; stock layers are passed in `layers`. Any other weight uses the fallback.

    Args:
        batch: The tensors that hold the examples along their first axis, in any structure.
        layers: A model, a layer or a list of them.
        summed: Whether the loss is a sum over the examples and not their mean.
        loss_scale: A factor by which the loss is multiplied before its gradient is taken.
        seed: An integer or integer tensor that picks the fallback's signs. Vary it by step.
        needs: The statistics to prepare for; all of them.
    """

    def __init__(
        self,
        batch: Any,
        layers: Any = (),
        *,
        summed: bool = False,
        loss_scale: Any = None,
        seed: Any = 0,
        needs: Needs = Needs.ALL,
    ) -> None:
        leaves = [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]
        if not leaves or not all(map(tf.is_tensor, leaves)):
            raise TypeError(
                "`batch` must hold the very tensors that the model and the loss receive. Convert "
                f"arrays with `tf.convert_to_tensor` first. Received: {list(map(type, leaves))}"
            )
        self.batch, self.seed, self._layers, self._needs = batch, seed, layers, needs
        self._summed, self._loss_scale = summed, loss_scale
        self._backward: BackwardPass | None = None
        self._backward_passes: list[BackwardPass] = []
        self._statistics: dict[tuple, BatchStatistics] = {}

    def __enter__(self) -> Recording:
        self.replicas = Replicas(batch_size(self.batch), self._summed, self._loss_scale)
        # The caller's tape is spent after one gradient, and the fallback needs another.
        self._provenance, self._tape = Provenance(), tf.GradientTape(persistent=True)
        with contextlib.ExitStack() as stack:
            if self._needs & Needs.GRAPH_WALK:
                stack.enter_context(self._provenance.listening())
            if self._needs & Needs.TAPS:
                stack.enter_context(self._tape)
                stack.enter_context(without_cudnn())
            self.taps = stack.enter_context(Taps(enabled=bool(self._needs & Needs.TAPS)))
            for layer in sublayers(self._layers):
                self.taps.watch(layer)
            stack.enter_context(on_gradient(self._gradient))
            stack.callback(setattr, _local, "recording", current_recording())
            _local.recording = self
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    def statistics(self, weights: Sequence[Any], probes: int | None = 1) -> BatchStatistics:
        """Returns the statistics of the latest gradient. Use it after leaving the context.

        Args:
            weights: Variables that were among the gradient's sources.
            probes: How many more backward passes estimate the fallback's second moments. `None`
                makes them exact with one pass for each example, and needs eager mode.
        """
        key = (probes, *map(id, weights))
        if key not in self._statistics:
            self._statistics[key] = BatchStatistics(
                self._latest(), weights, self.replicas, self.seed, probes
            )
        return self._statistics[key]

    def select_source(self, gradients: Sequence[Any], weights: Sequence[Any]) -> bool:
        """Selects the latest backward pass that yields all of `gradients`, if there is one."""
        trained = [weight for gradient, weight in zip(gradients, weights) if gradient is not None]
        for backward in reversed(self._backward_passes):
            if all(backward.gradient(weight) is not None for weight in trained):
                if backward is not self._backward:
                    self._backward, self._statistics = backward, {}
                return True
        return False

    def check_source(self, gradients: Sequence[Any], weights: Sequence[Any]) -> None:
        """Selects the gradients' source, or raises if the statistics know nothing of them."""
        if not self.select_source(gradients, weights):
            self._latest()
            raise RuntimeError(
                "The gradients that `apply` received do not come from one call of `tape.gradient`. "
                "Take the gradients of all the weights of an update in one call."
            )

    def _latest(self) -> BackwardPass:
        if self._backward is None:
            raise RuntimeError(
                "No gradient was recorded. Call `tf.GradientTape.gradient` on one loss and the "
                "weights within the step itself, not in a nested `tf.function` or `tf.cond`."
            )
        return self._backward

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignores layers and tapes, which a backward pass runs under rematerialization."""
        with contextlib.ExitStack() as stack:
            if self.taps.is_listening() and self._needs & Needs.TAPS:
                stack.enter_context(self._tape.stop_recording())
                if is_any_tape_recording():  # a gradient that it records may be part of the loss
                    stack.close()
            stack.callback(setattr, self.taps, "paused", self.taps.paused)
            self.taps.paused = True
            yield

    def _gradient(
        self,
        original: Callable,
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = "none",
    ) -> Any:
        variables = keras.tree.flatten(sources)
        of_loss = isinstance(target, tf.Tensor) and any(map(is_variable, variables))
        recorded = of_loss and tape is not self._tape and self.taps.is_listening()
        with self.paused():
            if not recorded:
                return original(tape, target, sources, output_gradients, unconnected_gradients)
            self._statistics = {}
            self._backward = BackwardPass(
                target,
                variables,
                lambda extended: original(tape, target, extended, output_gradients),
                self._flow(target) if self._needs & Needs.GRAPH_WALK else None,
                self.taps.calls,
                self._tape,
            )
            self._backward_passes.append(self._backward)
        gradients = self._backward.gradients
        if tf.UnconnectedGradients(unconnected_gradients) == tf.UnconnectedGradients.ZERO:
            gradients[:] = [
                tf.zeros_like(v) if g is None else g for g, v in zip(gradients, variables)
            ]
        return keras.tree.pack_sequence_as(sources, gradients)

    def _flow(self, loss: tf.Tensor) -> BatchFlow:
        # In a graph, the conversion finds the stand-in of an eager tensor.
        batch = [tf.convert_to_tensor(t) for t in tensors_in(self.batch) if t.shape.rank]
        return BatchFlow(self._provenance, batch, loss, self.replicas.local_size)
