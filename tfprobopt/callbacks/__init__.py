"""Keras callbacks that work with any optimizer."""

from tfprobopt.callbacks.eb_stopping import EBStopping
from tfprobopt.callbacks.gradient_monitor import GradientMonitor

__all__ = ["EBStopping", "GradientMonitor"]
