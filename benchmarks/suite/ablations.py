"""`ProbLineSearchSOAP` with one part of its rule changed."""

import dataclasses
import math
from typing import Any

import tfprobopt
from benchmarks.suite.problems import TUNING, initial_weights
from benchmarks.suite.trainer import Trainer

PROBLEMS = ["Logistic regression", "Tabular regression", "BatchNorm MLP"]
# Changes to the default rule's constants; None is the published rule.
ABLATIONS: dict[str, dict[str, Any] | None] = {
    "Momentum fixed at 0.9": {"interpolation": (0.1, 0.1)},
    "The ambition does not fall": {"annealing": math.inf},
    "No boost": {"most_boost": 1.0},
    "No bound on the steps": {"cautious": 1e6},
    "No slack": {"slack": 0.0},
    "The published rule": None,
}


def ablated(problem: str, method: str) -> dict:
    changes = ABLATIONS[method]
    optimizer = tfprobopt.ProbLineSearchSOAP(rule="default" if changes else "published")
    if changes:
        constants = dataclasses.replace(optimizer.method.constants, **changes)
        optimizer.method = dataclasses.replace(optimizer.method, constants=constants)
    trainer = Trainer(dataclasses.replace(TUNING[problem], xla=False), optimizer)
    trainer.reset(initial_weights(problem, 0))
    return {"losses": [trainer.train(0)]}
