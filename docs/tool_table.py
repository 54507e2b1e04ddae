"""Writes the table in tools.md from the sweeps in tests/fit: `python docs/tool_table.py`."""

import importlib
import re
import sys
from pathlib import Path

PAGE = Path(__file__).with_name("tools.md")
ROOT = PAGE.parents[1]


def table() -> str:
    sweeps = [importlib.import_module(f"tests.fit.{path.stem}") for path in sorted(ROOT.glob("tests/fit/test_*.py"))]
    rows = sorted((row for sweep in sweeps for row in sweep.TABLE), key=lambda row: (row[0].lower(), row[2] != "works"))
    return "\n".join(["| Tool | What | Outcome |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)])


def page() -> str:
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: table() + "\n", PAGE.read_text())


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    PAGE.write_text(page())
