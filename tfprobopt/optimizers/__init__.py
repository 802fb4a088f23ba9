"""Keras optimizers: each checks its arguments, chooses a `Method`, and saves its state."""

from tfprobopt.optimizers.adabayes import AdaBayes, AdaBayesFP
from tfprobopt.optimizers.elementwise_eb import ElementwiseEB
from tfprobopt.optimizers.kfgrad import KFGrad
from tfprobopt.optimizers.kfhess import KFHess
from tfprobopt.optimizers.line_search import (
    ProbLineSearch,
    ProbLineSearchRMSprop,
    ProbLineSearchSGD,
    ProbLineSearchSOAP,
)

__all__ = [
    "AdaBayes",
    "AdaBayesFP",
    "ElementwiseEB",
    "KFGrad",
    "KFHess",
    "ProbLineSearch",
    "ProbLineSearchRMSprop",
    "ProbLineSearchSGD",
    "ProbLineSearchSOAP",
]
