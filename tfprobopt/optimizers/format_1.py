"""Reads format 1, which stored an optimizer's variables by position."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfprobopt.patches.private import trained_weights

# The fields of each kind of method, in their order. A name stands for all that begin with it.
_SEARCH = ["search vector", "offsets.trial", "direction.vectors", "direction.slots"]
_ORDERS = {
    "adabayes": ["momenta", "spreads", "steps", "mean_size"],
    "kfgrad": ["belief", "distance", "gain", "steps"],
    "kfhess": ["track", "step", "noise"],
    "full batch": [*_SEARCH, "checksum", "other_checksum"],
    "line search": _SEARCH,
    "elementwise": ["criteria", "steps"],
}
# A search's scalars were one vector. These are its fields, of one number unless it says otherwise.
_VECTOR = """offset_factor length searching positions:8 values:8 slopes:8 count value_noise
    slope_noise position extension settled step_size start_loss descent probability mean_step_size
    mean_descent mean_spread loss_scale failures starts searches evaluations open_evaluations
    accepted_step_size"""


class Converter(NamedTuple):
    """Stands in for a variable that no longer exists."""

    shape: tuple[int, ...]
    dtype: str
    assign: Callable[[np.ndarray], None] = lambda value: None


def header_index(optimizer: Any) -> int:
    return 1 + ("learning_rate" in optimizer.keras_variables())


def match(optimizer: Any, values: Mapping[str, np.ndarray]) -> list[tuple[Any, np.ndarray]] | None:
    """Pairs the values with what takes them, unless they do not fit."""
    targets, header = variables(optimizer), header_index(optimizer)
    if len(values) == header + 1:  # it was saved before `build`
        targets = targets[: header + 1]
    shapes = {str(index): tuple(target.shape) for index, target in enumerate(targets)}
    if values[str(header)][0] != 1 or shapes != {name: v.shape for name, v in values.items()}:
        return None
    return list(zip(targets, map(values.__getitem__, shapes)))


def variables(optimizer: Any) -> list[Any]:
    """Returns what takes each position's value: a variable, a `Field` or a `Converter`."""
    # Full-batch KFHess keeps its search one level down.
    named = {n.replace("method.search.", "method."): v for n, v in optimizer.state.by_name.items()}

    def fields(prefix: str) -> list[Any]:
        return [v for name, v in named.items() if f"{name}.".startswith(f"state.{prefix}.")]

    found = list(optimizer.keras_variables().values())
    found.insert(header_index(optimizer), Converter((2,), "float64"))
    found.append(_vector_of(fields("non_finite") + fields("single")))
    found += [_vector_of(fields("tally"))] * bool(optimizer.gradient_accumulation_steps)
    kind = optimizer.layout.split(",")[0]
    full_batch = kind == "kfhess" and optimizer.full_batch
    for prefix in _ORDERS["full batch" if full_batch else kind]:
        if prefix == "search vector":
            found.append(Converter((47,), "float64", functools.partial(_search, optimizer, named)))
        elif prefix == "offsets.trial" and not fields("method.offsets"):  # they were all zeros
            found += [Converter(tuple(w.shape), w.dtype) for w in trained_weights(optimizer)]
        else:
            found += fields(f"method.{prefix}")
    if kind == "elementwise":
        inner = optimizer.wrapped()
        found += variables(inner) if hasattr(inner, "layout") else inner.variables
    return found


def _vector_of(fields: list[Any]) -> Converter:
    def assign(values: np.ndarray) -> None:
        for field, value in zip(fields, values):
            field.assign(value)

    return Converter((len(fields),), "float64", assign)


def _search(optimizer: Any, named: dict[str, Any], vector: np.ndarray) -> None:
    names, _, sizes = zip(*(field.partition(":") for field in _VECTOR.split()))
    old = dict(zip(names, np.split(vector, np.cumsum([int(size or 1) for size in sizes]))))
    default = optimizer.layout.endswith("default")
    new = _default_rule(optimizer, old) if default else {}
    for name, field in named.items():
        if name.startswith("state.method.rule."):
            value = new.get(name.removeprefix("state.method.rule."), 0.0)
            field.assign(value if default else old[name.rpartition(".")[2]])
    named["state.method.direction.count"].assign(old["starts"])


def _default_rule(optimizer: Any, old: dict[str, np.ndarray]) -> dict[str, Any]:
    """Goes on from the same point, momentum and average. The rest is measured anew."""
    count = sum(np.prod(weight.shape) for weight in trained_weights(optimizer))
    # That format's m was not stored, but followed from this ambition.
    ambition = (26 if optimizer.method.direction.normalized else 42) * count ** (1 / 16)
    ambition = ambition / np.sqrt(100 + old["searches"])
    gain, slope = ambition * old["mean_spread"], old["step_size"] * old["mean_descent"]
    interpolation = np.clip(slope / gain, 0.005, 0.2) if gain > 0 else 0.2
    return {
        "step.target.offset_factor": old["offset_factor"],
        "step.target.length": old["length"],
        "step.moving": old["searching"],
        "step.size": old["length"],
        "step_size.steps": old["starts"],
        "step_size.age": old["starts"],
        "step_size.unbounded": old["step_size"],
        "step_size.mean_descent": old["mean_descent"],
        "step_size.mean_spread": old["mean_spread"],
        "averaging.points": old["searches"],
        "averaging.interpolation": interpolation,
        "averaging.z_factor": 1 / interpolation,
        "accepted_step_size": old["accepted_step_size"],
        "failures": old["failures"],
        "repeats": old["evaluations"] - old["searches"],
    }
