"""An optimization method as functions of its state, which an optimizer stores by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.tensors import Tensors, select


class Rates(NamedTuple):
    learning_rate: Any  # None for a search
    decays: list[float]  # each weight's decoupled weight decay


class Report(NamedTuple):
    """What a method made of a batch."""

    finite: tf.Tensor
    kept: tf.Tensor  # False too for a trial that was rejected, or a batch that was too small
    logs: Mapping[str, tf.Tensor] = {}
    # If the weights are an average: the range of rates at which moving statistics keep up with it.
    statistics_rates: tuple[tf.Tensor, tf.Tensor] | None = None
    trial: Any = None  # a search's rule, with its state before and its evaluation, for drawing


class Fault(NamedTuple):
    """Why training cannot go on, and what to leave the model and the optimizer with."""

    error: Exception
    weights: Tensors
    state: Any


class Method:
    """A subclass is a frozen dataclass, so that equal methods share their compiled code."""

    has_rate = True

    @property
    def needs(self) -> Needs:
        return Needs.NOTHING

    def init(self, weights: Tensors) -> Any:
        """Returns the first state: zeros, in named tuples and in lists with one for each weight."""
        raise NotImplementedError

    def propose(self, state: Any, weights: Tensors, decays: list[float]) -> Tensors:
        """Returns the point at which to evaluate the next batch."""
        return weights

    def update(
        self, state: Any, weights: Tensors, measurement: Measurement, rates: Rates
    ) -> tuple[Tensors, Any, Report]:
        """Returns the weights to report and the next state. This is for a method with a rate."""
        moved, advanced, finite = self.descend(state, measurement, rates)
        kept = finite & measurement.ready
        unmoved = select(finite, measurement.written, weights)
        weights, state = select(kept, (moved, advanced), (unmoved, state))
        return weights, state, Report(finite, kept, self.logs(state))

    def descend(self, state: Any, measurement: Measurement, rates: Rates) -> tuple:
        """Steps from `measurement.written`. Returns weights, state, and whether both are finite."""
        raise NotImplementedError

    def logs(self, state: Any) -> dict[str, tf.Tensor]:
        return {}

    def step_size(self, state: Any) -> tf.Tensor:
        """The latest accepted step of a method without a rate."""
        raise NotImplementedError

    def diagnose(self, state: Any, weights: Tensors) -> Fault | None:
        """Runs on the host, now and then."""
        return None


def step_against(weights: Tensors, directions: Tensors, rates: Rates) -> Tensors:
    """Returns w - learning_rate·(d + decay·w), as Keras decays weights."""
    return [
        weight - tf.cast(rates.learning_rate, weight.dtype) * (direction + decay * weight)
        for weight, direction, decay in zip(weights, directions, rates.decays)
    ]


def follow_write(weight: tf.Tensor, point: tf.Tensor, written: tf.Tensor) -> tf.Tensor:
    """Carries what a layer wrote at a trial point over to the reported weight.

    A write back towards it, such as a projection, only shortens the offset between the two. The
    rest moves both alike. A longer offset would be taken for momentum, and repeat the write.
    """
    low, high = tf.minimum(point - weight, 0), tf.maximum(point - weight, 0)
    offset = tf.clip_by_value(written - weight, low, high)
    return tf.where(written == point, weight, written - offset)
