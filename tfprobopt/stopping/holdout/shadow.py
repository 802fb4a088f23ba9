"""A second copy of the training state, which is swapped into the model's variables to be used."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.patches.temporary import use_eager_seeds
from tfprobopt.stopping.criterion import State
from tfprobopt.training.batches import MIN_LOOP_LENGTH, stack_batches
from tfprobopt.training.step_variables import StepVariables


class Shadow:
    """Has its own value of each variable that the step writes. The others stay shared.

    Attributes:
        values: By the names in `variables.by_name`.
    """

    def __init__(self, variables: StepVariables, stored: State) -> None:
        """Copies the model's state, except where `stored` has a value."""
        self._variables, self.values = variables, {}
        for name, variable in variables.by_name.items():
            value = stored.get(name, stored.get(name.partition("/")[0]))  # or the first replica's
            if value is not None and variable.shape == value.shape:
                self.values[name] = value
        self.add_new_variables()

    def add_new_variables(self) -> None:
        names = self._variables.written - self.values.keys()
        self.values |= self._read(names)

    def _read(self, names: Iterable[str]) -> State:
        return {name: tf.convert_to_tensor(self._variables.by_name[name]) for name in names}

    def read_weights(self) -> State:
        """Returns the weights that are in the model's variables now, and that this shadow owns."""
        return self._read(name for name in self.values if name.startswith("weight"))

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Gives the model this state, and afterwards its own again, whatever happens."""
        variables = self._variables.by_name
        own = self._read(variables)
        try:
            _assign(variables, self.values)
            with use_eager_seeds(self._variables.eager_seeds):
                yield
        finally:
            try:
                _assign(variables, own)
            except KeyboardInterrupt:
                _assign(variables, own)
                raise

    def train(
        self, model: keras.Model, batches: Iterator[tuple[int, Any]], settings: Sequence[Any]
    ) -> None:
        """Trains on `batches`, each after an index into `settings`, the shared scalars' values."""
        variables, scalars = self._variables, list(map(self._variables.select_scalars, settings))
        is_long = len(settings) >= 4 * MIN_LOOP_LENGTH and model.steps_per_execution == 1
        length = MIN_LOOP_LENGTH if is_long else model.steps_per_execution
        with self.activate():
            self.values = dict.fromkeys(self.values)  # so that the steps can overwrite in place
            variables.assign_step_counts(settings[0])  # a schedule follows the model's steps
            for values, run in itertools.groupby(batches, lambda pair: scalars[pair[0]]):
                variables.assign_scalars(values)
                for group in itertools.batched((batch for _, batch in run), length, strict=False):
                    stacked = stack_batches(model, group, length)
                    for call in (
                        [[one] for one in group] if isinstance(stacked, list) else [stacked]
                    ):
                        variables.train_function.train(call)
            self.values = self._read(self.values)


def _assign(variables: dict[str, tf.Variable], values: State) -> None:
    for name, value in values.items():
        variables[name].assign(value, read_value=False)
