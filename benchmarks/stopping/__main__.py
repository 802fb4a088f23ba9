"""Runs the stopping benchmark in about 40 minutes on two cores, and writes its tables."""

import functools

import numpy as np

from benchmarks import publish, runner
from benchmarks.stopping import full_batch, runs
from benchmarks.stopping.held_out import HELD_OUT
from benchmarks.stopping.runs import TUNING

METHODS = ["`EBStopping()`", "Split and refit", "Split", '`"epoch"`', "No stopping"]
PEERS = "plain", "split", "epoch"
table = functools.partial(publish.table, "benchmarks/stopping.md")


def measure(workers: int, seeds: list[int]) -> list[dict]:
    """The tuning problems take the first seed. Peers that are published do not run again."""
    jobs = runner.grid(problem=HELD_OUT, seed=seeds) + runner.grid(problem=TUNING, seed=seeds[:1])
    peers = publish.load_current_results("stopping")
    missing = [job for job in jobs if not runner.column(peers, "plain", **job)]
    peers += runner.run("stopping_peers", runs.peers, missing, workers)
    return [
        job | {name: runner.column(peers, name, **job)[0] for name in PEERS} | row
        for job, row in zip(jobs, runner.run("stopping_ours", runs.ours, jobs, workers))
    ]


def excesses(row: dict) -> list[float]:
    """Over the best epoch of the plain run, in the order of `METHODS`."""
    plain, split = row["plain"]["losses"], row["split"]
    losses = [row["ours"]["loss"], plain[split["kept"]], split["loss"], row["epoch"]["loss"]]
    return [100 * (loss - min(plain)) / abs(min(plain)) for loss in [*losses, plain[-1]]]


def refit_seconds(row: dict) -> float:
    return row["split"]["seconds"] + row["plain"]["seconds"][row["split"]["kept"]]


def report(results: list[dict]) -> None:
    sets = {"Held out": HELD_OUT, "Tuning": TUNING}
    found = {
        name: np.mean([excesses(row) for row in results if row["problem"] == name], 0)
        for name in runs.PROBLEMS
    }
    statistics = {"mean": np.mean, "median": np.median, "worst": np.max}
    columns = {
        f"{title}: {what}": statistic([found[name] for name in names], 0)
        for title, names in sets.items()
        for what, statistic in statistics.items()
    }
    rows = [[m, *(f"{c[place]:.1f}" for c in columns.values())] for place, m in enumerate(METHODS)]
    table("summary", ["Method", *columns], rows)
    for title, problems in sets.items():
        rows = [[n, p.optimizer, *(f"{e:.1f}" for e in found[n])] for n, p in problems.items()]
        table(title.lower(), ["Problem", "Optimizer", *METHODS], rows)
    held_out = [row for row in results if row["problem"] in HELD_OUT]
    table("more", ["`EBStopping()`, held out", "Least", "Median", "Most"], more(held_out))


def more(results: list[dict]) -> list[list[str]]:
    ours = [row["ours"] for row in results]
    evaluated = [run for run in ours if run["estimate"]]
    over_split = [row["ours"]["loss"] / row["split"]["loss"] for row in results]
    over_refit = [row["ours"]["seconds"] / refit_seconds(row) for row in results]
    figures = {
        "Test loss over the split's": over_split,
        "Time over a plain `fit` of as many epochs": [
            r["seconds"] / r["plain seconds"] for r in ours
        ],
        "Time over the split and refit's": over_refit,
        "Time of a one-epoch `fit` over a plain one": [run["one epoch"] for run in ours],
        "Estimate over test loss": [run["estimate"][0] / run["loss"] for run in evaluated],
    }
    return [
        [name, *(f"{v:.2f}" for v in np.percentile(values, [0, 50, 100]))]
        for name, values in figures.items()
    ]


def report_full_batch(results: list[dict]) -> None:
    fields = [*full_batch.CRITERIA, "validation", "no stopping", "best"]
    rows = [
        [name, *(f"{np.mean(runner.column(results, f, problem=name)):.3f}" for f in fields)]
        for name in full_batch.PROBLEMS
    ]
    table("full batch", ["Problem", *fields], rows)


if __name__ == "__main__":
    options = runner.parser(__doc__, seeds=[0, 1]).parse_args()
    jobs = runner.grid(problem=full_batch.PROBLEMS, seed=range(3))
    results = runner.run("stopping_full_batch", full_batch.compare, jobs, options.workers)
    report_full_batch(publish.save_results("stopping_full_batch", results))
    report(publish.save_results("stopping", measure(options.workers, options.seeds)))
