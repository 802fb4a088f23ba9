"""Times several `fit` calls that take turns, so that a machine's drift affects all alike."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np


class _Turn(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.go, self.next, self.seconds = threading.Semaphore(0), None, []

    def on_epoch_begin(self, epoch, logs=None):
        if not self.go.acquire(timeout=600):
            raise TimeoutError("Another contender failed.")
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds.append(time.perf_counter() - self._start)
        self.next.go.release()


def epoch_seconds(contenders, data, rounds):
    """Runs `rounds` epochs of each (model, callbacks), after one that traces.

    Returns the seconds of each, as an array of shape (contenders, rounds).
    """
    turns = [_Turn() for _ in contenders]
    for turn, following in zip(turns, turns[1:] + turns[:1]):
        turn.next = following
    with ThreadPoolExecutor(len(turns)) as pool:
        # One iterator serves all epochs, as making and ending one on replicas takes long.
        options = {
            "epochs": rounds + 1,
            "steps_per_epoch": len(data),
            "verbose": 0,
            "shuffle": False,
        }
        runs = [
            pool.submit(model.fit, data.repeat(), callbacks=[*callbacks, turn], **options)
            for (model, callbacks), turn in zip(contenders, turns)
        ]
        turns[0].go.release()
        for run in runs:
            run.result()
    return np.array([turn.seconds[1:] for turn in turns])
