"""Optimizer state that is saved by name, and loaded whole or refused where Keras would skip it."""

import functools
import re
import types
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tfprobopt.optimizers import format_1, soap_layout
from tfprobopt.patches.optimizer import CheckpointEntry
from tfprobopt.training.optimizer import MethodOptimizer
from tfprobopt.training.state import Field, WeightField

FORMAT_VERSION = 2
_REMEDY = (
    "To keep the weights and start a new optimizer afresh, load them before `compile`, or with "
    "`load_model(..., compile=False)`."
)


class SavedOptimizer(MethodOptimizer):
    """`layout` names the method. Its checksum is saved beside the version, as `format`.

    A field of the state that a file lacks starts at zero, so a new one is no change of format. One
    whose name starts with `unsaved` does so after every load.
    """

    def __init__(self, layout: str, /, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layout = layout
        # Keras's and TensorFlow's tracking does not look inside.
        self._loaded = types.SimpleNamespace(
            before_build=None, format=self._own_format(), arrays={}
        )

    def named_variables(self) -> dict[str, Any]:
        return self.keras_variables() | (self.state.by_name if self.built else {})

    def initial_values(self) -> dict[str, Any]:
        """Those of the named variables that do not start at zero."""
        return {}

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        with tf.init_scope():  # a step that is being traced may call this
            self._build_variables(variables)
            # For state trees, which hold nothing but variables.
            self.add_variable((2,), dtype="float64", name="format").assign(self._own_format())
            optional = {
                name: self._create_entry(name) for name in soap_layout.list_layout_names(self)
            }
            arrays = {
                name: variable
                for name, variable in self._saved().items()
                if type(variable) is not Field and name not in optional
            }
            entries = {id(array): _entry(array) for array in arrays.values()}
            by_position = [
                entries[id(old)]
                if id(old) in entries
                else CheckpointEntry(functools.partial(tf.zeros, old.shape, old.dtype), old.assign)
                for old in format_1.variables(self)
            ]
            header = CheckpointEntry(self._small_fields, self._restore_small_fields)
            by_position[format_1.header_index(self)] = header
            by_name = {name: entries[id(array)] for name, array in arrays.items()}
            self.checkpoint_as(by_name | {"_format": header}, by_position, optional)
            self._assign_restored_arrays()
            values, self._loaded.before_build = self._loaded.before_build, None
            if values is not None:
                self.load_own_variables(values)

    def _build_variables(self, variables: Sequence[Any]) -> None:
        super().build(variables)

    def _create_entry(self, name: str) -> CheckpointEntry:
        """Returns the entry of an array whose shape in a checkpoint may differ from its own."""

        def write(value: np.ndarray) -> None:
            self._loaded.arrays[name] = value
            variable = self.named_variables().get(name)
            if variable is not None and tuple(variable.shape) == value.shape:
                variable.assign(value)
            elif self.runs_unattended:  # no later call could assign it
                soap_layout.refuse_traced_step(self)

        return CheckpointEntry(lambda: tf.convert_to_tensor(self.named_variables()[name]), write)

    def _assign_restored_arrays(self) -> None:
        """A checkpoint restores its entries one by one, and the layout follows from them all."""
        arrays, self._loaded.arrays = self._loaded.arrays, {}
        if arrays and not self.runs_unattended:
            with tf.init_scope():
                soap_layout.adopt_layout(self, arrays)
                variables = self.named_variables()
                if any(
                    n not in variables or variables[n].shape != v.shape for n, v in arrays.items()
                ):
                    self._refuse_mismatch()
                for name, value in arrays.items():
                    variables[name].assign(value)

    def _saved(self) -> dict[str, Any]:
        self._assign_restored_arrays()
        return {name: v for name, v in self.named_variables().items() if ".unsaved" not in name}

    def save_own_variables(self, store: Any) -> None:
        own = {name: variable.numpy() for name, variable in self._saved().items()}
        own["format"] = self._loaded.format
        for name, value in (self._loaded.before_build or own).items():
            store[name] = value

    def load_own_variables(self, store: Any) -> None:
        values = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118
        if not values:  # a file of weights alone
            return
        self._check_format(values.get("format", values.get(str(format_1.header_index(self)), ())))
        if not self.built:
            self._loaded.before_build = values
            return
        self._loaded.arrays = {}
        if self._match(values, soap_layout.depends_on_layout) is not None:
            soap_layout.adopt_layout(self, values)
        pairs = self._match(values) if "format" in values else format_1.match(self, values)
        if pairs is None:
            self._refuse_mismatch()
        self._loaded.format, initial = self._own_format(), self.initial_values()
        for name, variable in self.named_variables().items():
            variable.assign(initial.get(name, np.zeros(variable.shape)))
        for variable, value in pairs:
            variable.assign(value)

    def _refuse_mismatch(self) -> NoReturn:
        raise ValueError(
            f"The saved state of optimizer '{self.name}' does not match its variables: it was "
            f"saved with other trainable weights or options. {_REMEDY}"
        )

    def _match(
        self, values: Mapping[str, np.ndarray], is_ignored: Callable = lambda name: False
    ) -> list[tuple[Any, np.ndarray]] | None:
        """Pairs the values with their variables, unless they do not fit."""
        shapes = {n: v.shape for n, v in values.items() if n != "format" and not is_ignored(n)}
        fields = {re.sub(r"\.\d+", "", name) for name in shapes}
        # What was saved before `build` has no dotted name.
        optional = "state." if any("." in name for name in shapes) else "."
        variables = {
            name: variable
            for name, variable in self._saved().items()
            if re.sub(r"\.\d+", "", name) in fields or optional not in name
        }
        if shapes != {name: tuple(variable.shape) for name, variable in variables.items()}:
            return None
        return [(variable, values[name]) for name, variable in variables.items()]

    def _small_fields(self) -> tf.Tensor:
        """For a checkpoint: the format, then the small fields' keys, then their values."""
        fields = {name: field for name, field in self._saved().items() if type(field) is Field}
        keys = np.concatenate([_keys(name, field) for name, field in fields.items()])
        values = [tf.reshape(field, [-1]) for field in fields.values()]
        return tf.concat([self._loaded.format, keys, *values], 0)

    def _restore_small_fields(self, vector: np.ndarray) -> None:
        self._loaded.format, saved = vector[:2], dict(zip(*np.split(vector[2:], 2)))
        # A program may restore only the weights, so the refusal waits for a step if it can.
        if self.runs_unattended:
            self.check_state()
        if vector[0] == 1 and vector[1] == self._own_format()[1]:
            self._loaded.format = self._own_format()  # the rest is read by position
        for name, variable in self.named_variables().items():
            if type(variable) is Field and saved:
                variable.assign([saved.get(key, 0.0) for key in _keys(name, variable)])
            elif ".unsaved" in name:
                variable.assign(np.zeros(variable.shape))

    def check_state(self) -> None:
        self._check_format(self._loaded.format)
        self._assign_restored_arrays()

    def _own_format(self) -> np.ndarray:
        return np.array([FORMAT_VERSION, zlib.crc32(self.layout.encode())], "float64")

    def _check_format(self, saved: Any) -> None:
        if np.shape(saved) != (2,) or saved[1] != self._own_format()[1]:
            raise ValueError(
                f"The saved state is not that of optimizer '{self.name}' "
                f"({self.layout}), but of another optimizer or rule. {_REMEDY}"
            )
        if saved[0] > FORMAT_VERSION:
            raise ValueError(
                f"The saved state of optimizer '{self.name}' has format version {saved[0]:g}, and "
                f"this release reads up to version {FORMAT_VERSION}. Upgrade tfprobopt. {_REMEDY}"
            )


def _entry(variable: Any) -> Any:
    """In a checkpoint, a weight's part of a pack looks like a variable of its own."""
    if not isinstance(variable, WeightField):
        return variable
    return CheckpointEntry(lambda: tf.convert_to_tensor(variable), variable.assign)


def _keys(name: str, field: Field) -> np.ndarray:
    """A number for each element: the name's checksum, then the element's index."""
    return zlib.crc32(name.encode()) * 2.0**16 + np.arange(np.prod(field.shape))
