"""What one batch tells an optimizer or an observer."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.moments.checksum import checksum
from tfprobopt.moments.needs import Needs
from tfprobopt.moments.recording import Recording
from tfprobopt.moments.slopes import ConcatenatedSlopes, Slopes
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.moments import Moments, noises
from tfprobopt.ops.tensors import Tensors

# One probe of the fallback has one degree of freedom. This many give a variance to divide by.
RATIO_PROBES = 8


class Measurement(NamedTuple):
    """Of the mean loss over the global batch. A field that no `Needs` asked for is None."""

    loss: tf.Tensor
    size: tf.Tensor
    seed: tf.Tensor
    ready: tf.Tensor  # False if the batch is too small, or more are to be accumulated
    gradients: Tensors
    applied: Any = None  # the gradients that `apply` received; an optimizer clips them
    has_gradient: Any = None  # False for each of those that was None
    point: Any = None  # the weights before the forward pass
    written: Any = None  # and after it, as a layer may write its own
    loss_noise: Any = None
    loss_concentration: Any = None  # it comes with that noise
    slopes: Slopes | Any = None
    gradient_noise: Tensors | Any = None
    moments: list[Moments] | Any = None
    penalty_gradients: dict[int, tf.Tensor] | Any = None  # by index; they come with the moments
    checksum: Any = None
    is_random: bool | None = None  # whether the loss draws random numbers; with the checksum
    halves: Any = None  # the gradients of the even and of the odd examples


def measure(
    recording: Recording,
    weights: Sequence[Any],
    needs: Needs,
    probes: int = 1,
    applied: Sequence[Any] | None = None,
) -> Measurement:
    """Runs whatever further backward passes `needs` asks for, with `probes` for the fallback."""
    found = recording.statistics(weights)
    if probes > 1 and not all(found.exact):
        found = recording.statistics(weights, probes)
    variance = needs & (Needs.LOSS_NOISE | Needs.TAPS) and found.depends_on_data
    ready = found.size >= (2 if variance else 1)
    fields: dict[str, Any] = {}
    if applied is not None:
        fields.update(applied=found.combine(applied), has_gradient=[g is not None for g in applied])
    if Needs.LOSS_NOISE in needs:
        fields.update(loss_noise=found.loss_noise, loss_concentration=found.loss_concentration)
    if Needs.SLOPES in needs:
        fields.update(slopes=found.slopes)
    if Needs.GRADIENT_NOISE in needs:
        fields.update(gradient_noise=compiled(noises)(found.moments, found.size))
    if Needs.MOMENTS in needs:
        fields.update(moments=found.moments, penalty_gradients=found.penalty_gradients)
    if Needs.CHECKSUM in needs:
        code = checksum(recording.batch, recording.replicas)
        fields.update(checksum=code, is_random=found.is_random)
    return Measurement(found.loss, found.size, recording.seed, ready, found.gradients, **fields)


def concatenate_measurements(measurements: Sequence[Measurement]) -> Measurement:
    """Joins the per-weight fields of a step's updates. The scalars are the first update's."""
    first = measurements[0]
    if len(measurements) == 1:
        return first
    fields: dict[str, Any] = {
        name: [value for measurement in measurements for value in getattr(measurement, name)]
        for name in ("gradients", "gradient_noise", "moments")
        if getattr(first, name) is not None
    }
    if first.penalty_gradients is not None:
        starts = itertools.accumulate((len(m.gradients) for m in measurements), initial=0)
        fields["penalty_gradients"] = {
            start + index: gradient
            for start, measurement in zip(starts, measurements)
            for index, gradient in measurement.penalty_gradients.items()
        }
    if first.slopes is not None:
        fields["slopes"] = ConcatenatedSlopes([m.slopes for m in measurements])
    if first.halves is not None:
        fields["halves"] = [[g for m in measurements for g in m.halves[half]] for half in (0, 1)]
    return first._replace(**fields)
