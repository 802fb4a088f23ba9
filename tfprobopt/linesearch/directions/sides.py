"""Which axes of a weight SOAP rotates, and with how many eigenvectors."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

# These set the shapes of saved state, so a change to them is a change of format.
_MOST_VECTORS = 32  # each costs five products a weight; whole bases up to 256 trained no better
_WIDEST = 8192  # a wider side is a vocabulary, whose factor is nearly diagonal
# Numbers for each weight. With the search's four, the state stays under three times Adam's two.
_BUDGET = 1.8


class Side(NamedTuple):
    """A weight's shape, with the axes that are rotated merged into the middle one."""

    before: int
    width: int
    after: int


def side_of(weight: Any) -> Side:
    """Returns the axes that meet the layer's inputs, or else the last. A vector has none.

    They follow from the weight's shape and name alone, so the state's shapes never depend on how
    or when the optimizer is built.
    """
    shape = tuple(weight.shape)
    if len(shape) > 2 and shape[-1] == 1:
        shape = shape[:-1]  # a depthwise kernel is positions by channels
    last = len(shape) - 1
    spans = [(0, last), (last, last + 1)] if last > 0 else []
    if len(weight.shape) == 3 and (shape[0] == max(shape) or _is_attention_input(weight)):
        # A projection into heads. Of its first two axes, the narrower one counts the heads.
        spans[0] = (0, 1) if shape[0] >= shape[1] else (1, 2)
    if "embeddings" in weight.name:
        spans = spans[1:]
    if weight.name == "bias":  # that of attention or of a GRU has two axes
        spans = []
    for start, stop in spans:
        side = Side(*map(math.prod, (shape[:start], shape[start:stop], shape[stop:])))
        if 1 < side.width <= _WIDEST:
            return side
    return Side(1, 1, math.prod(shape))


def _is_attention_input(weight: Any) -> bool:
    return bool(re.search("(^|/)(query|key|value)/kernel$", getattr(weight, "path", "")))


def plan(weights: Sequence[Any]) -> list[tuple[Side, int]]:
    """Gives every side the same number of vectors, as far as its width and the budget allow."""
    sides = list(map(side_of, weights))

    def with_at_most(vectors: int) -> list[tuple[Side, int]]:
        return [(side, min(vectors, side.width) if side.width > 1 else 0) for side in sides]

    def size(ranked: list[tuple[Side, int]]) -> int:
        return sum(rank * (2 * side.width + side.before * side.after) for side, rank in ranked)

    budget = _BUDGET * sum(map(math.prod, sides))
    return next(p for p in map(with_at_most, range(_MOST_VECTORS, -1, -1)) if size(p) <= budget)
