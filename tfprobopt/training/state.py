"""The variables that hold a pure function's state, each field under its name."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfprobopt.ops import packing
from tfprobopt.ops.buffers import offer
from tfprobopt.training.variables import read, write

_SMALL = 1024  # numbers in a field of the float64 vector


def leaves_by_name(structure: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields the leaves in the order of `tf.nest`, under names such as `state.momenta.0`."""
    if not tf.nest.is_nested(structure):
        yield path, structure
        return
    keys = getattr(structure, "_fields", range(len(structure)))
    items = sorted(structure.items()) if isinstance(structure, dict) else zip(keys, structure)
    for key, part in items:
        yield from leaves_by_name(part, f"{path}.{key}")


@dataclasses.dataclass(frozen=True, eq=False)
class Field:
    """A part of a shared variable, which the host uses like a variable of its own."""

    packed: Any
    start: int
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return self.packed.dtype

    @property
    def _span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> tf.Tensor:
        return tf.reshape(tf.reshape(self.packed, [-1])[self._span], self.shape)

    def numpy(self) -> np.ndarray:
        return self.within(self.packed.numpy())

    def within(self, packed: np.ndarray) -> np.ndarray:
        return packed.ravel()[self._span].reshape(self.shape)

    def assign(self, value: Any) -> None:
        values = self.packed.numpy().copy()
        values.ravel()[self._span] = np.ravel(value)
        self.packed.assign(values)


class WeightField(Field):
    """One of a list that has a tensor for each weight."""

    def assign(self, value: Any) -> None:
        tf.TensorShape(self.shape).assert_is_compatible_with(np.shape(value))
        super().assign(value)


def unowned_variable(name: str, initial: tf.Tensor) -> tf.Variable:
    return tf.Variable(initial, trainable=False)


class StateVariables:
    """Create it eagerly. A step pays for each variable that it touches, so small leaves share them.

    Those that a list holds are packed as the passes over the weights pack them. All other small
    ones are in one float64 vector.

    Attributes:
        by_name: A variable or a `Field` for each leaf of the state.
    """

    def __init__(self, initial: Any, create: Callable = unowned_variable) -> None:
        values = dict(leaves_by_name(initial, "state"))
        self._structure = tf.nest.map_structure(lambda value: value.dtype, initial)
        self._dtypes = {name: value.dtype for name, value in values.items()}
        small = [
            name
            for name, value in values.items()
            if value.shape.num_elements() <= _SMALL and not any(map(str.isdigit, name.split(".")))
        ]
        self._scalars = [name for name in small if not values[name].shape.rank]
        self._vectors = [name for name in small if values[name].shape.rank]
        self._packed = create("state", self._pack(values))
        fields, start = {}, 0
        for name in self._scalars + self._vectors:
            fields[name] = Field(self._packed, start, tuple(values[name].shape))
            start += values[name].shape.num_elements()

        self._packs = []
        for names in _packs(values):
            members = [values[name] for name in names]
            self._packs.append((names, variable := create(names[0], packing.pack(members))))
            for name, start in zip(names, packing.starts(members)):
                fields[name] = WeightField(variable, start, tuple(values[name].shape))
        self._arrays = {name: create(name, v) for name, v in values.items() if name not in fields}
        self.by_name = {name: (fields | self._arrays)[name] for name in values}

    def read(self) -> Any:
        packed, count = tf.convert_to_tensor(self._packed), len(self._scalars)
        values = dict(zip(self._scalars, tf.unstack(packed[:count], count)))
        shapes = [self.by_name[name].shape for name in self._vectors]
        vectors = tf.split(packed, [count, *map(math.prod, shapes)])[1:]
        values |= dict(zip(self._vectors, map(tf.reshape, vectors, shapes)))
        for names, variable in self._packs:
            shapes = [tf.TensorShape(self.by_name[name].shape) for name in names]
            values |= dict(zip(names, packing.unpack(tf.convert_to_tensor(variable), shapes)))
        values |= {name: offer(tf.convert_to_tensor(v), v) for name, v in self._arrays.items()}
        leaves = [tf.cast(values[name], dtype) for name, dtype in self._dtypes.items()]
        return tf.nest.pack_sequence_as(self._structure, leaves)

    def peek(self) -> Any:
        """An eager `read` that is quick: small fields are arrays, and the others stay unread."""
        packed = self._packed.numpy()
        leaves = [
            field.within(packed).astype(dtype.as_numpy_dtype) if type(field) is Field else field
            for field, dtype in zip(self.by_name.values(), self._dtypes.values())
        ]
        return keras.tree.pack_sequence_as(self._structure, leaves)  # far quicker than `tf.nest`

    def write(self, state: Any) -> None:
        values = dict(zip(self._dtypes, tf.nest.flatten(state), strict=True))
        self._packed.assign(self._pack(values))
        for names, variable in self._packs:
            variable.assign(packing.pack(read([values[name] for name in names])))
        write(list(self._arrays.values()), [values[name] for name in self._arrays])

    def _pack(self, values: dict[str, tf.Tensor]) -> tf.Tensor:
        scalars = tf.convert_to_tensor(
            [tf.cast(values[n], tf.float64) for n in self._scalars], tf.float64
        )
        vectors = [tf.reshape(tf.cast(values[name], tf.float64), [-1]) for name in self._vectors]
        return tf.concat([scalars, *vectors], 0)


def _packs(values: dict[str, tf.Tensor]) -> Iterator[list[str]]:
    lists = collections.defaultdict(list)
    for name in values:
        prefix, _, key = name.rpartition(".")
        if key.isdigit():
            lists[prefix].append(name)
    for names in lists.values():
        for indices in packing.groups([values[name] for name in names]):
            yield [names[index] for index in indices]
