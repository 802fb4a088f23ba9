"""Finds the variables that a model's training step uses, and those of them that it writes."""

import random
import re
from typing import Any

import keras
import tensorflow as tf

from tfprobopt.patches.private import get_step_counter, list_written_handles, sublayers
from tfprobopt.training.models import learning_rates, optimizers_of
from tfprobopt.training.optimizer import members
from tfprobopt.training.train_function import TrainFunction
from tfprobopt.training.variables import distinct, reader, write


class StepVariables:
    """The traced step knows its variables wherever they are held. An eager step has the model's.

    Attributes:
        by_name: Each replica's variable, named alike in every process: "weight 3", "state 0/1".
        written: The names of those that the step writes.
        train_function: One whose steps do not draw from the random streams of the model's.
    """

    def __init__(self, model: keras.Model, batch: Any) -> None:
        self._model, self.train_function, self._graph = model, model.train_function, None
        if not model.run_eagerly:
            self._graph = self.train_function.trace(batch)
            functions = self._graph.as_graph_def().library.function
            types = {node.op for function in functions for node in function.node_def}
            if any(
                re.match("Random|(Parameterized)?TruncatedNormal|Multinomial", t) for t in types
            ):
                remembered = self.train_function.remembered  # each trace has its own streams
                self.train_function = remembered.setdefault(StepVariables, TrainFunction(model))
        elif model.built and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        self._names: dict[int, tuple[str, tf.Variable]] = {}  # by the id of the handle
        self._list_variables()
        self._is_complete, self.eager_seeds = self._graph is not None, random.Random(__name__)

    def find_new_variables(self) -> bool:
        """Lists those that the first eager step has created, once. Returns whether it did."""
        if self._is_complete:
            return False
        self._list_variables()
        self._is_complete = True
        return True

    def _list_variables(self) -> None:
        model, graph = self._model, self._graph
        optimizers = [
            o for outer in optimizers_of(model) for o in distinct([outer, *members(outer)])
        ]
        attributes = [value for layer in sublayers(model) for value in vars(layer).values()]
        others = [*model.variables, *(v for o in optimizers for v in o.variables)]
        others += [*model.metrics_variables, *(a for a in attributes if isinstance(a, tf.Variable))]
        if graph is not None:
            order = {id(handle): index for index, handle in enumerate(graph.external_captures)}
            others += sorted(
                graph.variables, key=lambda v: order.get(id(self._split([v])[0].handle), -1)
            )
        named = [(f"weight {i}", v) for i, v in enumerate(model.weights)]
        named += [(f"state {'late ' * bool(self._names)}{i}", v) for i, v in enumerate(others)]
        names = self._names
        for name, variable in named:
            for replica, part in enumerate(self._split([variable])):
                names.setdefault(id(part.handle), (f"{name}/{replica}" if replica else name, part))
        self.by_name = dict(names.values())

        rates = {id(part.handle) for part in self._split(learning_rates(model))}
        written = (
            names.keys() - rates if graph is None else set(map(id, list_written_handles(graph)))
        )
        self.written = {name for key, (name, _) in names.items() if key in written}
        self._scalars = [
            v for key, (_, v) in names.items() if key not in written and not v.shape.rank
        ]
        self._counters = self._split(list(map(get_step_counter, optimizers)))
        self.read_settings = reader(self._counters + self._scalars, model.distribute_strategy)

    def _split(self, variables: list[Any]) -> list[tf.Variable]:
        values = (v.value if isinstance(v, keras.Variable) else v for v in variables)
        strategy = self._model.distribute_strategy
        return [part for value in values for part in strategy.experimental_local_results(value)]

    def select_scalars(self, settings: list[tf.Tensor]) -> list[Any]:
        """Returns from `read_settings` the values that only callbacks write, such as a rate."""
        return [value.numpy() for value in settings[len(self._counters) :]]

    def assign_scalars(self, values: list[Any]) -> None:
        write(self._scalars, values)

    def assign_step_counts(self, settings: list[tf.Tensor]) -> None:
        write(self._counters, settings[: len(self._counters)])
