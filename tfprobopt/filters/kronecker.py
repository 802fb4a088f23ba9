"""Projects the Hessian filter's covariance back onto one Kronecker product (thesis App. A).

Functions take a `multiplicity` for each coordinate: the number of dimensions that it stands for.
"""

import tensorflow as tf

_POWER_ITERATIONS = 10


def symmetric_part(matrix: tf.Tensor) -> tf.Tensor:
    return (matrix + tf.transpose(matrix)) / 2


def outer(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return left[:, None] * right


def eigh(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Like `tf.linalg.eigh`, but a non-finite matrix gives NaN eigenvalues and no error."""
    finite = tf.math.is_finite(matrix)
    values, vectors = tf.linalg.eigh(tf.where(finite, matrix, tf.zeros_like(matrix)))
    return values + 0 * tf.reduce_sum(matrix), vectors


def nearest_factor(
    pairs: list[tuple[tf.Tensor, tf.Tensor]], start: tf.Tensor, multiplicity: tf.Tensor
) -> tf.Tensor:
    """Returns the positive semidefinite W for which W⊗W is nearest to Σ (L⊗M + M⊗L)/2.

    That is the leading eigenvector of the rearranged sum, found by power iteration from `start`.
    The thesis's SVD would give two unequal factors.
    """
    left, right = (tf.reshape(tf.stack(side), [len(pairs), -1]) for side in zip(*pairs))
    weights = tf.reshape(tf.broadcast_to(multiplicity, start.shape), [-1])
    synthesis, analysis = tf.concat([left, right], 0) / 2, tf.concat([right, left], 0) * weights

    def normalized(vector: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        length = tf.sqrt(tf.reduce_sum(weights * tf.square(vector)))
        return tf.math.divide_no_nan(vector, length), length

    vector, eigenvalue = normalized(tf.reshape(start, [-1]))
    for _ in range(_POWER_ITERATIONS):
        coefficients = tf.linalg.matvec(analysis, vector)
        vector, eigenvalue = normalized(tf.linalg.matvec(synthesis, coefficients, transpose_a=True))
    values, vectors = eigh(symmetric_part(tf.reshape(vector, start.shape)) * tf.sqrt(eigenvalue))
    return tf.matmul(vectors * (tf.nn.relu(values) + 0 * values), vectors, transpose_b=True)
