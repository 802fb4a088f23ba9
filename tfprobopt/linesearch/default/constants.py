"""The default rule's constants. Symbols are those of docs/line-search.md."""

import dataclasses
import math
from typing import Any

from tfprobopt.linesearch.directions.base import Direction


@dataclasses.dataclass(frozen=True)
class Constants:
    # Set by the direction and by the user.
    ambition: float  # A at the start
    normalized: bool  # whether the direction's elements are near ±1, whatever the gradient's
    initial_step_size: float | None = None
    max_step_size: float = math.inf

    # The step size α.
    first_step: float = 0.05  # over the cautious bound; a longer one can wreck pretrained weights
    first_gain: float = 0.03  # that a step should soon reach, as a share of the loss's scale
    first_spread: float = 0.5  # and over S, on top of that
    rise: tuple[float, float] = (3, 0.9)  # α's factor until then, while p stays above this
    least_gain: float = 0.003  # of any step, over S; it keeps α from collapsing
    c1: float = 0.05  # the share of the first slope that a decrease must achieve
    slack: float = 0.1  # the rise of the loss that counts as a decrease, over S
    target_probability: float = 0.97  # lower is bolder
    late_gain: float = 0.5  # of α's logarithm on that probability; higher is faster, and noisier
    early_steps: float = 50  # in which the gain is higher, as the first α is a guess
    attempts: float = 3  # non-finite batches at one point that put the fault on the point
    shrink: float = 0.1  # of α, after those or on a retreat

    # The rate η of the leading sequence.
    small_batch: tuple[float, float] = (128, 1 / 3)  # below this size A falls, by this power
    mean_rate: float = 0.03  # of S and b̄; lower is steadier, and lags more
    annealing: float = 100  # steps after which A falls as 1/√t
    interpolation: tuple[float, float] = (0.005, 0.2)  # the range of m, which is 1 - momentum

    # The bound on η.
    spike: float = 30  # the largest gradient, over its running root mean square, as in Adam
    boldest: float = 0.08  # the longest step, over A and over the weights' scale
    weight_growth: float = 0.75  # the power by which that scale follows them; steps inflate them
    cautious: float = 0.01  # the step that needs no evidence, over the weights' scale
    least_cautious: float = 0.001  # Adam's rate, for weights that are zero or tiny
    cautious_peak: float = 3  # cautious steps that one batch may take at once
    full_progress: float = 0.1  # the fall of the loss, over its spread, that earns the longest step
    agreement: tuple[float, float] = (0.5, 0.75)  # the range in which ρ earns it too
    trial_period: float = 30  # steps over which it is lent, to leave the first plateau
    ordered_share: float = 0.3  # of it, while the batches come in an order
    retreat_share: float = 0.3  # of the bound and of the ceiling that is left after a runaway

    # The boost of each weight tensor.
    most_boost: float = 30  # the largest factor
    boost_rate: float = 0.1  # of the means behind it; lower is steadier, and finds the scale later
    boost_warm_up: float = 16  # slopes over which R comes to be believed
    noise_directions: tuple[float, float] = (50, 500)  # the range of R over which it is allowed
    fresh_slope: tuple[float, float] = (0.5, 0.1)  # that it aims at, over b: first, and late
    boost_period: float = 30  # steps after which it is halfway between the two
    agreement_gain: float = 0.15  # of its logarithm on a tensor's standardised slope
    least_agreement: float = 0.25  # the mean of that slope at which it stays; noise stays below

    # BatchNormalization's statistics. A lag of theirs costs more than their noise.
    statistics_pace: float = 4  # their least rate, over c
    fastest_statistics: float = 0.25  # the most that this asks for

    # The check of the average.
    stall: tuple[float, float] = (8, 0.02)  # steps without a record first: these, and a share of k
    check_interval: float = 7.7  # steps; a whole number could meet the same batch in every epoch
    slope_rate: float = 0.2  # of the mean slope at y
    check_rate: float = 0.25  # of the mean result; lower is steadier, and slower
    lag_threshold: float = 0.4  # on a statistic in [-1, 1]; lower follows drift, and noise, sooner
    lag_gain: float = 3  # how much of the average is dropped above that threshold

    # Changes of the data, and runaways.
    high: float = 4  # deviations by which a loss must rise to count
    alarm: float = 8  # high batches that make an alarm; fewer would mistake rare examples for one
    jump: float = 0.5  # the least rise between two batches, over the loss, that is a jump
    early: float = 100  # steps whose jumps are put down to the first bold steps
    cycle: float = 500  # steps within which a second jump shows an order; slower is a new task
    settling: float = 200  # points that the average needs for a restart to be worth its risk
    ceiling: float = 10  # the rise of the loss, over its first scale, that is a blow-up
    small_step: float = 1e-4  # whose gain is the scale of a loss that is zero
    confirmations: float = 3  # batches on which the safe weights must be better, for a retreat
    runaways: float = 3  # retreats from a blow-up, with no progress between, that end training
    recovery: float = 0.01  # of a runaway, that a step with progress makes up for


def for_direction(direction: Direction, **given: Any) -> Constants:
    few, many = (direction.spread * count for count in Constants.noise_directions)
    normalized = direction.normalized
    constants = Constants(direction.ambition, normalized, noise_directions=(few, many), **given)
    # No running square damps a raw gradient's peaks, or steadies its b̄.
    raw = dataclasses.replace(constants, cautious_peak=2.25, mean_rate=0.05)
    # Along it, a bolder start kills ReLU units, and a boost lets a GAN's players run apart.
    raw = dataclasses.replace(raw, first_spread=0.0, most_boost=1.0)
    return constants if normalized else raw
