"""The leading eigenvectors P of a factor L = mean GG′, by orthogonal iteration. L is never formed.

The columns of P are orthonormal or zero. Tensors may have leading axes, for a stack of bases.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

_INDEPENDENT = 1e-4  # the least share of a column that is new; below it the rest is rounding


class Basis(NamedTuple):
    vectors: tf.Tensor  # P
    image: tf.Tensor  # LP, as a running mean


def iterate(basis: Basis, diagonal: tf.Tensor) -> Basis:
    """Orthonormalises LP. If that fails, P stays. `diagonal` is that of L outside the span of P."""
    dtype = basis.vectors.dtype
    wide = dtype if dtype == tf.float64 else tf.float32
    old, image, diagonal = (tf.cast(tensor, wide) for tensor in (*basis, diagonal))
    # A zero column starts anywhere among the inputs that have had a gradient.
    used = tf.reduce_any(old != 0, -2, keepdims=True)
    guess = np.random.default_rng(0).normal(size=old.shape[-2:]) * diagonal[..., None]
    columns = tf.where(used, image, guess)
    sizes = tf.reduce_max(tf.abs(columns), -2, keepdims=True)

    vectors, triangle = tf.linalg.qr(tf.math.divide_no_nan(columns, sizes))
    new = tf.abs(tf.linalg.diag_part(triangle))[..., None, :]
    # Rounding must not leak into an input without a gradient, where RMSprop would amplify it.
    vectors *= tf.cast((new > _INDEPENDENT) & tf.reduce_any(columns != 0, -1, True), wide)
    # As far as they are eigenvectors, this is their image. It keeps the memory of the mean.
    image = vectors * tf.where(used, new * sizes, 0)
    finite = tf.reduce_all(tf.math.is_finite(image) & tf.math.is_finite(columns), [-2, -1], True)
    found = tf.where(finite, vectors, old), tf.where(finite, image, 0)
    return Basis(*(tf.cast(tensor, dtype) for tensor in found))
