"""Gives SOAP's state the layout of a file in which other axes of a weight were rotated.

Release 0.5.0 chose the axes by a weight's layer, and for a tied weight by either of its layers.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from tfprobopt.linesearch.directions import sides
from tfprobopt.linesearch.directions.sides import Side
from tfprobopt.linesearch.directions.soap import SOAP, Rotation
from tfprobopt.patches.private import trained_weights

_SLOTS = "state.method.direction.slots"
_ROTATION_ARRAYS = "bases.{}.vectors", "bases.{}.image", "leading_squares.{}"


def depends_on_layout(name: str) -> bool:
    return bool(re.search(rf"{_SLOTS}\.(bases|leading_squares)\.", name))


def list_layout_names(optimizer: Any) -> list[str]:
    """Returns the names of the arrays that any layout of the optimizer's weights may have."""
    search, prefix = _find_search(optimizer)
    indices = range(len(trained_weights(optimizer)) if search else 0)
    return [f"{prefix}.{name.format(index)}" for index in indices for name in _ROTATION_ARRAYS]


def adopt_layout(optimizer: Any, values: Mapping[str, np.ndarray]) -> None:
    """Reshapes the state to hold `values`, if they fit some layout of the optimizer's weights."""
    search, prefix = _find_search(optimizer)
    if search is None:
        return
    rotations: list[Rotation] = []
    for index, weight in enumerate(trained_weights(search)):
        vectors, _, squares = (
            values.get(f"{prefix}.{name.format(len(rotations))}") for name in _ROTATION_ARRAYS
        )
        if vectors is None or squares is None:
            break
        width, rank = vectors.shape
        for side in _list_sides(weight):
            shape = [side.before] * (side.before > 1) + [rank] + [side.after] * (side.after > 1)
            if side.width == width and shape == list(squares.shape):
                rotations.append(Rotation(index, side, rank))
                break
    direction = dataclasses.replace(search.method.direction, rotations=tuple(rotations))
    is_complete = len(rotations) * len(_ROTATION_ARRAYS) == sum(map(depends_on_layout, values))
    if is_complete and direction != search.method.direction:
        if optimizer.runs_unattended:
            refuse_traced_step(optimizer)
        search.replace_method(dataclasses.replace(search.method, direction=direction))
        optimizer.layout_version += 1


def refuse_traced_step(optimizer: Any) -> NoReturn:
    raise ValueError(
        f"The saved state of optimizer '{optimizer.name}' has other shapes than the step that is "
        "already traced. Restore it before the first `training_step`."
    )


def _find_search(optimizer: Any) -> tuple[Any, str]:
    """Returns the optimizer that has the SOAP direction, or None, and the prefix of its slots."""
    is_wrapper = hasattr(optimizer, "wrapped")
    search = optimizer.wrapped() if is_wrapper else optimizer
    direction = getattr(getattr(search, "method", None), "direction", None)
    return search if isinstance(direction, SOAP) else None, "inner." * is_wrapper + _SLOTS


def _list_sides(weight: Any) -> Iterator[Side]:
    yield sides.side_of(weight)
    shape = tuple(weight.shape)
    for start, stop in itertools.combinations(range(len(shape) + 1), 2) if len(shape) > 1 else ():
        yield Side(*map(math.prod, (shape[:start], shape[start:stop], shape[stop:])))
