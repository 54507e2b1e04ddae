"""`blocktensor inspect`."""

import argparse
import json
from typing import TYPE_CHECKING

from . import options
from .terminal import emit, one_line

if TYPE_CHECKING:
    from blocktensor._commands.inspect import Inventory


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "inspect", "list a checkpoint's tensors, from its headers alone", run)
    parser.add_argument("path", metavar="PATH", help=options.SOURCE)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    from blocktensor._commands.inspect import inspect

    report = inspect(args.path)
    emit(json.dumps(report, indent=2) + "\n" if args.json else _text(report))


def _text(report: "Inventory") -> str:
    from blocktensor._commands.formatting import format_size, table

    def sizes(numbers: list[int] | None) -> str:
        return "x".join(map(str, numbers or ()))

    def bits(per_weight: float | None) -> str:
        return "" if per_weight is None else f"{per_weight:.2f}"

    rows = [["tensor", "format", "shape", "block", "bits", ""]]
    for each in report["tensors"]:
        remarks = [f"phase {sizes(each['phase'])}"] * any(each["phase"] or ())
        remarks += ["loads as dense float32"] * each["loads_as_dense"]
        remarks += ["act-order"] * each["act_order"]
        remarks += [f"tied to {each['tied_to']}"] * bool(each["tied_to"])
        cells = (each["name"], each["format"], sizes(each["shape"]), sizes(each["block_size"]))
        rows.append([one_line(cell) for cell in (*cells, bits(each["bits_per_weight"]), ", ".join(remarks))])
    totals = [("format", "tensors", "weights", "size", "bits")]
    for name, total in (*report["formats"].items(), ("all", report["total"])):
        counts = (str(total["tensors"]), f"{total['weights']:,}")
        totals.append((one_line(name), *counts, format_size(total["bytes"]), bits(total["bits_per_weight"])))
    count, ranks = len(report["files"]), report["ranks"]
    heading = f"{report['convention']}, in {count} file{'s' * (count != 1)}" + f" for {ranks} ranks" * bool(ranks)
    return f"{table(rows, '<<>>><')}\n\n{table(totals, '<>>>>')}\n\nconvention: {heading}\n"
