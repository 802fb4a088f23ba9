"""A figure of how mini-batch gradients are distributed."""

import itertools
import math
import textwrap
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from matplotlib import pyplot
from matplotlib.figure import Figure

from tfprobopt import arguments
from tfprobopt.inspection import gradient_statistics
from tfprobopt.moments.recording import batch_size as size_of
from tfprobopt.plot.sampling import sample_batches
from tfprobopt.training.batches import forward_loss
from tfprobopt.training.layer_state import preserved
from tfprobopt.training.models import weights_by_layer


def gradient_histograms(
    model: keras.Model,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    batches: int = 200,
) -> Figure:
    """Draws, for one weight of each layer, the histogram of its gradient over many batches.

    Over it lie two Gaussians (Mahsereci, Fig. 24): the fit to all the batches, and the one that the
    variance within a single batch predicts. The weight is that of median variance in the layer's
    first variable. The model does not change.

    Args:
        model: A compiled model.
        x: The inputs, or a dataset or generator of batches, as for `fit`.
        y: The targets.
        sample_weight: Weights that multiply the examples' losses.
        batch_size: For arrays, the size of the batches to draw; 32.
        batches: How many batches to draw.
    """
    arguments.integer("batches", batches, 2)
    stream = sample_batches(model, x, y, sample_weight, batch_size)
    first = next(stream)
    size = int(size_of(first))
    variances = gradient_statistics(model, *keras.utils.unpack_x_y_sample_weight(first))[3]
    layers = weights_by_layer(model, model.trainable_weights)
    weights = [model.trainable_weights[indices[0]] for indices in layers.values()]
    spreads = [np.sqrt(np.ravel(variances[indices[0]]) / size) for indices in layers.values()]
    elements = list(map(_median_element, spreads))

    def gradients(batch: Any) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = forward_loss(model, batch, training=True)
        found = tape.gradient(loss, weights, unconnected_gradients="zero")
        return [tf.reshape(tf.convert_to_tensor(g), [-1])[i] for g, i in zip(found, elements)]

    if not model.run_eagerly:
        gradients = tf.function(gradients, autograph=False, reduce_retracing=True)
    with preserved(model):
        drawn = itertools.islice(itertools.chain([first], stream), batches)
        samples = np.array([gradients(batch) for batch in drawn if size_of(batch) == size], float)

    columns = min(len(layers), max(3, math.ceil(math.sqrt(len(layers)) * 0.7)))
    rows = math.ceil(len(layers) / columns)
    figure = pyplot.figure(figsize=(max(7, 2.5 * columns), 1 + 1.9 * rows), layout="constrained")
    legend: dict[str, Any] = {}
    for place, (name, spread, element) in enumerate(zip(layers, spreads, elements)):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.set_title(textwrap.fill(name, 32), fontsize=8, parse_math=False, usetex=False)
        _draw(axes, samples[:, place], spread[element])
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles))
    figure.supxlabel(f"Gradient of a batch of {size}")
    figure.supylabel("Density")
    if legend:
        figure.legend(list(legend.values()), list(legend), loc="outside upper center", ncols=3)
    return figure


def _median_element(spreads: np.ndarray) -> int:
    """Of those that vary at all; a dead unit's weights would show nothing."""
    alive = np.count_nonzero(spreads > 0)
    return int(np.argsort(-spreads)[alive // 2])


def _draw(axes: Any, samples: np.ndarray, predicted_spread: float) -> None:
    axes.set_yticks([])
    axes.tick_params(labelsize=7)
    samples = samples[np.isfinite(samples)]
    if len(np.unique(samples)) < 2:
        axes.text(0.5, 0.5, "no variation", ha="center", transform=axes.transAxes)
        return
    axes.hist(samples, 25, density=True, color="0.75", label="batches")
    mean, spread = samples.mean(), samples.std(ddof=1)
    grid = np.linspace(min(samples.min(), mean - 3 * spread), max(samples.max(), mean + 3 * spread))
    for width, style, label in [
        (spread, "C0-", "Gaussian fit"),
        (predicted_spread, "C1--", "predicted from one batch"),
    ]:
        if width > 0:
            density = np.exp(-(((grid - mean) / width) ** 2) / 2) / (width * math.sqrt(math.tau))
            axes.plot(grid, density, style, label=label)
    axes.locator_params("x", nbins=3)
    axes.ticklabel_format(axis="x", scilimits=(-2, 3))
    axes.xaxis.get_offset_text().set_fontsize(7)
