"""Reads the backups of format versions 2 and 3: their best weights and their wait."""

import dataclasses

import numpy as np

from tfprobopt.stopping.criterion import State
from tfprobopt.stopping.holdout.progress import Progress


def migrate_state(state: State) -> State:
    """Their estimates came from other rows, so the best weights must be evaluated again."""
    if state["format"][0] == 2:
        epoch, (best_index, best, *_) = state["checks"][0], state["best"]
        wait = state["format"][1] - 1 - best_index
        progress = (
            Progress(epoch, best, epoch - wait, epoch - wait, wait=wait)
            if best_index >= 0
            else Progress(epoch)
        )
    else:
        epoch, start, best, best_epoch, _, reference_epoch, _, _, wait = state["progress"]
        # The starting weights may have been the best.
        progress = Progress(
            epoch, min(start, best), best_epoch * (best <= start), reference_epoch, wait=wait
        )
    weights = {name: value for name, value in state.items() if name.startswith("best ")}
    return weights | {"progress": np.array(dataclasses.astuple(progress))}
