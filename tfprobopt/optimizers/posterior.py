"""Beliefs as distributions of TensorFlow Probability, which is optional and slow to import."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfprobopt.ops.tensors import Tensors


def normals(optimizer: Any, moments: Callable[[], tuple[Tensors, Tensors]]) -> list[Any]:
    """Returns a `Normal` for each weight, from a function that gives means and variances."""
    try:
        import tensorflow_probability as tfp

        normal = tfp.distributions.Normal
    except ImportError as error:
        raise ImportError(
            "Posteriors need TensorFlow Probability. Install tfprobopt's `tfp` extra, or run "
            "`pip install 'tensorflow-probability[tf]'`."
        ) from error
    if not optimizer.built:
        raise ValueError(f"Optimizer '{optimizer.name}' has no belief yet. Train with it first.")
    means, variances = moments()
    return [normal(m, tf.cast(tf.sqrt(v), m.dtype)) for m, v in zip(means, variances)]
