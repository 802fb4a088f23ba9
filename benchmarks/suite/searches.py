"""The line searches beside default Adam, whose time stands for that of a tuned run."""

import keras

import tfprobopt
from benchmarks.suite.problems import PROBLEMS, initial_weights
from benchmarks.suite.trainer import Trainer
from tfprobopt.ops.compilation import release_old_traces

SEARCHES = {f"ProbLineSearch{name}": name.lower() for name in ("SOAP", "RMSprop", "SGD")}


def _start_up(trainer: Trainer) -> float:
    for _ in range(2):  # or it would share what another search has compiled
        keras.backend.clear_session()
        release_old_traces()
    return trainer.compile_seconds()


def side_by_side(problem: str) -> dict:
    """The contenders take turns within one process, so that their times compare."""
    optimizers = {"Adam": keras.optimizers.Adam()}
    optimizers |= {name: tfprobopt.ProbLineSearch(direction=d) for name, d in SEARCHES.items()}
    trainers = {name: Trainer(PROBLEMS[problem], made) for name, made in optimizers.items()}
    results = {
        name: {"start-up": _start_up(trainer), "losses": [], "curves": [], "seconds": []}
        for name, trainer in trainers.items()
    }
    for seed in range(PROBLEMS[problem].seeds):
        for trainer in trainers.values():
            trainer.reset(initial_weights(problem, seed))
        turns = [
            [(seconds, trainer.test_loss()) for seconds, trainer in zip(turn, trainers.values())]
            for turn in zip(*(trainer.turns(seed) for trainer in trainers.values()))
        ]
        for result, run in zip(results.values(), zip(*turns)):
            seconds, curve = zip(*run)
            result["seconds"].append(seconds)
            result["curves"].append(curve)
            result["losses"].append(curve[-1])
    return {"methods": results}
