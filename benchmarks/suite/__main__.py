"""Runs the suite, and writes its tables and figure. The peers' runs are kept in the results."""

from benchmarks import publish, runner
from benchmarks.suite import ablations, peers, prodigy, report, searches
from benchmarks.suite.problems import PROBLEMS, TUNING, save_initial_weights

PEERS = {
    "Tuned Adam": (peers.classic, {"family": "Adam"}),
    "Tuned SOAP": (peers.matrix, {"family": "SOAP"}),
    "Tuned Muon": (peers.matrix, {"family": "Muon"}),
    "Tuned SGD": (peers.classic, {"family": "SGD"}),
    "Schedule-Free": (peers.schedule_free, {}),
    "Prodigy": (prodigy.train, {}),
}


def takes_part(peer: str, problem: str) -> bool:
    return peer == "Tuned Adam" or (peer in report.MATRIX_PEERS) != (problem in TUNING)


def save_starts(names: list[str], workers: int) -> None:
    starts = [{"problem": n, "seed": seed} for n in names for seed in range(PROBLEMS[n].seeds)]
    runner.run("suite_weights", save_initial_weights, starts, workers)


def measure_peers(names: list[str], workers: int) -> list[dict]:
    """Adds to the published runs those that they lack, or that are marked `outdated`."""
    rows = publish.load_current_results("suite_peers")
    for peer, (function, options) in PEERS.items():
        kept = runner.column(rows, "problem", method=peer)
        jobs = [{"problem": n} | options for n in names if takes_part(peer, n) and n not in kept]
        environment = prodigy.ENVIRONMENT if peer == "Prodigy" else {}
        found = runner.run(f"suite {peer}", function, jobs, workers, **environment)
        rows += [{"method": peer} | row for row in found]
    return publish.save_results("suite_peers", rows)


def measure_searches(names: list[str], workers: int) -> list[dict]:
    found = runner.run("suite_searches", searches.side_by_side, runner.grid(problem=names), workers)
    rows = [
        {"method": method, "problem": row["problem"]} | result
        for row in found
        for method, result in row["methods"].items()
    ]
    jobs = runner.grid(problem=ablations.PROBLEMS, method=ablations.ABLATIONS)
    return rows + runner.run("suite_ablations", ablations.ablated, jobs, workers)


def main() -> None:
    parser = runner.parser(__doc__, seeds=None)
    parser.add_argument("--tuning", action="store_true", help="no held-out job; only prints tables")
    parser.add_argument("--report", action="store_true", help="redraw from the published results")
    options = parser.parse_args()
    if options.report:
        report.write(publish.load_results("suite_peers") + publish.load_results("suite"))
        return
    names = list(TUNING if options.tuning else PROBLEMS)
    save_starts(names, options.workers)
    others, ours = measure_peers(names, options.workers), measure_searches(names, options.workers)
    if options.tuning:
        report.tables(others + ours, page=None)
    else:
        report.write(others + publish.save_results("suite", ours))


if __name__ == "__main__":
    main()
