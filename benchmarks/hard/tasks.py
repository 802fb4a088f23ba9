"""Kinds of hard data. Each function draws a `Task` from a random generator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from sklearn import datasets, metrics, preprocessing

from benchmarks import data

Random = np.random.Generator
Error = Callable[[np.ndarray], float]
TEST_SIZE = 10_000


class Phase(NamedTuple):
    """One call of `fit`."""

    x: np.ndarray
    y: np.ndarray
    steps: int
    shuffle: bool = True
    class_weight: dict[int, float] | None = None
    sample_weight: np.ndarray | None = None


class Task(NamedTuple):
    """`error` judges the model's outputs on `x_test`. `start` replaces its initial weights."""

    phases: list[Phase]
    x_test: np.ndarray
    error: Error
    start: list[np.ndarray] | None = None


def squared_error(truth: np.ndarray) -> Error:
    return lambda outputs: np.mean((outputs[:, 0] - truth) ** 2)


def cross_entropy(y: np.ndarray) -> Error:
    return lambda logits: -np.mean(special.log_softmax(logits, 1)[np.arange(len(y)), y])


def error_rate(y: np.ndarray) -> Error:
    return lambda logits: np.mean(logits.argmax(1) != y)


def ranking_error(y: np.ndarray, score: Callable) -> Error:
    return lambda logits: 1 - score(y, logits[:, 0])


def features(random: Random, size: int, width: int = 8) -> np.ndarray:
    return random.normal(size=(size, width)).astype("float32")


def smooth(x: np.ndarray) -> np.ndarray:
    return np.tanh(x[:, 0] + x[:, 1]) + 0.5 * x[:, 2]


def kinked(x: np.ndarray) -> np.ndarray:
    return x[:, 0] + abs(x[:, 1])


def product(x: np.ndarray) -> np.ndarray:
    return 0.7 * x[:, 0] * x[:, 1] + np.sin(x[:, 2]) + 0.4 * x[:, 3]


def digits(random: Random) -> data.Arrays:
    x, y = datasets.load_digits(return_X_y=True)
    order = random.permutation(len(x))
    return (x[order] / 16).astype("float32"), y[order]


def _balanced(x: np.ndarray, y: np.ndarray, steps: int, weights: str | None) -> Phase:
    counts = np.bincount(y)
    factors = len(y) / len(counts) / counts
    return Phase(
        x,
        y,
        steps,
        class_weight=dict(enumerate(factors)) if weights == "class" else None,
        sample_weight=factors[y] if weights == "sample" else None,
    )


def rare_shifted(random: Random, rate: float, size: int, steps: int, weights: str | None) -> Task:
    """Positives are shifted in two of eight features. The error is 1 - ROC AUC."""

    def draw(count: int, share: float) -> data.Arrays:
        y = (random.permutation(count) < share * count).astype("int32")
        x = features(random, count)
        x[:, :2] += 1.5 * y[:, None]
        return x, y

    x_test, y_test = draw(TEST_SIZE, 0.5)
    phase = _balanced(*draw(size, rate), steps, weights)
    return Task([phase], x_test, ranking_error(y_test, metrics.roc_auc_score))


def rare_clusters(random: Random, rate: float, size: int, steps: int, weights: str | None) -> Task:
    """Two clusters a class, in 30 features. The error is 1 - average precision."""
    options = {"n_informative": 10, "flip_y": 0, "class_sep": 1.2}
    x, y = datasets.make_classification(
        size + 60_000, 30, weights=[1 - rate], random_state=random.integers(2**31), **options
    )
    x = preprocessing.scale(x).astype("float32")
    error = ranking_error(y[size:], metrics.average_precision_score)
    return Task([_balanced(x[:size], y[:size], steps, weights)], x[size:], error)


def long_tailed(random: Random, rarest: float, steps: int, weights: str | None) -> Task:
    """Fashion-MNIST's classes thin out geometrically. The error rate is on balanced classes."""
    (x, y), (x_test, y_test) = data.small_fashion()
    kept = random.random(len(y)) < random.permutation(np.geomspace(1, rarest, 10))[y]
    return Task([_balanced(x[kept], y[kept], steps, weights)], x_test, error_rate(y_test))


def uneven_sample_weights(random: Random, spread: float, size: int, steps: int) -> Task:
    """Log-normal weights, as from inverse propensities."""
    x, x_test = features(random, size), features(random, TEST_SIZE)
    y, weights = product(x) + random.normal(0, 0.3, size), random.lognormal(0, spread, size)
    phase = Phase(x, y, steps, sample_weight=weights)
    return Task([phase], x_test, squared_error(product(x_test)))


def noisy_targets(
    random: Random, mean: Callable, draw: Callable[[Random, Any], Any], size: int, steps: int
) -> Task:
    """The error is from the true mean, so that the noise does not hide it."""
    x, x_test = features(random, size), features(random, TEST_SIZE)
    return Task([Phase(x, draw(random, mean(x)), steps)], x_test, squared_error(mean(x_test)))


def sentinels(
    random: Random, where: str, value: float, when: float | None, steps: int, share: float = 0
) -> Task:
    """One batch holds `value` once, after the fraction `when` of the steps; or a `share` of the
    training rows do. `where` is "label" or "feature". The error is the loss on clean rows."""
    x = features(random, 4096 + TEST_SIZE)
    y = smooth(x) + random.normal(0, 0.2, len(x))
    clean, spoiled = (x[:4096], y[:4096]), (x[:4096].copy(), y[:4096].copy())
    column = spoiled[1] if where == "label" else spoiled[0][:, 1]
    column[: max(1, round(share * 4096))] = value
    phases = [Phase(*spoiled, steps)]
    if when is not None:
        before = round(when * steps)
        phases = [Phase(*clean, before), Phase(*spoiled, 1, False), Phase(*clean, steps - before)]
    return Task([phase for phase in phases if phase.steps], x[4096:], squared_error(y[4096:]))


def sentinels_in_digits(random: Random, value: float, share: float, steps: int) -> Task:
    x, y = digits(random)
    rows = np.flatnonzero(random.random(1200) < share)
    x[rows, random.integers(64, size=len(rows))] = value
    return Task([Phase(x[:1200], y[:1200], steps)], x[1200:], error_rate(y[1200:]))


def unscaled(
    random: Random, steps: int, widest: float = 1, scale: float = 1, shift: float = 0
) -> Task:
    """Features with units from 1 to `widest`, and targets with a `scale` and a `shift`."""
    x = features(random, 8000 + TEST_SIZE)
    y = shift + scale * (smooth(x) + random.normal(0, 0.2, len(x)))
    if widest > 1:
        x = ((x + 2) * random.permutation(np.geomspace(1, widest, 8))).astype("float32")
    return Task([Phase(x[:8000], y[:8000], steps)], x[8000:], squared_error(y[8000:]))


def raw_pixels(random: Random, steps: int) -> Task:
    (x, y), (x_test, y_test) = data.small_fashion()
    return Task([Phase(255 * x, y, steps)], 255 * x_test, cross_entropy(y_test))


def sorted_by_class(random: Random, source: str, steps: int) -> Task:
    x, y = digits(random) if source == "digits" else data.small_fashion()[0]
    size = 1216 if source == "digits" else 6400
    order = np.argsort(random.permutation(10)[y[:size]])
    test = slice(size, size + TEST_SIZE)
    return Task([Phase(x[order], y[order], steps, False)], x[test], error_rate(y[test]))


def sorted_regression(random: Random, by_target: bool, size: int, steps: int) -> Task:
    x = features(random, size + TEST_SIZE)
    y = kinked(x) + random.normal(0, 0.3, len(x))
    order = np.argsort(y[:size] if by_target else x[:size, 1])
    return Task([Phase(x[order], y[order], steps, False)], x[size:], squared_error(y[size:]))


def noise_free(random: Random, mean: Callable, steps: int) -> Task:
    return noisy_targets(random, mean, lambda _, truth: truth, 4096, steps)


def memorised(random: Random, size: int, steps: int) -> Task:
    x, y = digits(random)
    return Task([Phase(x[:size], y[:size], steps)], x[size:], error_rate(y[size:]))


def more_digits(random: Random, size: int, steps: Sequence[int]) -> Task:
    """A perfect fit of `size` digits, then the others. The error is the loss on those."""
    x, y = digits(random)
    phases = [Phase(x[:size], y[:size], steps[0]), Phase(x[size:], y[size:], steps[1])]
    return Task(phases, x[size:], cross_entropy(y[size:]))


def new_function(
    random: Random, old: Callable, new: Callable, noise: float, steps: Sequence[int]
) -> Task:
    """The old function has no noise, so that it can be fitted perfectly."""
    x = features(random, 4096 + TEST_SIZE)
    y = new(x) + random.normal(0, noise, len(x))
    phases = [Phase(x[:4096], old(x[:4096]), steps[0]), Phase(x[:4096], y[:4096], steps[1])]
    return Task(phases, x[4096:], squared_error(y[4096:]))


def new_classes(random: Random, known: int, steps: Sequence[int]) -> Task:
    (x, y), (x_test, y_test) = data.small_fashion()
    early = random.permutation(10)[y] < known
    phases = [Phase(x[early], y[early], steps[0]), Phase(x, y, steps[1])]
    return Task(phases, x_test, cross_entropy(y_test))


def relabelled(random: Random, classes: int, steps: Sequence[int]) -> Task:
    """Some `classes` swap their labels."""
    (x, y), (x_test, y_test) = data.small_fashion()
    names, moved = np.arange(10), random.permutation(10)[:classes]
    names[moved] = np.roll(moved, 1)
    phases = [Phase(x, y, steps[0]), Phase(x, names[y], steps[1])]
    return Task(phases, x_test, cross_entropy(names[y_test]))


def inverted_pixels(random: Random, steps: Sequence[int]) -> Task:
    (x, y), (x_test, y_test) = data.small_fashion()
    phases = [Phase(x, y, steps[0]), Phase(1 - x, y, steps[1])]
    return Task(phases, 1 - x_test, cross_entropy(y_test))


def drifting(random: Random, turn: float, batch: int, steps: int, classify: bool = False) -> Task:
    """The truth turns by the angle `turn` over the stream, and is tested where it ends."""
    size = batch * steps
    x = features(random, size + TEST_SIZE)
    angle = turn * np.minimum(np.arange(len(x)) / size, 1)
    y = np.cos(angle) * x[:, 0] + np.sin(angle) * x[:, 3] + 0.5 * abs(x[:, 1])
    y += random.normal(0, 0.3, len(x))
    y = np.digitize(y, [0, 0.8]) if classify else y
    error = (cross_entropy if classify else squared_error)(y[size:])
    return Task([Phase(x[:size], y[:size], steps, False)], x[size:], error)


def at_the_optimum(random: Random, width: int, classes: int, steps: int) -> Task:
    """The model starts as the network that made the targets."""
    sizes = [(8, width), (width, classes)]
    hidden, head = (random.normal(0, 1.5 * size[0] ** -0.5, size) for size in sizes)
    x = features(random, 20_000 + TEST_SIZE)
    outputs = np.maximum(x @ hidden, 0) @ head
    if classes > 1:
        y = np.argmax(outputs + random.gumbel(size=outputs.shape), 1)
    else:
        y = outputs[:, 0] + random.normal(0, 0.1, len(x))
    error = (cross_entropy if classes > 1 else squared_error)(y[20_000:])
    start = [hidden, np.zeros(width), head, np.zeros(classes)]
    return Task([Phase(x[:20_000], y[:20_000], steps)], x[20_000:], error, start)
