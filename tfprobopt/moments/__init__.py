"""Per-example statistics of a backward pass (Mahsereci, ch. 5)."""

from tfprobopt.moments.measurement import RATIO_PROBES, Measurement, measure
from tfprobopt.moments.needs import Needs
from tfprobopt.moments.recording import Recording
from tfprobopt.moments.rules import LayerCall, register_rule
from tfprobopt.moments.statistics import BatchStatistics
from tfprobopt.moments.terms import Outer

__all__ = [
    "RATIO_PROBES",
    "BatchStatistics",
    "LayerCall",
    "Measurement",
    "Needs",
    "Outer",
    "Recording",
    "measure",
    "register_rule",
]
