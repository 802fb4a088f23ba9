"""Runs one of the three Hessian filters along an optimizer's path, and gives its direction."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tfprobopt.filters import hessian, limited
from tfprobopt.filters.gradient import SMOOTHING
from tfprobopt.filters.hessian import Observation
from tfprobopt.method import Method, Rates, step_against
from tfprobopt.moments import Measurement, Needs
from tfprobopt.ops.compilation import compiled
from tfprobopt.ops.tensors import (
    Tensors,
    all_finite,
    flatten,
    mean_of,
    select,
    unflatten,
    zero,
    zeros_like,
)

# With noise, the curvature assumed where none was measured, and the least that is believed.
# Without this floor the filter stalls or diverges.
_NOISY_CURVATURE = 1.0


class Track(NamedTuple):
    """All zeros before the first observation."""

    belief: Any
    observations: tf.Tensor


@dataclasses.dataclass(frozen=True)
class NewtonFilter:
    """`kind` is `"limited"`, which keeps `memory` vectors, `"dense"` or `"nonsymmetric"`."""

    kind: str
    memory: int
    noisy: bool

    def init(self, weights: tf.Tensor) -> Track:
        return zeros_like(Track(self._prior(weights, zero()), zero()))

    def observe(self, track: Track, observation: Observation) -> tuple[Track, tf.Tensor]:
        """Returns the new track and an uphill direction. A breakdown or a standstill resets it."""
        # XLA's eigendecomposition is slow on anything but the limited filter's small matrices.
        return compiled(NewtonFilter._observe, self.kind == "limited")(self, track, observation)

    def _observe(self, track: Track, observation: Observation) -> tuple[Track, tf.Tensor]:
        fresh = Track(self._prior(observation.gradient, observation.noise), tf.ones((), tf.float64))

        def advance() -> Track:
            updated = Track(self._update(track, observation), track.observations + 1)
            return select(all_finite(updated), updated, fresh)

        moved = tf.reduce_any(observation.step != 0) & all_finite(observation)
        track = tf.cond((track.observations > 0) & moved, advance, lambda: fresh)
        direction = hessian.newton_direction(_inner(track.belief), _NOISY_CURVATURE * self.noisy)
        return track, _in_weight_space(track.belief, direction)

    def _prior(self, gradient: tf.Tensor, noise: tf.Tensor) -> Any:
        # Without noise the first step has unit length.
        curvature = tf.constant(_NOISY_CURVATURE, tf.float64) if self.noisy else tf.norm(gradient)
        if self.kind == "nonsymmetric":
            return hessian.row_prior(gradient, curvature, noise)
        if self.kind == "dense" or gradient.shape[0] < self.memory + 2:
            return hessian.symmetric_prior(gradient, curvature, noise)
        return limited.prior(gradient, curvature, noise, self.memory)

    def _update(self, track: Track, observation: Observation) -> Any:
        belief = track.belief if self.noisy else _rescaled(track, observation)
        belief, surprise = _UPDATES[type(belief)](belief, observation)
        if not self.noisy:
            return belief  # the diffusion's scale cancels
        growth = tf.clip_by_value(surprise, 0.1, 10.0) ** 0.05
        return _with_inner(belief, diffusion=_inner(belief).diffusion * growth)


class NoisyState(NamedTuple):
    track: Track
    step: tf.Tensor
    noise: tf.Tensor


@dataclasses.dataclass(frozen=True)
class NoisyNewton(Method):
    """Takes the fraction `learning_rate` of the filter's Newton step."""

    filter: NewtonFilter
    needs = Needs.LOSS_NOISE | Needs.GRADIENT_NOISE

    def init(self, weights: Tensors) -> NoisyState:
        return NoisyState(self.filter.init(flatten(weights)), zeros_like(flatten(weights)), zero())

    def descend(self, state: NoisyState, measurement: Measurement, rates: Rates) -> tuple:
        loss, start, gradient = measurement.loss, measurement.written, flatten(measurement.applied)
        noise = mean_of(measurement.gradient_noise)
        smoothed = SMOOTHING * state.noise + (1 - SMOOTHING) * noise
        noise = tf.where(state.track.observations > 0, smoothed, noise)
        track, direction = self.filter.observe(
            state.track, Observation(gradient, state.step, noise)
        )

        # A Newton step that promises to gain more than the whole loss is cut short.
        scale = tf.sqrt(loss**2 + measurement.loss_noise * tf.cast(measurement.size, tf.float64))
        promise = tf.norm(direction) * tf.norm(gradient)
        direction *= tf.where(promise > scale, scale / promise, 1.0)

        moved = step_against(start, unflatten(direction, start), rates)
        step = flatten(moved) - flatten(start)
        return moved, NoisyState(track, step, noise), all_finite([loss, gradient, step, noise])


_UPDATES: dict[type, Any] = {
    hessian.SymmetricBelief: hessian.symmetric_update,
    hessian.RowBelief: hessian.row_update,
    limited.LimitedBelief: limited.update,
}


def _rescaled(track: Track, observation: Observation) -> Any:
    """Sets unmeasured curvature from the latest secant, as L-BFGS does."""
    belief, inner = track.belief, _inner(track.belief)
    change = observation.gradient - _in_weight_space(belief, inner.gradient)
    secant = tf.reduce_sum(observation.step * change)
    eye = tf.eye(inner.hessian.shape[0], dtype=tf.float64)
    unmeasured = tf.equal(track.observations, 1)
    if isinstance(belief, limited.LimitedBelief):
        unmeasured |= eye[-1][:, None] * eye[-1] > 0
    guess = tf.reduce_sum(tf.square(change)) / secant * eye
    return _with_inner(belief, hessian=tf.where(unmeasured & (secant > 0), guess, inner.hessian))


def _inner(belief: Any) -> Any:
    return belief.inner if isinstance(belief, limited.LimitedBelief) else belief


def _with_inner(belief: Any, **fields: tf.Tensor) -> Any:
    inner = _inner(belief)._replace(**fields)
    return belief._replace(inner=inner) if isinstance(belief, limited.LimitedBelief) else inner


def _in_weight_space(belief: Any, vector: tf.Tensor) -> tf.Tensor:
    return limited.expand(belief, vector) if isinstance(belief, limited.LimitedBelief) else vector
