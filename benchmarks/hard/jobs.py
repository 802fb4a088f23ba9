"""The jobs. The default rule's constants are chosen on `TUNING` alone."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.hard import tasks
from benchmarks.hard.tasks import Random, Task, kinked, product, smooth


@dataclasses.dataclass(frozen=True)
class Job:
    """A task, and the network that learns it.

    Attributes:
        head: The output and its loss: "mse", "huber", "poisson", "binary" or "softmax".
        body: "relu", "tanh", "batch norm" or "convolution".
        scaled: Whether the inputs are of about unit scale. If not, SGD gets them standardised.
    """

    task: Callable[[Random], Task]
    widths: tuple[int, ...]
    head: str = "mse"
    outputs: int = 1
    batch: int = 32
    body: str = "relu"
    scaled: bool = True


@dataclasses.dataclass(frozen=True)
class Game:
    """A GAN, which learns the two-dimensional samples that `draw(random, size)` gives."""

    draw: Callable[[Random, int], np.ndarray]
    widths: tuple[int, ...]
    steps: int
    batch: int = 64
    scaled: bool = True


def _rare(task: Callable, rate: float, size: int, steps: int, weights: str | None = None):
    return partial(task, rate=rate, size=size, steps=steps, weights=weights)


def _targets(mean: Callable, draw: Callable, size: int, steps: int):
    return partial(tasks.noisy_targets, mean=mean, draw=draw, size=size, steps=steps)


def _sentinels(where: str, value: float, steps: int, when: float | None = None, share: float = 0):
    return partial(tasks.sentinels, where=where, value=value, when=when, steps=steps, share=share)


def _rate(x: np.ndarray) -> np.ndarray:
    return np.exp(x[:, 0] - 0.5)


def _other_rate(x: np.ndarray) -> np.ndarray:
    return np.exp(0.6 * smooth(x) + 0.3 * x[:, 4])


def _linear(x: np.ndarray) -> np.ndarray:
    return x @ np.linspace(-1, 1, 8)


def _claims(random: Random, mean: np.ndarray) -> np.ndarray:
    return (random.random(len(mean)) < mean / 30) * random.gamma(2, 15, len(mean))


def _blob(random: Random, size: int) -> np.ndarray:
    return random.normal([2, -1], [0.5, 1], (size, 2))


def _two_blobs(random: Random, size: int) -> np.ndarray:
    return random.normal(random.choice([-1.5, 1.5], (size, 1)), 0.3, (size, 2))


def _arc(random: Random, size: int) -> np.ndarray:
    position = random.normal(size=size)
    return random.normal(np.c_[position + 1, 0.5 * position**2 - 2], 0.3)


def _ring(random: Random, size: int) -> np.ndarray:
    angle = random.uniform(0, 2 * np.pi, size)
    return random.normal(2 * np.c_[np.cos(angle), np.sin(angle)], 0.2)


_binary, _ten = partial(Job, head="binary"), partial(Job, head="softmax", outputs=10)
_shifted, _clusters = tasks.rare_shifted, tasks.rare_clusters

TUNING: dict[str, Job | Game] = {
    "0.2% positives, class weights": _binary(_rare(_shifted, 0.002, 12800, 800, "class"), (16,)),
    "0.5% positives, class weights, batch 2,048": _binary(
        _rare(_clusters, 0.005, 30000, 450, "class"), (64, 64), batch=2048
    ),
    "0.1% positives, batch 256": _binary(_rare(_shifted, 0.001, 60000, 1000), (32,), batch=256),
    "5% positives, sample weights, batch 8": _binary(
        _rare(_clusters, 0.05, 6000, 2000, "sample"), (32,), batch=8
    ),
    "Long tail, class weights": _ten(
        partial(tasks.long_tailed, rarest=0.01, steps=1500, weights="class"), (64,), batch=64
    ),
    "Targets 99% zero": Job(
        _targets(_rate, lambda r, mean: 100.0 * (r.random(len(mean)) < mean / 100), 4000, 1250),
        (16,),
    ),
    "Student-t noise": Job(
        _targets(kinked, lambda r, mean: mean + r.standard_t(2, len(mean)), 4000, 1250), (16,)
    ),
    "Pareto targets": Job(
        _targets(_other_rate, lambda r, mean: mean * r.pareto(2, len(mean)), 16000, 1000),
        (32, 32),
        batch=64,
    ),
    "Counts, Poisson loss": Job(_targets(_rate, Random.poisson, 8000, 1250), (32,), "poisson"),
    "Label 9999 in the first batch": Job(_sentinels("label", 9999, 1000, when=0), (32,)),
    "Feature -9999 in a late batch": Job(_sentinels("feature", -9999, 1500, when=0.9), (32,)),
    "Label -999 in 0.1% of the rows": Job(_sentinels("label", -999, 1500, share=0.001), (32,)),
    "Features up to 10,000": Job(
        partial(tasks.unscaled, steps=1500, widest=1e4), (32, 32), scaled=False
    ),
    "Targets near 200,000": Job(
        partial(tasks.unscaled, steps=1500, scale=5e4, shift=2e5), (32, 32)
    ),
    "Digits sorted by class": _ten(
        partial(tasks.sorted_by_class, source="digits", steps=1140), (32,)
    ),
    "Rows sorted by target": Job(
        partial(tasks.sorted_regression, by_target=True, size=3200, steps=1000), (32,)
    ),
    "Rows sorted by target, 1,000 batches a pass": Job(
        partial(tasks.sorted_regression, by_target=True, size=32000, steps=2000), (32,)
    ),
    "Almost pure noise": Job(
        _targets(kinked, lambda r, mean: r.normal(mean, 5), 4000, 1250), (32,)
    ),
    "No noise": Job(partial(tasks.noise_free, mean=kinked, steps=3000), (16,)),
    "New digits after a perfect fit": _ten(
        partial(tasks.more_digits, size=256, steps=(3000, 1500)), (32,)
    ),
    "Five new classes": _ten(partial(tasks.new_classes, known=5, steps=(2000, 300)), (32,)),
    "All labels change": _ten(partial(tasks.relabelled, classes=10, steps=(5000, 200)), (32,)),
    "Drifting regression": Job(partial(tasks.drifting, turn=2, batch=32, steps=3000), (16,)),
    "Regression from its optimum": Job(
        partial(tasks.at_the_optimum, width=16, classes=1, steps=200), (16,)
    ),
    "GAN on a blob": Game(_blob, (32,), 2000),
    "GAN on two blobs": Game(_two_blobs, (32, 32), 1500),
    "0.1% positives, sample weights, batch 8": _binary(
        _rare(_shifted, 0.001, 32000, 4000, "sample"), (24, 24), batch=8
    ),
    "Rows sorted by a feature": Job(
        partial(tasks.sorted_regression, by_target=False, size=9600, steps=1200), (24, 24)
    ),
    "300 digits memorised": _ten(partial(tasks.memorised, size=300, steps=3000), (64, 32)),
    "One new class": _ten(partial(tasks.new_classes, known=9, steps=(3000, 200)), (48,), batch=64),
    "GAN on a ring": Game(_ring, (32, 32), 2000, batch=128),
}

HELD_OUT: dict[str, Job | Game] = {
    "0.15% positives, class weights, batch 8": _binary(
        _rare(_shifted, 0.0015, 24000, 4500, "class"), (32,), batch=8
    ),
    "1% positives, batch 1,024": _binary(_rare(_clusters, 0.01, 40000, 600), (48,), batch=1024),
    "2% positives, class weights, BatchNorm": _binary(
        _rare(_clusters, 0.02, 20000, 800, "class"), (48, 48), batch=128, body="batch norm"
    ),
    "Long tail, batch 16": _ten(
        partial(tasks.long_tailed, rarest=0.02, steps=2500, weights=None), (48, 48), batch=16
    ),
    "Long tail, sample weights, convolutions": _ten(
        partial(tasks.long_tailed, rarest=0.005, steps=600, weights="sample"),
        (8, 16),
        batch=64,
        body="convolution",
    ),
    "Log-normal sample weights": Job(
        partial(tasks.uneven_sample_weights, spread=2.5, size=10000, steps=1500), (32, 32)
    ),
    "Claims, 96% zero": Job(_targets(_other_rate, _claims, 20000, 900), (32, 16), batch=128),
    "Pareto noise, tanh": Job(
        _targets(product, lambda r, mean: mean + r.pareto(1.5, len(mean)) - 2, 10000, 2000),
        (32,),
        batch=16,
        body="tanh",
    ),
    "Overdispersed counts": Job(
        _targets(_other_rate, lambda r, mean: r.poisson(r.gamma(0.2, 5 * mean)), 12000, 1000),
        (24, 24),
        "poisson",
        batch=64,
    ),
    "Label 1e6 in a late batch": Job(_sentinels("label", 1e6, 1500, when=0.8), (24, 24), batch=64),
    "Feature 1e5 in the first batch": Job(
        _sentinels("feature", 1e5, 800, when=0), (24, 24), batch=16
    ),
    "Feature -999 in 1% of the rows, Huber": Job(
        _sentinels("feature", -999, 1500, share=0.01), (32,), "huber", scaled=False
    ),
    "Pixel 999 in 1% of the digits": _ten(
        partial(tasks.sentinels_in_digits, value=999, share=0.01, steps=1200), (48,), scaled=False
    ),
    "Pixels up to 255": _ten(
        partial(tasks.raw_pixels, steps=1000), (64, 32), batch=64, scaled=False
    ),
    "Targets near 0.001": Job(partial(tasks.unscaled, steps=1500, scale=1e-3, shift=1e-3), (32,)),
    "Clothes sorted by class": _ten(
        partial(tasks.sorted_by_class, source="fashion", steps=1000), (48,), batch=64
    ),
    "Rows sorted by target, 60 batches a pass": Job(
        partial(tasks.sorted_regression, by_target=True, size=3840, steps=900), (24, 24), batch=64
    ),
    "500 digits memorised": _ten(
        partial(tasks.memorised, size=500, steps=2500), (48, 48), batch=64
    ),
    "New function after a perfect fit": Job(
        partial(tasks.new_function, old=_linear, new=product, noise=0.2, steps=(3000, 500)), (32,)
    ),
    "Three new classes": _ten(partial(tasks.new_classes, known=7, steps=(2500, 250)), (40, 40)),
    "Two labels swap": _ten(partial(tasks.relabelled, classes=2, steps=(4000, 300)), (48, 32)),
    "Pixels invert": _ten(partial(tasks.inverted_pixels, steps=(3000, 300)), (48,), batch=16),
    "Drifting classes": Job(
        partial(tasks.drifting, turn=3, batch=64, steps=4000, classify=True),
        (32,),
        "softmax",
        outputs=3,
        batch=64,
    ),
    "Classifier from its optimum": Job(
        partial(tasks.at_the_optimum, width=48, classes=5, steps=100), (48,), "softmax", outputs=5
    ),
    "GAN on an arc": Game(_arc, (24, 24), 2000),
}
JOBS = TUNING | HELD_OUT
