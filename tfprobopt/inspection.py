"""Per-example statistics of a compiled model, outside training."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfprobopt.moments import BatchStatistics, Recording
from tfprobopt.training.batches import as_batch, forward_loss
from tfprobopt.training.layer_state import preserved
from tfprobopt.training.models import is_built, loss_is_summed


class GradientStatistics(NamedTuple):
    """The lists are aligned with `model.trainable_weights`.

    Attributes:
        loss: The loss as Keras computes it, with its reduction and its penalties.
        loss_variance: The unbiased sample variance of the examples' losses.
        gradients: The dense gradients of `loss`.
        gradient_variances: The unbiased sample variances of the examples' gradients.
        exact: True where a fast exact rule covers the weight. Elsewhere the variance took one
            backward pass for each example, and training has only an unbiased estimate of it.
    """

    loss: tf.Tensor
    loss_variance: tf.Tensor
    gradients: list[tf.Tensor]
    gradient_variances: list[tf.Tensor]
    exact: list[bool]


def gradient_statistics(
    model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None
) -> GradientStatistics:
    """Returns the loss and the gradients on one batch, with their variances over its examples.

    The model runs in training mode. No weight, moving statistic, seed or metric changes.

    Args:
        model: A compiled model.
        x: Arrays or tensors of at least two examples, structured as for `fit`.
        y: The targets.
        sample_weight: Weights that multiply the examples' losses.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1, use_bias=False)])
        >>> model.compile(loss=lambda y_true, y_pred: y_pred)
        >>> x = tf.constant([[1.0], [2.0], [3.0]])
        >>> gradient_statistics(model, x, x).gradient_variances[0].numpy().round(4)
        array([[1.]], dtype=float32)
    """
    statistics = _record(model, (x, y, sample_weight))
    size = int(statistics.size)
    if size < 2:
        raise ValueError(f"A variance needs at least two examples, but `x` has {size}.")
    scale = size if loss_is_summed(model) else 1
    dtype = tf.float64 if model.variable_dtype == "float64" else tf.float32
    return GradientStatistics(
        loss=tf.cast(statistics.loss * scale, dtype),
        loss_variance=tf.cast(statistics.loss_noise * size, dtype),
        gradients=[gradient * scale for gradient in statistics.gradients],
        gradient_variances=[noise * size for noise in statistics.gradient_noise],
        exact=statistics.exact,
    )


def rule_coverage(model: keras.Model, x: Any = None, y: Any = None) -> list[tuple[str, bool]]:
    """Lists each trainable weight's path, and whether it has an exact rule or uses the fallback.

    That depends on how a weight is used, so the model runs once. It need not be compiled.

    Args:
        model: The model.
        x: A few examples. A model that declares its input shapes needs none.
        y: Their targets, to include the compiled loss. Without them only the outputs count.

    Examples:
        >>> layers = [keras.Input((3,)), keras.layers.Dense(1, name="head")]
        >>> rule_coverage(keras.Sequential(layers, name="net"))
        [('net/head/kernel', True), ('net/head/bias', True)]
    """
    if x is None:
        if not getattr(model, "inputs", None):
            raise ValueError("This model does not declare its inputs. Pass a few examples as `x`.")
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        x = keras.tree.map_structure(_placeholder_batch, inputs)
    statistics = _record(model, (x, y, None), outputs_only=y is None)
    return [(weight.path, exact) for weight, exact in zip(statistics.weights, statistics.exact)]


def _placeholder_batch(spec: keras.KerasTensor) -> tf.Tensor:
    return tf.zeros([spec.shape[0] or 2, *(size or 64 for size in spec.shape[1:])], spec.dtype)


def _record(model: keras.Model, data: tuple, outputs_only: bool = False) -> BatchStatistics:
    if not (outputs_only or model.compiled):
        raise ValueError("The model has no loss yet. Call `model.compile(loss=...)` first.")
    batch = as_batch(data)

    def loss() -> tf.Tensor:
        if not outputs_only:
            return forward_loss(model, batch, training=True)
        outputs = keras.tree.flatten(model(batch[0], training=True))
        return tf.add_n([tf.reduce_sum(tf.cast(t, tf.float32)) for t in outputs + model.losses])

    if not is_built(model):
        model(batch[0])
    with preserved(model), Recording(batch, model, summed=loss_is_summed(model)) as recording:
        with tf.GradientTape() as tape:
            value = loss()
        tape.gradient(value, model.trainable_weights)
    return recording.statistics(model.trainable_weights, probes=None)
