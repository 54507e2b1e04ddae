"""`blocktensor eval`."""

import argparse
import importlib.util
import json
import math
import os

from . import options
from .terminal import emit, one_line

_LEAST_WINDOW = 8


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "eval", "measure what each format costs a language model", run)
    parser.add_argument("model", metavar="MODEL", help="a folder, a .gguf file, or a Hugging Face hub name")
    parser.add_argument("--format", metavar="F[,F...]", help="such as mxfp4,q8_0,q4_k_m")
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE_OR_FOLDER",
        help="quantized copies of the model, from any program, to measure too",
    )
    parser.add_argument("--text", required=True, metavar="FILE", help=f"to measure on, in {options.ENCODINGS}")
    options.add_rounding(parser)
    options.add_cache_and_device(parser)
    parser.add_argument(
        "--windows", type=options.positive, default=8, metavar="N", help="at most (default: %(default)s)"
    )
    parser.add_argument(
        "--window-size", type=options.positive, default=512, metavar="N", help="in tokens (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--report", metavar="FILE.html", help="also write a page with plots")
    parser.add_argument("--overwrite", action="store_true", help="replace the report if it exists")


def run(args: argparse.Namespace) -> None:
    options.need_transformers()
    if args.format is None and args.cache is None and not args.against:
        raise ValueError("there is nothing to measure; pass --format, --against or --cache")
    if args.format is None and (args.skip or args.block_size or args.scale_rule or args.calibration):
        raise ValueError("the options for rounding weights have no effect without --format; add it, or drop them")
    if args.report and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--report needs matplotlib; install it, or blocktensor with the extra [report]")
    if args.window_size < _LEAST_WINDOW:
        raise ValueError(f"--window-size is {args.window_size}; use at least {_LEAST_WINDOW}")
    from blocktensor._commands.evaluate import evaluate
    from blocktensor._commands.formatting import table

    result = evaluate(
        args.model,
        [] if args.format is None else list(dict.fromkeys(name.strip() for name in args.format.split(","))),
        args.text,
        options.quantize_options(args),
        against=args.against,
        cache=args.cache,
        device=args.device,
        max_windows=args.windows,
        window_size=args.window_size,
        report_path=args.report,
        overwrite=args.overwrite,
    )
    method = f"Measured on {result.windows} x {result.window_size} tokens of {os.path.basename(args.text)}"
    method += f", calibrated on {os.path.basename(args.calibration)}" if args.calibration else ""
    method += f", with a KV cache in {args.cache} for all but the first row" if args.cache else ""
    method += f", without {', '.join(args.skip)}." if args.skip else "."
    if args.json:
        original, *formats = (_finite(score._asdict()) for score in result.scores)
        facts = {"model": args.model, "windows": result.windows, "window_size": result.window_size}
        facts |= {"cache": args.cache} if args.cache else {}
        emit(json.dumps(facts | {"original": original, "formats": formats}, indent=2) + "\n")
    else:
        rows = [(one_line(name), *figures) for name, *figures in result.rows]
        emit(f"{table(rows, '<>>>>>>>')}\n\n{one_line(method)}\n")
    if result.report:
        scores = [score._replace(format=one_line(score.format)) for score in result.scores]
        result.report.write(one_line(f"Formats for {args.model}"), one_line(method), scores)


def _finite(value: object) -> object:
    """Replace NaN and Inf by None, because JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
