"""What an optimizer or an observer declares before a step, so that it pays for no more."""

import enum
import functools
import operator
from collections.abc import Iterable


class Needs(enum.Flag):
    """The optional fields of a `Measurement`. The loss and the gradient come with every step."""

    NOTHING = 0
    LOSS_NOISE = enum.auto()
    SLOPES = enum.auto()
    GRADIENT_NOISE = enum.auto()
    MOMENTS = enum.auto()
    CHECKSUM = enum.auto()
    HALVES = enum.auto()

    # The needs for which a recording sets each of its tools up.
    TAPS = SLOPES | GRADIENT_NOISE | MOMENTS
    GRAPH_WALK = ALL = TAPS | LOSS_NOISE | CHECKSUM


def combine_needs(needs: Iterable[Needs]) -> Needs:
    return functools.reduce(operator.or_, needs, Needs.NOTHING)
