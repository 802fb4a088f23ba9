"""A `Method` as a Keras optimizer: its variables, Keras's options, and runs of bad batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfprobopt.method import Method, Rates, Report
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.tensors import Tensors, select, zero, zeros
from tfprobopt.patches.optimizer import KerasOptimizer
from tfprobopt.patches.private import moving_averages, own_variables, trained_weights
from tfprobopt.training.accumulation import Tally, accumulate
from tfprobopt.training.state import StateVariables
from tfprobopt.training.variables import read, write, write_weights

# Unusable batches in a row that end training.
_PATIENCE = 50


class State(NamedTuple):
    non_finite: tf.Tensor  # batches in a row
    single: tf.Tensor  # batches in a row that held one example
    tally: Tally
    method: Any


class MethodOptimizer(KerasOptimizer):
    """A `Step` calls `propose` and `update` in place of `apply`."""

    method: Method
    probes = 1  # of the fallback
    runs_unattended = False  # whether a step is traced that gives the host no turn
    layout_version = 0  # rises when variables are replaced, which outdates a traced step

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._batches_before_fit = 0

    @property
    def needs(self) -> Needs:
        return self.method.needs

    def build(self, variables: Sequence[Any]) -> None:
        super().build(list(variables))
        self.replace_method(self.method)

    def replace_method(self, method: Method) -> None:
        """Creates the state of `method`. A variable whose name and shape stay keeps its value."""
        previous = {v.name: v for v in own_variables(self) if v.name.split(".")[0] == "state"}

        def create_variable(name: str, initial: tf.Tensor) -> keras.Variable:
            if name in previous and previous[name].shape == initial.shape:
                return previous.pop(name)
            return self.add_variable(initial.shape, dtype=initial.dtype.name, name=name)

        initial = zeros(State, tally=zeros(Tally), method=method.init(read(trained_weights(self))))
        self.method, self.state = method, StateVariables(initial, create_variable)
        self.remove_variables(previous.values())

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        raise RuntimeError(
            f"{type(self).__name__} needs to see the batch, and Keras shows that only to the "
            "optimizer in `model.compile(optimizer=...)`. For any other, such as each of a GAN's "
            "or that of your own loop, put the forward pass, `tape.gradient` and `apply` inside "
            "`with tfprobopt.training_step(model, batch, optimizer):`."
        )

    def propose(self, weights: Tensors) -> Tensors:
        """Moves the model from `weights` to the point to evaluate, and returns that."""
        point = self.method.propose(self.state.read().method, weights, self.decays())
        return weights if point is weights else write_weights(trained_weights(self), point)

    def update(self, weights: Tensors, measurement: Measurement) -> Report:
        """Leaves the model on the weights to report."""
        state, usable, tally = self.state.read(), measurement.ready, zeros(Tally)
        if steps := self.gradient_accumulation_steps:
            sums = read(self.accumulators())
            tally, sums, measurement = accumulate(state.tally, sums, measurement, steps)
            write(self.accumulators(), sums)
        measurement = measurement._replace(applied=self.clipped(measurement.applied))
        method, report = self._move(state.method, weights, measurement)
        if steps:
            report = report._replace(kept=report.kept | (usable & ~measurement.ready))

        non_finite = tf.where(report.finite, zero(), state.non_finite + 1)
        self.state.write(
            State(non_finite, tf.where(usable, zero(), state.single + 1), tally, method)
        )
        self.update_averages()
        if self.use_ema and self.ema_overwrite_frequency:
            due = (self.iterations + 1) % self.ema_overwrite_frequency == 0
            trained = trained_weights(self)
            write_weights(trained, select(due, read(moving_averages(self)), read(trained)))
        self.count_batch()
        return report

    def _move(self, state: Any, weights: Tensors, measurement: Measurement) -> tuple[Any, Report]:
        rate = tf.convert_to_tensor(self.learning_rate) if self.method.has_rate else None
        decays = [decay * has for decay, has in zip(self.decays(), measurement.has_gradient)]
        weights, state, report = self.method.update(
            state, weights, measurement, Rates(rate, decays)
        )
        write_weights(trained_weights(self), weights)
        return state, report

    def check_state(self) -> None:
        """Raises an error if the state that a checkpoint restored is another optimizer's."""

    def check_callback(self, callback: keras.callbacks.Callback) -> None:
        """Raises an error for a callback that can have no effect on this optimizer."""

    def begin_fit(self) -> None:
        """Runs before each `fit` and `train_on_batch`."""
        self.check_state()
        self._batches_before_fit = self.batches_seen()

    def check_progress(self) -> bool:
        """Raises an error if training cannot go on, and says whether the last batch was finite."""
        return self._check(_PATIENCE, min(_PATIENCE, max(self.batches_seen(), 2)))

    def finalize_variable_values(self, var_list: Any) -> None:
        if (steps := self.batches_seen() - self._batches_before_fit) > 0:
            # In a very short fit, a search's repeats of one overflowing trial prove nothing.
            self._check(max(steps, 4) if self._batches_before_fit else steps, steps)
        super().finalize_variable_values(var_list)

    def _check(self, non_finite_limit: float, single_limit: float) -> bool:
        if not self.built:
            return True
        state, weights = self.state.peek(), trained_weights(self)
        if fault := self.method.diagnose(state.method, weights):
            write_weights(weights, fault.weights)
            self.state.write(state._replace(method=fault.state))
            raise fault.error
        non_finite = float(state.non_finite)
        if non_finite < non_finite_limit and float(state.single) < single_limit:
            return non_finite == 0
        self.state.write(state._replace(non_finite=zero(), single=zero()))
        if non_finite >= non_finite_limit:
            raise FloatingPointError(
                f"The loss or its gradient was non-finite (NaN or infinite) on every one of the "
                f"last {non_finite:g} batches. They have not changed the weights. Check the "
                "inputs, labels and sample weights for NaN and infinity, and the loss for log(0)."
            )
        raise ValueError(
            f"{type(self).__name__} measures the variance within a batch, which a batch of one "
            "example does not have. Use a `batch_size` of at least 2."
        )


def members(optimizer: Any) -> list[Any]:
    """The optimizers that move weights: `optimizer` itself, or those that Keras's wrappers hold."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return members(optimizer.inner_optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def method_optimizers(optimizer: Any) -> list[MethodOptimizer]:
    return [member for member in members(optimizer) if isinstance(member, MethodOptimizer)]
