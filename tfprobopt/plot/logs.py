"""Figures of what `fit` has logged."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
from matplotlib import colormaps, colors, pyplot, ticker
from matplotlib.figure import Figure

from tfprobopt.callbacks.gradient_monitor import SNR_PREFIX

type Logs = keras.callbacks.History | Mapping[str, Sequence[float]]

_PANELS: dict[str, dict[str, str | None]] = {
    "Loss": {"loss": "training", "val_loss": "validation or holdout"},
    "Step size": {"step_size": None, "learning_rate": None},
    "Evaluations\nper search": {"evaluations_per_search": None},
    "Stopping\ncriterion": {"eb_criterion": None},
    "Gradient\nnoise scale": {"noise_scale": None},
}
_MAY_BE_LOGARITHMIC = ("Loss", "Step size", "Gradient\nnoise scale")


def history(history: Logs) -> Figure:
    """Draws the loss, step size, evaluations per search, stopping criterion and noise scale.

    There is a panel for each that the run logged. Lines mark an early stop and the epoch kept.

    Args:
        history: What `fit` returned. Its `history` dictionary does too, but cannot tell the stop.
    """
    epochs, logs = _read(history)
    panels = {title: lines for title, lines in _PANELS.items() if lines.keys() & logs.keys()}
    if not panels:
        raise ValueError(f"The history has no loss or step size to draw, only {list(logs)}.")
    figure, grid = pyplot.subplots(
        len(panels), squeeze=False, sharex=True, figsize=(7, 1 + 1.6 * len(panels))
    )
    figure.set_layout_engine("constrained")
    marks = _marks(history, epochs, logs)
    for axes, (title, lines) in zip(grid[:, 0], panels.items()):
        drawn = [name for name in lines if name in logs]
        for name in drawn:
            # Keras logs validation only every `validation_freq` epochs.
            stride = max(len(epochs) // len(logs[name]), 1)
            at = epochs[stride - 1 :: stride][: len(logs[name])]
            axes.plot(at, logs[name], label=lines[name], marker="." if len(at) < 30 else None)
        values = np.concatenate([logs[name] for name in drawn])
        values = values[np.isfinite(values)]
        if title in _MAY_BE_LOGARITHMIC and values.size and 0 < 10 * values.min() < values.max():
            axes.set_yscale("log")
        for label, (epoch, style) in marks.items():
            axes.axvline(epoch, color="0.3", linestyle=style, linewidth=1, label=label)
        axes.set_ylabel(title)
    if grid[0, 0].get_legend_handles_labels()[0]:
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    grid[-1, 0].set_xlabel("Epoch")
    grid[-1, 0].xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _marks(history: Logs, epochs: np.ndarray, logs: dict) -> dict[str, tuple[int, str]]:
    marks = {}
    if epochs[-1] < (getattr(history, "params", None) or {}).get("epochs", 0):
        marks[f"stopped after epoch {epochs[-1]}"] = (epochs[-1], "--")
    if kept := int(logs.get("kept_epoch", [0])[-1]):
        marks[f"kept epoch {kept}"] = (kept, ":")
    return marks


def signal_to_noise(history: Logs) -> Figure:
    """Draws each layer's signal-to-noise ratio over the epochs, one row a layer.

    Args:
        history: What `fit` returned from a run with `GradientMonitor`, or its dictionary.
    """
    epochs, logs = _read(history)
    rows = {name[len(SNR_PREFIX) :]: v for name, v in logs.items() if name.startswith(SNR_PREFIX)}
    if not rows:
        raise ValueError(
            "The history has no signal-to-noise ratios. Pass `callbacks=[GradientMonitor()]` to "
            "`fit`."
        )
    width = 7 + 0.07 * max(map(len, rows))
    figure, axes = pyplot.subplots(figsize=(width, 1.6 + 0.17 * len(rows)), layout="constrained")
    scale = colors.LogNorm(1e-2, 1e2)
    mesh = axes.pcolormesh(
        np.append(epochs, epochs[-1] + 1) - 0.5,
        np.arange(len(rows) + 1) - 0.5,
        np.clip(list(rows.values()), scale.vmin, scale.vmax),
        norm=scale,
        cmap=colormaps["RdBu"].with_extremes(bad="0.6"),
    )
    axes.set_yticks(range(len(rows)), list(rows), fontsize=8, parse_math=False, usetex=False)
    axes.invert_yaxis()
    axes.set(xlabel="Epoch", ylabel="Layer")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    label = "Signal-to-noise ratio of a batch's gradient (grey: no gradient)"
    figure.colorbar(mesh, label=label, location="top", extend="both", aspect=40, pad=0.01)
    return figure


def _read(history: Logs) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the epochs, counted from 1, and the logs."""
    logs = {name: np.asarray(v) for name, v in getattr(history, "history", history).items()}
    length = max(map(len, logs.values()), default=0)
    if not length:
        raise ValueError("The history is empty. Pass what `model.fit` returned.")
    return np.array(getattr(history, "epoch", range(length))) + 1, logs
