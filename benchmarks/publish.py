"""Where results go: JSON in `benchmarks/results`, and tables and figures made from it in `docs`."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import runner

_ROOT = Path(__file__).parents[1]


def _rounded(text: str) -> float:
    return float(f"{float(text):.5g}")


def save_results(name: str, rows: list[dict]) -> list[dict]:
    """Writes one row a line, and returns the rows as they were written."""
    rows = json.loads(json.dumps(rows), parse_float=_rounded)
    path = _ROOT / "benchmarks" / "results" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", "utf-8")
    return rows


def load_results(name: str) -> list[dict]:
    return json.loads((_ROOT / "benchmarks" / "results" / f"{name}.json").read_text("utf-8"))


def load_current_results(name: str) -> list[dict]:
    """Returns the rows that are not marked `outdated`, as those are whose data have changed."""
    return [row for row in load_results(name) if not row.get("outdated")]


def table(
    page: str | None, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Prints the table, and puts it in place of the one under `<!-- name -->` in the page."""
    text = runner.print_table(header, rows)
    if page is not None:
        path = _ROOT / "docs" / page
        slot = re.compile(rf"(?<=<!-- {name} -->\n\n)(\|.*\n)+")
        written, found = slot.subn(lambda _: text + "\n", path.read_text("utf-8"))
        if found != 1:
            raise SystemExit(f"{path} needs one table under the comment <!-- {name} -->.")
        path.write_text(written, "utf-8")


def figure(name: str, drawing: Figure) -> None:
    folder = _ROOT / "docs" / "figures"
    folder.mkdir(exist_ok=True)
    drawing.savefig(folder / f"{name}.png", dpi=110)
