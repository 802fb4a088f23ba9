"""The symmetric Hessian filter in time and memory linear in the number of weights (App. B.4).

The belief lives in the span of K orthonormal vectors. Each of its matrices is a K × K block
followed by one diagonal entry, which stands for all the remaining dimensions.
"""

import functools
from typing import NamedTuple

import tensorflow as tf
from tensorflow import linalg

from tfprobopt.filters import hessian
from tfprobopt.filters.hessian import Observation, SymmetricBelief

_DEPENDENT = 1e-8
_ROUNDING = 1e-2


class LimitedBelief(NamedTuple):
    basis: tf.Tensor  # (K, N); unused rows are zero
    inner: SymmetricBelief  # of size K + 1


def prior(gradient: tf.Tensor, curvature: tf.Tensor, noise: tf.Tensor, size: int) -> LimitedBelief:
    length = tf.norm(gradient)
    basis = tf.pad(tf.math.divide_no_nan(gradient, length)[None], [[0, size - 1], [0, 0]])
    coordinates = tf.pad(length[None], [[0, size]])
    return LimitedBelief(basis, hessian.symmetric_prior(coordinates, curvature, noise))


def update(belief: LimitedBelief, observation: Observation) -> tuple[LimitedBelief, tf.Tensor]:
    """Widens the span by the gradient and the step, filters, and drops the oldest directions."""
    size, dimension = belief.basis.shape
    # A step along the filter's direction leaves the span only by the rounding of the weights,
    # which must not take the place of a measured direction.
    inside = expand(belief, _padded(linalg.matvec(belief.basis, observation.step)))
    rounded = tf.norm(observation.step - inside) < _ROUNDING * tf.norm(inside)
    observation = observation._replace(step=tf.where(rounded, inside, observation.step))

    wide = _extended(_extended(belief.basis, observation.gradient), observation.step)
    # The product of the two bases, as one begins with the other.
    overlap = tf.eye(size + 2, size, dtype=tf.float64) * tf.reduce_sum(belief.basis**2, 1)
    gradient, step = (linalg.matvec(wide, vector) for vector in observation[:2])
    inner, surprise = hessian.symmetric_update(
        _rotated(belief.inner, overlap),
        Observation(_padded(gradient), _padded(step), observation.noise),
        tf.constant([1.0] * (size + 2) + [dimension - size - 2], tf.float64),
    )
    kept = orthonormalize([inner.gradient[:-1], step, *tf.unstack(overlap, axis=1)])[:size]
    return LimitedBelief(kept @ wide, _rotated(inner, kept)), surprise


def expand(belief: LimitedBelief, coordinates: tf.Tensor) -> tf.Tensor:
    return linalg.matvec(belief.basis, coordinates[:-1], transpose_a=True)


def orthonormalize(vectors: list[tf.Tensor]) -> tf.Tensor:
    """Gram-Schmidt, twice. Dependent vectors are skipped, and zero rows fill the end.

    QR would replace a dependent vector by rounding noise, and runs would depend on that.
    """
    rows = functools.reduce(_extended, vectors, vectors[0][None][:0])
    unused = tf.cast(tf.reduce_all(rows == 0, 1), tf.int32)
    return tf.gather(rows, tf.argsort(unused, stable=True))


def _extended(rows: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Adds the unit vector along what is new in `vector`, or zeros if nothing is."""
    residual = vector
    for _ in range(2):
        residual -= linalg.matvec(rows, linalg.matvec(rows, residual), transpose_a=True)
    length = tf.norm(residual)
    new = tf.where(length > _DEPENDENT * tf.norm(vector), residual / length, tf.zeros_like(vector))
    return tf.concat([rows, new[None]], 0)


def _rotated(belief: SymmetricBelief, rotation: tf.Tensor) -> SymmetricBelief:
    rotation = tf.pad(rotation, [[0, 1], [0, 1]])
    new, old = (tf.eye(size, dtype=tf.float64) for size in rotation.shape)

    def rotate(matrix: tf.Tensor) -> tf.Tensor:
        rest = matrix[-1, -1]
        return rest * new + rotation @ (matrix - rest * old) @ tf.transpose(rotation)

    return belief._replace(
        gradient=linalg.matvec(rotation, belief.gradient),
        hessian=rotate(belief.hessian),
        covariance=rotate(belief.covariance),
        factor=rotate(belief.factor),
    )


def _padded(vector: tf.Tensor) -> tf.Tensor:
    return tf.pad(vector, [[0, 1]])
