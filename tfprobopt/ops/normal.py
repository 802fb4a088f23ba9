"""Distribution functions of the standard normal in one and two dimensions."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

# Beyond this many standard deviations the tail is zero in float64.
_FAR = 40.0


def _crowded_quadrature(size: int, power: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre on [0, 1] after the substitution u = s^power, which crowds nodes at 0."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    unit = (nodes + 1) / 2
    return unit**power, weights / 2 * power * unit ** (power - 1)


# The integrand below has a boundary layer at 0, as thin as |h - k|.
_NODES, _WEIGHTS = _crowded_quadrature(120, 7)


def normal_cdf(z: tf.Tensor) -> tf.Tensor:
    """Returns P(Z <= z) for a standard normal Z."""
    return 0.5 * tf.math.erfc(z * -math.sqrt(0.5))


def bivariate_normal_cdf(h: Any, k: Any, rho: Any) -> tf.Tensor:
    """Returns P(X <= h, Y <= k) for standard normals X and Y with correlation `rho`.

    The arguments broadcast. Limits may be infinite and `rho` may be -1 or 1; outside that range
    the result is NaN. The absolute error is below 1e-10 in float64. The result has the widest
    floating dtype among the arguments, or float64 if they are all Python numbers.

    For rho >= 0 it integrates the density over the correlation, from `rho` to 1 (Plackett's
    identity), in the variable u = sqrt((1 - rho) / (1 + rho)):

        Phi(min(h, k)) - 1/pi * int exp(-(1 + u²)((h - k)²/u² + (h + k)²)/8) / (1 + u²) du

    Examples:
        >>> round(float(bivariate_normal_cdf(0.0, 0.0, 0.5)), 6)
        0.333333
    """
    dtypes = [tf.as_dtype(value.dtype) for value in (h, k, rho) if hasattr(value, "dtype")]
    dtype = max((d for d in dtypes if d.is_floating), key=lambda d: d.size, default=tf.float64)
    h, k, rho = (
        tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
        for value in (h, k, rho)
    )
    h, k = tf.clip_by_value(h, -_FAR, _FAR), tf.clip_by_value(k, -_FAR, _FAR)

    negative = rho < 0
    k = tf.where(negative, -k, k)
    upper = tf.sqrt((1 - tf.abs(rho)) / (1 + tf.abs(rho)))
    u_squared = tf.maximum(tf.square(upper[..., None] * _NODES), 1e-300)
    distance = tf.square(h - k)[..., None] / u_squared + tf.square(h + k)[..., None]
    density = tf.exp(-(1 + u_squared) * distance / 8) / (1 + u_squared)
    integral = upper * tf.reduce_sum(density * _WEIGHTS, axis=-1) / math.pi

    aligned = normal_cdf(tf.minimum(h, k)) - integral
    probability = tf.where(negative, normal_cdf(h) - aligned, aligned)
    return tf.cast(tf.clip_by_value(probability, 0.0, 1.0), dtype)
