"""Runs the timings, and writes their tables. It needs an idle machine."""

import functools

from benchmarks import publish, runner
from benchmarks.speed import timings
from benchmarks.speed.cases import CASES, MLP, MORE_DATA, TABULAR
from benchmarks.speed.timings import CALLBACKS, MODES, OPTIMIZERS, SEARCHES

BY_BATCH = ["`train_on_batch`", "A hand-written loop", "`gradient_statistics`"]
OTHERS = [name for name in [*OPTIMIZERS, *CALLBACKS] if name not in [*SEARCHES, "Adam", "SGD"]]
STARTED = {
    TABULAR: SEARCHES[:2],
    "The MLP, 10 × weights": [*SEARCHES[:2], "EBStopping()"],
    "MiniLM, all layers": SEARCHES[:1],
}
table = functools.partial(publish.table, "benchmarks/speed.md")


def measure() -> list[dict]:
    def run(part: str, function: object, jobs: list[dict]) -> list[dict]:
        return [{"part": part} | row for row in runner.run_alone(f"speed_{part}", function, jobs)]

    searches = [
        {"case": name, "names": ["Adam", *SEARCHES[: 1 if case.pretrained else None]]}
        for name, case in CASES.items()
    ]
    both = [TABULAR, MLP]
    modes = runner.grid(case=both, names=[["Adam", *SEARCHES]], mode=list(MODES)[1:])
    starts = [{"case": case, "name": name} for case in STARTED for name in ["Adam", *STARTED[case]]]
    return [
        *run("searches", timings.fit, searches),
        *run("modes", timings.fit, modes),
        *run("by_batch", timings.by_batch, runner.grid(case=both, mode=BY_BATCH)),
        *run("others", timings.fit, runner.grid(case=both, names=[["Adam", "SGD", *OTHERS]])),
        *run("others", timings.fit, [{"case": MORE_DATA, "names": ["Adam", "EBStopping()"]}]),
        *run("starts", timings.start_up, starts),
    ]


def report(results: list[dict]) -> None:
    def part(*names: str) -> list[dict]:
        return [row for row in results if row["part"] in names]

    def ratio(row: dict, name: str) -> str:
        return f"{row['ratios'][name]:.2f}" if name in row["ratios"] else ""

    def cells(row: dict) -> list[str]:
        return [f"{row['ms']['Adam']:.3g}", *(ratio(row, name) for name in SEARCHES)]

    header = ["Adam, ms", *(name.removeprefix("ProbLineSearch") for name in SEARCHES)]
    goals = {name: f"{case.goal:.2f}" if case.goal else "" for name, case in CASES.items()}
    rows = [
        [r["case"], f"{CASES[r['case']].batch:,}", *cells(r), goals[r["case"]]]
        for r in part("searches")
    ]
    table("searches", ["Model", "Batch", *header, "Goal for RMSprop"], rows)
    found = [
        row for case in (TABULAR, MLP) for row in part("modes", "by_batch") if row["case"] == case
    ]
    rows = [[row["case"], row["mode"], *cells(row)] for row in found if "Adam" in row["ms"]]
    table("modes", ["Model", "Mode", *header], rows)

    rows = [
        [
            f"`{name}`",
            CALLBACKS.get(name, ["Adam"])[0],
            *(ratio(row, name) for row in part("others")),
        ]
        for name in OTHERS
    ]
    ratios = [
        f"{r['ratios']['gradient_statistics']:.1f}" for r in found if r["mode"] == BY_BATCH[-1]
    ]
    table(
        "others",
        ["Ours", "Peer", TABULAR, MLP, MORE_DATA],
        [*rows, [BY_BATCH[-1], "An eager gradient", *ratios, ""]],
    )
    rows = [
        [r["case"], f"`{r['name']}`", f"{r['seconds']:.1f}", f"{r['megabytes']:,.0f}"]
        for r in part("starts")
    ]
    table("starts", ["Model", "With", "First step, s", "Memory added, MB"], rows)


if __name__ == "__main__":
    report(publish.save_results("speed", measure()))
