"""KFhess: dense Kalman filters on the gradient and the Hessian (thesis ch. 9), in float64.

The Hessian diffuses as the weights move, and the gradient is its integral along the step.
"""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import linalg

from tfprobopt.filters.kronecker import eigh, nearest_factor, outer, symmetric_part


class Observation(NamedTuple):
    """The gradient after `step`, observed with variance `noise` in every element."""

    gradient: tf.Tensor
    step: tf.Tensor
    noise: tf.Tensor


class SymmetricBelief(NamedTuple):
    """The Hessian's covariance is the symmetric Kronecker product of `factor` with itself."""

    gradient: tf.Tensor
    hessian: tf.Tensor
    diffusion: tf.Tensor
    covariance: tf.Tensor  # of the gradient
    factor: tf.Tensor


class RowBelief(NamedTuple):
    """A belief whose rows, each a gradient element and its derivatives, share one covariance."""

    gradient: tf.Tensor
    hessian: tf.Tensor
    diffusion: tf.Tensor
    variance: tf.Tensor  # of the gradient element
    cross_covariance: tf.Tensor
    row_covariance: tf.Tensor


def symmetric_prior(gradient: tf.Tensor, curvature: tf.Tensor, noise: tf.Tensor) -> SymmetricBelief:
    eye = tf.eye(gradient.shape[0], dtype=tf.float64)
    return SymmetricBelief(gradient, curvature * eye, tf.ones_like(noise), noise * eye, 0 * eye)


def row_prior(gradient: tf.Tensor, curvature: tf.Tensor, noise: tf.Tensor) -> RowBelief:
    eye = tf.eye(gradient.shape[0], dtype=tf.float64)
    return RowBelief(gradient, curvature * eye, tf.ones_like(noise), noise, 0 * gradient, 0 * eye)


def symmetric_update(
    belief: SymmetricBelief, observation: Observation, multiplicity: tf.Tensor | None = None
) -> tuple[SymmetricBelief, tf.Tensor]:
    """Eq. 131 to 149. Also returns the ratio of the surprise to what the diffusion predicts."""
    gradient, step, noise = observation
    factor, diffusion = belief.factor, belief.diffusion
    eye = tf.eye(step.shape[0], dtype=tf.float64)
    multiplicity = tf.ones_like(step) if multiplicity is None else multiplicity
    length = tf.norm(step)

    known, drifted = linalg.matvec(factor, step), length * diffusion * step / 2
    drift = length / 6 * (length**2 * eye + outer(step, step))
    uncertainty = (tf.reduce_sum(step * known) * factor + outer(known, known)) / 2
    gram = belief.covariance + uncertainty + diffusion**2 * drift + noise * eye
    inverse = linalg.cholesky_solve(linalg.cholesky(gram), eye)
    residual = gradient - belief.gradient - linalg.matvec(belief.hessian, step)
    weighted = linalg.matvec(inverse, residual)

    change = outer(linalg.matvec(factor, weighted), known) + diffusion * outer(weighted, drifted)
    pairs = [
        (factor, factor),
        (length * diffusion * eye, diffusion * eye),
        (-factor @ inverse @ factor, outer(known, known)),
        (-2 * diffusion * symmetric_part(factor @ inverse), symmetric_part(outer(known, drifted))),
        (-(diffusion**2) * inverse, outer(drifted, drifted)),
    ]
    updated = SymmetricBelief(
        gradient=gradient - noise * weighted,
        hessian=belief.hessian + symmetric_part(change),
        diffusion=diffusion,
        covariance=noise * eye - noise**2 * inverse,
        factor=nearest_factor(pairs, factor + tf.sqrt(length) * diffusion * eye, multiplicity),
    )
    surprise = tf.reduce_sum(weighted * linalg.matvec(drift, weighted))
    return updated, surprise / tf.reduce_sum(multiplicity * inverse * drift)


def row_update(belief: RowBelief, observation: Observation) -> tuple[RowBelief, tf.Tensor]:
    """The exact filter without symmetry. Also returns the ratio of surprise, as above."""
    gradient, step, noise = observation
    length, rate = tf.norm(step), belief.diffusion**2
    known = linalg.matvec(belief.row_covariance, step)
    spread = tf.reduce_sum(step * (2 * belief.cross_covariance + known))
    variance = belief.variance + spread + rate * length**3 / 3
    cross = belief.cross_covariance + known + rate * length * step / 2
    gram = variance + noise
    residual = gradient - belief.gradient - linalg.matvec(belief.hessian, step)
    drift = rate * length * tf.eye(step.shape[0], dtype=tf.float64)
    updated = RowBelief(
        gradient=gradient - noise * residual / gram,
        hessian=belief.hessian + outer(residual, cross) / gram,
        diffusion=belief.diffusion,
        variance=variance * noise / gram,
        cross_covariance=cross * noise / gram,
        row_covariance=belief.row_covariance + drift - outer(cross, cross) / gram,
    )
    return updated, tf.reduce_mean(tf.square(residual)) / gram


def newton_direction(belief: SymmetricBelief | RowBelief, floor: float) -> tf.Tensor:
    """Returns |Hessian|⁻¹·gradient, which points uphill, with curvatures of at least `floor`."""
    values, vectors = eigh(symmetric_part(belief.hessian))
    curvatures = tf.abs(values)
    curvatures = tf.maximum(curvatures, tf.maximum(1e-12 * tf.reduce_max(curvatures), floor))
    rotated = linalg.matvec(vectors, belief.gradient, transpose_a=True)
    return linalg.matvec(vectors, tf.math.divide_no_nan(rotated, curvatures))
