"""Train Keras models with no learning rate and no validation set."""

import importlib
from types import ModuleType

from tfprobopt import filters, layers, ops
from tfprobopt.callbacks import EBStopping, GradientMonitor
from tfprobopt.inspection import GradientStatistics, gradient_statistics, rule_coverage
from tfprobopt.moments import BatchStatistics, LayerCall, Outer, Recording, register_rule
from tfprobopt.optimizers import (
    AdaBayes,
    AdaBayesFP,
    ElementwiseEB,
    KFGrad,
    KFHess,
    ProbLineSearch,
    ProbLineSearchRMSprop,
    ProbLineSearchSGD,
    ProbLineSearchSOAP,
)
from tfprobopt.stopping.result import Estimate, StoppingResult
from tfprobopt.training.step import training_step

__all__ = [
    "AdaBayes",
    "AdaBayesFP",
    "BatchStatistics",
    "EBStopping",
    "ElementwiseEB",
    "Estimate",
    "GradientMonitor",
    "GradientStatistics",
    "KFGrad",
    "KFHess",
    "LayerCall",
    "Outer",
    "ProbLineSearch",
    "ProbLineSearchRMSprop",
    "ProbLineSearchSGD",
    "ProbLineSearchSOAP",
    "Recording",
    "StoppingResult",
    "filters",
    "gradient_statistics",
    "layers",
    "ops",
    "register_rule",
    "rule_coverage",
    "training_step",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # on first use, as matplotlib is optional
        return importlib.import_module("tfprobopt.plot")
    raise AttributeError(f"module 'tfprobopt' has no attribute {name!r}")
