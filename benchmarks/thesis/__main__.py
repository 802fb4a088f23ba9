"""Runs the thesis's experiments, and writes their tables into docs/thesis.md."""

import functools

import numpy as np

from benchmarks import publish, quasi_newton, runner
from benchmarks.thesis import optimization

RATES = [1e-4, 1e-2, 0.1, 1.0, 10.0]
BATCHES = {"N-II": [10, 100, 200], "WDBC": [10, 100, 400]}
STEPS = {"N-II": 1600, "WDBC": 640}
WOLFE = [{"c2": 0.3}, {"c2": 0.7}, {"cW": 0.1}, {"cW": 0.5}]
FILTERS = ["SGD", "momentum", "KFgrad, scalar", "KFgrad, diagonal"]
FILTER_RATES = [0.03, 0.1, 0.3]
VARIANCES = [10.0, 100.0, 1000.0]


def measure(workers: int, seeds: list[int]) -> list[dict]:
    def run(experiment: str, function: object, jobs: list[dict]) -> list[dict]:
        rows = runner.run(f"thesis_{function.__name__}", function, jobs, workers)
        return [{"experiment": experiment} | row for row in rows]

    def training(problem: str, **axes: list) -> list[dict]:
        return runner.grid(problem=[problem], steps=[STEPS[problem]], seeds=[seeds], **axes)

    pair = ["SGD", "line search"]
    rates = [j for p in BATCHES for j in training(p, rate=RATES, optimizer=pair, batch=BATCHES[p])]
    (search,) = training("N-II", rate=[1e-4], optimizer=["line search"], batch=[200])
    filters = training("N-II", rate=FILTER_RATES, optimizer=FILTERS, batch=[200])
    valley = runner.grid(filtered=[False, True], variance=VARIANCES, rate=[1e-4, 3e-4, 1e-3])
    newton = runner.grid(method=quasi_newton.METHODS, seed=seeds)
    return [
        *run("rates", optimization.train, rates),
        *run("wolfe", optimization.train, [search | options for options in [{}, *WOLFE]]),
        *run("filters", optimization.train, filters),
        *run("rosenbrock", optimization.rosenbrock, valley),
        *run("newton", optimization.full_batch, newton),
    ]


def report(results: list[dict]) -> None:
    table = functools.partial(publish.table, "thesis.md")

    def values(experiment: str, field: str, **match: object) -> list[float]:
        return runner.column(results, field, experiment=experiment, **match)

    def percents(experiment: str, **match: object) -> list[str]:
        return [f"{100 * error:.1f}" for error in values(experiment, "error", **match)]

    for problem, batches in BATCHES.items():
        rows = [
            [batch, name, *percents("rates", problem=problem, batch=batch, optimizer=name)]
            for batch in batches
            for name in ("SGD", "line search")
        ]
        table(problem, ["Batch", "Method", *(f"{rate:g}" for rate in RATES)], rows)
    names = ["Defaults", *(f"{name} = {v}" for change in WOLFE for name, v in change.items())]
    evaluations = [f"{count:.2f}" for count in values("wolfe", "evaluations")]
    table("wolfe", ["", *names], [["Evaluations", *evaluations], ["Error", *percents("wolfe")]])
    rows = [
        [
            name,
            *(
                f"{min(values('rosenbrock', 'log loss', filtered=f, variance=v)):.2f}"
                for v in VARIANCES
            ),
        ]
        for name, f in [("SGD", False), ("KFgrad, diagonal", True)]
    ]
    table("rosenbrock", ["Noise variance", *(f"{v:g}" for v in VARIANCES)], rows)
    rows = [[name, *percents("filters", optimizer=name)] for name in FILTERS]
    table("filters", ["Rate", *FILTER_RATES], rows)
    losses = [f"{np.mean(values('newton', 'loss', method=m)):.4f}" for m in quasi_newton.METHODS]
    table("newton", list(quasi_newton.METHODS), [losses])


if __name__ == "__main__":
    options = runner.parser(__doc__).parse_args()
    report(publish.save_results("thesis", measure(options.workers, options.seeds)))
