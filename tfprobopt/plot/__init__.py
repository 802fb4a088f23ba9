"""Figures of what the optimizer sees. They need matplotlib, from the `plot` extra."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        '`tfprobopt.plot` needs matplotlib. Run `pip install matplotlib`, or install the "plot" '
        "extra."
    ) from error

from tfprobopt.plot.gradients import gradient_histograms
from tfprobopt.plot.logs import history, signal_to_noise
from tfprobopt.plot.search import line_search

__all__ = ["gradient_histograms", "history", "line_search", "signal_to_noise"]
