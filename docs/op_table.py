"""Rewrites the table in ops.md from the ops' declarations: `python docs/op_table.py`."""

import re
from collections import defaultdict
from pathlib import Path

from blocktensor import _torch
from blocktensor._ops.table import INSTALLED

PAGE = Path(__file__).with_name("ops.md")
RESULTS = {
    "view": "quantized; shares the input's data",
    "lossless copy": "quantized; the same bits",
    "write": "changes the tensor in place",
    "kernel": "dense; decoded inside a fused kernel",
    "in pieces": "dense; decoded a piece at a time",
    "dense": "dense; reads no values",
}


def table() -> str:
    names = defaultdict(set)
    for op, handler in INSTALLED.handlers.items():
        names[handler.kind].add(_torch.op_name(op))
    rows = ["| Kind | Result | aten ops |", "|---|---|---|"]
    for kind, result in RESULTS.items():
        listed = ", ".join(f"`{name}`" for name in sorted(names[kind]))
        if kind == "in pieces":
            listed += ", and every op that torch tags `pointwise`"
        rows.append(f"| {kind} | {result} | {listed} |")
    rows.append("| dense fallback | dense; the inputs are dequantized whole | all others |")
    return "\n".join(rows)


def page() -> str:
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", lambda _: table() + "\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
