"""`Model.set_state_tree`, which in Keras skips every path that it does not know."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from tfprobopt.training.optimizer import method_optimizers
from tfprobopt.training.step import build_optimizer

_KEY, _NAME_SUFFIX = "optimizer_variables", re.compile(r"_(\d+)")


def set_state_tree(original: Callable, model: keras.Model, state_tree: Mapping[str, Any]) -> None:
    """Sets the state of this package's optimizers whole, or raises before it assigns anything."""
    if not (method_optimizers(getattr(model, "optimizer", None)) and _KEY in state_tree):
        return original(model, state_tree)
    values = {
        "/".join(path): value for path, value in keras.tree.flatten_with_path(state_tree[_KEY])
    }
    if len(values) > len(model.optimizer.variables):
        build_optimizer(model.optimizer, model)
    has_format = any(map(_is_format, values))  # the trees of release 0.5.0 have none
    variables = {
        v.path: v for v in model.optimizer.variables if has_format or not _is_format(v.path)
    }
    pairs = list(zip(_sort_paths(variables), _sort_paths(values)))
    if len(variables) != len(values) or not all(
        _NAME_SUFFIX.sub("", own) == _NAME_SUFFIX.sub("", saved)
        and tuple(variables[own].shape) == tuple(np.shape(values[saved]))
        and (not _is_format(own) or np.array_equal(variables[own], values[saved]))
        for own, saved in pairs
    ):
        raise ValueError(
            f"The state tree's `{_KEY}` are not those of optimizer '{model.optimizer.name}': they "
            "are from another optimizer, direction or rule, or for other weights. To set only the "
            f"weights, remove that key. Received: {_KEY} of {list(state_tree[_KEY])}"
        )
    original(model, {**state_tree, _KEY: {own: values[saved] for own, saved in pairs}})


def _is_format(path: str) -> bool:
    return path.endswith("/format")


def _sort_paths(paths: Iterable[str]) -> list[str]:
    """Keras numbers the names in a process, so only the order of the numbers is comparable."""
    return sorted(
        paths, key=lambda p: (_NAME_SUFFIX.sub("", p), list(map(int, _NAME_SUFFIX.findall(p))))
    )
