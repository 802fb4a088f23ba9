"""Runs the fine-tuning jobs, and writes their tables. AdamW's runs are kept in the results."""

import numpy as np

from benchmarks import publish, runner
from benchmarks.finetune import jobs, runs

PAGE = "benchmarks/finetuning.md"
SETS = {"Held out": jobs.HELD_OUT, "Tuning": jobs.TUNING}
BUDGETS = [f"{steps} steps" for steps in runs.BUDGETS]
# Keeps glibc from mapping the largest buffers anew in each step.
MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}


def measure(seeds: list[int], workers: int, peers: bool) -> list[dict]:
    every = runner.grid(job=list(jobs.JOBS), seeds=[seeds])
    heads = runner.run("finetune_starts", runs.prepare, every, workers)
    rows = [row | {"method": "Head alone"} for row in heads]
    recorded = publish.load_current_results("finetune")
    kept = [r for r in recorded if r["method"] == "AdamW" and not peers]
    missing = [job for job in every if not runner.column(kept, "job", **job)]
    tuned = runner.run("finetune_adamw", runs.adamw, missing, workers, **MEMORY)
    rows += kept + [row | {"method": "AdamW"} for row in tuned]
    searches = [job | {"method": method} for job in every for method in runs.SEARCHES]
    rows += runner.run("finetune_searches", runs.search, searches, workers, **MEMORY)
    return rows


def tables(results: list[dict]) -> None:
    def find(job: str, method: str, field: str) -> dict | float | None:
        rows = runner.column([r for r in results if field in r], field, job=job, method=method)
        return rows[0] if rows else None

    def loss(job: str, method: str, budget: str, seeds: int | None = None) -> float:
        return np.mean(find(job, method, budget)["losses"][:seeds])

    def ratio(job: str, method: str, budget: str) -> float:
        """Over AdamW on the same seeds."""
        seeds = len(find(job, method, "seeds"))
        return loss(job, method, budget) / loss(job, "AdamW", budget, seeds)

    listed = [(label, job) for label, names in SETS.items() for job in names]
    for budget in BUDGETS:
        lines, ratios = [], []
        for label, job in listed:
            head = f"{loss(job, 'Head alone', budget):.3f}" if jobs.JOBS[job].fresh_head else ""
            peer, rate = loss(job, "AdamW", budget), find(job, "AdamW", budget)["rate"]
            ours = {method: ratio(job, method, budget) for method in runs.SEARCHES}
            ratios.append(list(ours.values()))
            cells = [f"{loss(job, m, budget):.3f}, {over:.2f}×" for m, over in ours.items()]
            lines.append([label, job, head, f"{peer:.3f}", f"{rate:.0e}", *cells])
        for name, summary in {"Median": np.median, "Worst": np.max}.items():
            cells = [f"**{over:.2f}×**" for over in summary(ratios, 0)]
            lines.append(["", f"**{name}**", "", "", "", *cells])
        header = ["Set", "Job", "Head alone", "AdamW", "Its rate", *runs.SEARCHES]
        publish.table(PAGE, budget, header, lines)


def main() -> None:
    parser = runner.parser(__doc__, seeds=(0, 1))
    parser.add_argument("--peers", action="store_true", help="tune AdamW again, for 80 minutes")
    parser.add_argument("--report", action="store_true", help="redraw from the published results")
    options = parser.parse_args()
    if not options.report:
        publish.save_results("finetune", measure(options.seeds, options.workers, options.peers))
    tables(publish.load_results("finetune"))


if __name__ == "__main__":
    main()
