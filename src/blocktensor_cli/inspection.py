"""`blocktensor inspect`."""

import argparse
import json
from typing import Any

from . import options
from .terminal import emit, one_line


def add_parser(commands: Any) -> None:
    parser = options.add_command(commands, "inspect", "list a checkpoint's tensors, from its headers alone", run)
    parser.add_argument("path", metavar="PATH", help=options.SOURCE)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    from blocktensor._checkpoint.inventory import inventory
    from blocktensor._checkpoint.reader import open_checkpoint

    report = inventory(open_checkpoint(args.path))
    emit(json.dumps(report, indent=2) + "\n" if args.json else _text(report))


def _text(report: dict[str, Any]) -> str:
    from blocktensor._models.quantize.summary import format_size, table

    def sizes(numbers: list[int] | None) -> str:
        return "x".join(map(str, numbers or ()))

    def bits(row: dict[str, Any]) -> str:
        return "" if row["bits_per_weight"] is None else f"{row['bits_per_weight']:.2f}"

    rows = [("tensor", "format", "shape", "block", "bits", "")]
    for each in report["tensors"]:
        remarks = [f"phase {sizes(each['phase'])}"] * any(each["phase"] or ())
        remarks += ["loads as dense float32"] * each["loads_as_dense"]
        remarks += [f"tied to {each['tied_to']}"] * bool(each["tied_to"])
        cells = (each["name"], each["format"], sizes(each["shape"]), sizes(each["block_size"]), bits(each))
        rows.append(tuple(map(one_line, (*cells, ", ".join(remarks)))))  # type: ignore[arg-type]
    totals = [("format", "tensors", "weights", "size", "bits")]
    for name, each in (*report["formats"].items(), ("all", report["total"])):
        counts = (str(each["tensors"]), f"{each['weights']:,}")
        totals.append((one_line(name), *counts, format_size(each["bytes"]), bits(each)))
    count, ranks = len(report["files"]), report["ranks"]
    heading = f"{report['convention']}, in {count} file{'s' * (count != 1)}" + f" for {ranks} ranks" * bool(ranks)
    return f"{table(rows, '<<>>><')}\n\n{table(totals, '<>>>>')}\n\nconvention: {heading}\n"
