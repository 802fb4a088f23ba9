"""The suite's tables and figure, from its results alone."""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
from matplotlib.figure import Figure

from benchmarks import publish
from benchmarks.suite import ablations
from benchmarks.suite.problems import HELD_OUT, PROBLEMS, TUNING
from benchmarks.suite.searches import SEARCHES
from benchmarks.suite.trainer import CHECKPOINTS

SOAP, RMSPROP, SGD = SEARCHES
MATRIX_PEERS = ["Tuned SOAP", "Tuned Muon"]
PEERS = ["Adam", "Tuned Adam", *MATRIX_PEERS, "Tuned SGD", "Schedule-Free", "Prodigy"]
SETS = {"Held out": HELD_OUT, "Tuning": TUNING}
Runs = dict[str, dict]  # those on one problem, by method


def write(results: list[dict]) -> None:
    tables(results, "benchmarks/training.md")
    publish.figure("suite", _curves(_by_problem(results, HELD_OUT)))


def _by_problem(results: list[dict], names: Iterable[str]) -> dict[str, Runs]:
    found = {name: {r["method"]: r for r in results if r["problem"] == name} for name in names}
    return {name: runs for name, runs in found.items() if SOAP in runs}


def _loss(run: dict) -> float:
    return np.mean(run["losses"])


def _curve(run: dict) -> np.ndarray:
    return np.mean(run["curves"], 0)


def _seconds(run: dict) -> np.ndarray:
    return np.mean(run["seconds"], 0).cumsum()


def _steps_to_target(runs: Runs, method: str) -> float:
    """The share of the run after which the seeds' mean curve is at tuned Adam's final loss."""
    curve, target = _curve(runs[method]), _loss(runs["Tuned Adam"])
    if not (reached := np.flatnonzero(curve <= target)).size:
        return math.inf
    around = [reached[0], max(reached[0] - 1, 0)]
    return np.interp(target, curve[around], np.take(CHECKPOINTS, around))


def _time_to_target(runs: Runs, method: str) -> float:
    """Over the time of Adam's whole run. Both include the start-up."""
    ours, adam = runs[method], runs["Adam"]
    seconds = np.interp(_steps_to_target(runs, method), CHECKPOINTS, _seconds(ours), right=math.inf)
    return (ours["start-up"] + seconds) / (adam["start-up"] + _seconds(adam)[-1])


def _over_matrix_peers(runs: Runs, pick: Callable[[np.ndarray], float]) -> float:
    best = min((pick(_curve(runs[p])) for p in MATRIX_PEERS if p in runs), default=math.nan)
    return pick(_curve(runs[SOAP])) / best


def _cost(runs: Runs, method: str, peer: str) -> float:
    return _seconds(runs[method])[-1] / _seconds(runs[peer])[-1]


_GOALS: dict[str, Callable[[Runs], float]] = {
    "Steps": lambda runs: _steps_to_target(runs, SOAP),
    "Time": lambda runs: _time_to_target(runs, SOAP),
    "Final loss": lambda runs: _over_matrix_peers(runs, lambda curve: curve[-1]),
    "Best loss": lambda runs: _over_matrix_peers(runs, min),
    "Step cost": lambda runs: _cost(runs, SOAP, RMSPROP),
    "Step cost over Adam's": lambda runs: _cost(runs, SOAP, "Adam"),
    "RMSprop's steps": lambda runs: _steps_to_target(runs, RMSPROP),
}


def _cell(ratio: float) -> str:
    return "" if math.isnan(ratio) else "never" if math.isinf(ratio) else f"{ratio:.2f}"


def tables(results: list[dict], page: str | None) -> None:
    table, summary = functools.partial(publish.table, page), []
    for label, names in SETS.items():
        if not (found := _by_problem(results, names)):
            continue
        goals = np.array([[goal(runs) for goal in _GOALS.values()] for runs in found.values()])
        lines = [
            [name, f"{_seconds(runs['Adam'])[-1]:.0f} s", *map(_cell, ratios)]
            for (name, runs), ratios in zip(found.items(), goals)
        ]
        for name, statistic in {"**Median**": np.median, "**Worst**": np.max}.items():
            lines.append([name, "", *map(_cell, statistic(goals, 0))])
        table(f"goals, {label.lower()}", ["Problem", "Adam's run", *_GOALS], lines)

        peers = [peer for peer in PEERS if any(peer in runs for runs in found.values())]
        lines = [[name, *_losses(runs, [*SEARCHES, *peers])] for name, runs in found.items()]
        ours = [f"Ours, {name.removeprefix('ProbLineSearch')}" for name in SEARCHES]
        table(label.lower(), ["Problem", *ours, *peers], lines)
        summary += [[label, p, *(_wins(found.values(), s, p) for s in SEARCHES)] for p in peers]
    table("summary", ["Set", "Peer", *(f"`{name}`" for name in SEARCHES)], summary)

    ablated = _by_problem(results, ablations.PROBLEMS)
    lines = [
        [change, *(_cell(_loss(runs[change]) / _loss(runs[SOAP])) for runs in ablated.values())]
        for change in ablations.ABLATIONS
    ]
    table("ablations", ["Change", *ablated], lines)


def _losses(runs: Runs, methods: list[str]) -> list[str]:
    means = {method: _loss(runs[method]) for method in methods if method in runs}
    cells = {
        method: f"**{mean:#.3g}**" if mean == min(means.values()) else f"{mean:#.3g}"
        for method, mean in means.items()
    }
    return [cells.get(method, "") for method in methods]


def _wins(problems: Iterable[Runs], method: str, peer: str) -> str:
    ratios = np.array(
        [_loss(runs[method]) / _loss(runs[peer]) for runs in problems if peer in runs]
    )
    return f"{sum(ratios < 1)} of {len(ratios)}, {np.median(ratios):.2f}, {ratios.max():.2f}"


def _curves(problems: dict[str, Runs]) -> Figure:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    colors = {SOAP: "C0", RMSPROP: "C9", "Tuned SOAP": "C1", "Tuned Muon": "C2", "Adam": "0.6"}
    for axes, (name, runs) in zip(figure.subplots(2, 3).flat, problems.items()):
        steps, target = np.multiply(CHECKPOINTS, PROBLEMS[name].steps), _loss(runs["Tuned Adam"])
        for method, color in colors.items():
            width = 2.5 if method == SOAP else 1.2
            axes.plot(steps, _curve(runs[method]), color=color, linewidth=width, label=method)
        axes.axhline(target, color="k", linestyle="--", linewidth=1, label="Tuned Adam at its end")
        low = min(_curve(runs[method]).min() for method in colors)
        axes.set(title=name, xlim=(0, None), ylim=(0.98 * low, max(1.2 * target, 2 * target - low)))
    figure.supxlabel("Steps")
    figure.supylabel("Test loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure
