"""The belief over the loss along a line: a once-integrated Wiener process (thesis §7.2)."""

from typing import NamedTuple

import tensorflow as tf

from tfprobopt.ops.normal import normal_cdf

# The process starts this far before t = 0, which leaves value and slope at 0 free.
_OFFSET = 10.0
# Keeps the Gram matrix of noise-free, nearly coincident observations factorisable.
_JITTER = 1e-13


class Observations(NamedTuple):
    """Noisy values and slopes in float64 buffers, of which the first `count` entries are used."""

    positions: tf.Tensor
    values: tf.Tensor
    slopes: tf.Tensor
    count: tf.Tensor  # type: ignore[assignment]
    value_noise: tf.Tensor
    slope_noise: tf.Tensor

    @property
    def used(self) -> tf.Tensor:
        return tf.range(self.positions.shape[0]) < self.count

    def head(self, size: int) -> Observations:
        """Returns the same observations in shorter buffers."""
        return self._replace(
            positions=self.positions[:size], values=self.values[:size], slopes=self.slopes[:size]
        )

    def append(self, position: tf.Tensor, value: tf.Tensor, slope: tf.Tensor) -> Observations:
        slot = tf.equal(tf.range(self.positions.shape[0]), self.count)
        return self._replace(
            positions=tf.where(slot, position, self.positions),
            values=tf.where(slot, value, self.values),
            slopes=tf.where(slot, slope, self.slopes),
            count=self.count + 1,
        )


class Surrogate(NamedTuple):
    """The process given the observations. `whitener` is the inverse Cholesky factor."""

    observations: Observations
    whitener: tf.Tensor
    whitened: tf.Tensor


def prior_covariance(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Covariance of [values, slopes] at `first` (..., m) and `second` (..., n): (..., 2m, 2n)."""
    a, b = first[..., :, None] + _OFFSET, second[..., None, :] + _OFFSET
    low = tf.minimum(a, b)
    half_square = tf.square(low) / 2
    value_value = half_square * (low * (2 / 3) + tf.abs(a - b))
    value_slope = a * low - half_square
    slope_value = b * low - half_square
    return tf.concat(
        [tf.concat([value_value, value_slope], -1), tf.concat([slope_value, low], -1)], -2
    )


def condition(observations: Observations) -> Surrogate:
    """Conditions the process on the observations. A failed factorisation yields NaNs."""
    size = observations.positions.shape[0]
    used = tf.tile(tf.cast(observations.used, tf.float64), [2])
    gram = prior_covariance(observations.positions, observations.positions)
    noise = tf.repeat(tf.stack([observations.value_noise, observations.slope_noise]), size)
    diagonal = used * (noise + _JITTER * tf.linalg.diag_part(gram)) + (1 - used)
    factor = tf.linalg.cholesky(gram * used * used[:, None] + tf.linalg.diag(diagonal))
    whitener = tf.linalg.triangular_solve(factor, tf.linalg.diag(used))
    observed = tf.concat([observations.values, observations.slopes], 0)
    return Surrogate(observations, whitener, tf.linalg.matvec(whitener, observed))


def predict(surrogate: Surrogate, positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Joint belief over [values, slopes] at `positions` (..., n): mean and covariance."""
    cross = prior_covariance(positions, surrogate.observations.positions)
    gain = tf.matmul(cross, surrogate.whitener, transpose_b=True)
    mean = tf.reduce_sum(gain * surrogate.whitened, -1)
    return mean, prior_covariance(positions, positions) - tf.matmul(gain, gain, transpose_b=True)


def cubic_minima(surrogate: Surrogate) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds the mean's local minimum between each pair of neighbouring observations.

    Returns a position for each cell from left to right, and whether it is such a minimum.
    """
    observations = surrogate.observations
    last = tf.reduce_max(observations.positions)
    knots = tf.sort(tf.where(observations.used, observations.positions, last))
    values, slopes = tf.split(predict(surrogate, knots)[0], 2)

    # In a cell the mean is the cubic value + slope·s + quadratic·s² + cubic·s³, for s in [0, 1].
    width = knots[1:] - knots[:-1]
    rise = values[1:] - values[:-1]
    slope, end_slope = slopes[:-1] * width, slopes[1:] * width
    quadratic = 3 * rise - 2 * slope - end_slope
    cubic = slope + end_slope - 2 * rise
    root = tf.sqrt(tf.square(quadratic) - 3 * cubic * slope)
    # Two forms of one root; each is free of cancellation on its side.
    fraction = tf.where(
        quadratic > 0, -slope / (quadratic + root), (root - quadratic) / (3 * cubic)
    )
    found = (width > 0) & (fraction > 0) & (fraction < 1)
    return tf.where(found, knots[:-1] + fraction * width, knots[1:]), found


def expected_improvement(mean: tf.Tensor, variance: tf.Tensor, best: tf.Tensor) -> tf.Tensor:
    """Returns E[max(best - f, 0)] for a Gaussian f (Eq. 112)."""
    deviation = tf.sqrt(tf.maximum(variance, 1e-200))
    z = (best - mean) / deviation
    density = tf.exp(-tf.square(z) / 2) * 0.3989422804014327
    return deviation * (z * normal_cdf(z) + density)
