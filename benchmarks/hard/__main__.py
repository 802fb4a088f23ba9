"""Runs the hard-data jobs beside default Adam, and writes their tables."""

import numpy as np

from benchmarks import publish, runner
from benchmarks.hard import jobs, runs

PAGE = "benchmarks/hard.md"
SETS = {"Held out": jobs.HELD_OUT, "Tuning": jobs.TUNING}
SEARCHES = ["SOAP", "RMSprop", "SGD"]


def settings(job: str, search: str) -> list[dict]:
    """The search's run and its peer's. SGD gets standardised inputs, and then so does Adam."""
    standardised = search == "SGD" and not jobs.JOBS[job].scaled
    return [{"job": job, "optimizer": o, "standardised": standardised} for o in (search, "Adam")]


def measure(names: list[str], seeds: list[int], workers: int) -> list[dict]:
    pairs = [settings(name, search) for name in names for search in SEARCHES]
    unique = {tuple(run.values()): run | {"seeds": seeds} for pair in pairs for run in pair}
    return runner.run("hard", runs.run, list(unique.values()), workers)


def tables(results: list[dict], page: str | None) -> None:
    measured, summary = {row["job"] for row in results}, []
    for label, table in SETS.items():
        names = [name for name in table if name in measured]
        if not names:
            continue
        # The axes are job, search, ours or Adam's, and seed.
        errors = np.array(
            [
                [
                    [runner.column(results, "errors", **run)[0] for run in settings(name, search)]
                    for search in SEARCHES
                ]
                for name in names
            ]
        )
        means = errors.mean(-1)
        ratios = means[..., 0] / means[..., 1]
        lines = [
            [
                name,
                f"{mean[0, 1]:.3g}",
                *(f"**{r:.2f}**" if r > 1.15 else f"{r:.2f}" for r in ratio),
            ]
            for name, mean, ratio in zip(names, means, ratios)
        ]
        publish.table(page, label.lower(), ["Job", "Adam's error", *SEARCHES], lines)
        worst_seeds = (errors[:, :, 0] / errors[:, :, 1]).max((0, 2))
        for search, found, worst_seed in zip(SEARCHES, ratios.T, worst_seeds):
            figures = [f"{value:.2f}" for value in (np.median(found), found.max(), worst_seed)]
            counts = [f"{sum(found < limit)} of {len(found)}" for limit in (1, 1.15)]
            summary.append([label, f"`ProbLineSearch{search}`", *counts, *figures])
    header = ["Set", "Ours", "Wins", "Within 1.15", "Median", "Worst", "Worst single seed"]
    publish.table(page, "summary", header, summary)


def main() -> None:
    parser = runner.parser(__doc__)
    parser.add_argument("--tuning", action="store_true", help="no held-out job; only prints tables")
    parser.add_argument("--report", action="store_true", help="redraw from the published results")
    options = parser.parse_args()
    if options.report:
        tables(publish.load_results("hard"), PAGE)
    elif options.tuning:
        tables(measure(list(jobs.TUNING), options.seeds, options.workers), page=None)
    else:
        results = measure(list(jobs.JOBS), options.seeds, options.workers)
        tables(publish.save_results("hard", results), PAGE)


if __name__ == "__main__":
    main()
