"""`blocktensor eval`."""

import argparse
import importlib.util
import json
import math
import os
from pathlib import Path
from typing import Any

from . import options
from .terminal import emit, one_line

_LEAST_WINDOW = 8


def add_parser(commands: Any) -> None:
    parser = options.add_command(commands, "eval", "measure what each format costs a language model", run)
    parser.add_argument("model", metavar="MODEL", help="a folder, a .gguf file, or a Hugging Face hub name")
    parser.add_argument("--format", required=True, metavar="F[,F...]", help="such as mxfp4,nvfp4,q8_0")
    parser.add_argument("--text", required=True, metavar="FILE", help=f"to measure on, in {options.ENCODINGS}")
    options.add_rounding(parser)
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
    if args.report and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--report needs matplotlib; install it, or blocktensor with the extra [report]")
    if args.window_size < _LEAST_WINDOW:
        raise ValueError(f"--window-size is {args.window_size}; use at least {_LEAST_WINDOW}")
    from blocktensor._checkpoint.files.output import check_output, check_writable, staged
    from blocktensor._checkpoint.files.progress import Bar
    from blocktensor._checkpoint.reader import open_model
    from blocktensor._models.corpus import text
    from blocktensor._models.quantize.choices import Choices

    names = list(dict.fromkeys(name.strip() for name in args.format.split(",")))
    settings = {"block_size": args.block_size, "scale_rule": args.scale_rule, "skip": args.skip}
    for name in names:
        Choices("the options", name, **settings)
    measured, calibration = text.read_text("--text", args.text), options.calibration_text(args)
    checkpoint = open_model(args.model)
    inputs = [*checkpoint.inputs, *(Path(each).expanduser() for each in (args.text, args.calibration) if each)]
    out = args.report and check_output(args.report, True, args.overwrite, inputs)
    if out:
        check_writable(out)

    import transformers

    from blocktensor._models.evaluate import evaluation, report
    from blocktensor._models.hf import loading
    from blocktensor._models.quantize.summary import table

    transformers.logging.disable_progress_bar()
    tokenizer, outline = loading.tokenizer_from(checkpoint), loading.skeleton(checkpoint)
    if not outline.can_generate() or outline.config.is_encoder_decoder:
        raise ValueError(f"{args.model}: {type(outline).__name__} does not continue text; use a causal language model")
    windows = text.windows("--text", text.tokenize(tokenizer, measured), outline.config, args.windows, args.window_size)
    if calibration is not None:
        settings["calibration"] = text.calibration_windows(
            "--calibration", text.tokenize(tokenizer, calibration), outline.config
        )
    steps = evaluation.evaluate(checkpoint, tokenizer, windows, names, **settings)
    scores = list(Bar(steps, desc="evaluating", total=len(names) + 1, unit="format"))

    method = f"Measured on {len(windows)} x {windows[0].shape[1]} tokens of {os.path.basename(args.text)}"
    method += f", calibrated on {os.path.basename(args.calibration)}" if args.calibration else ""
    method += f", without {', '.join(args.skip)}." if args.skip else "."
    if args.json:
        rows = [{key: _finite(value) for key, value in score._asdict().items()} for score in scores]
        facts = {"model": args.model, "windows": len(windows), "window_size": windows[0].shape[1]}
        emit(json.dumps(facts | {"original": rows[0], "formats": rows[1:]}, indent=2) + "\n")
    else:
        emit(f"{table([report.HEADER, *map(report.cells, scores)], '<>>>>>>>')}\n\n{one_line(method)}\n")
    if out:
        page = report.page(one_line(f"Formats for {args.model}"), one_line(method), scores)
        with staged(out, True, args.overwrite, inputs) as draft:
            draft.write_text(page, "utf-8")


def _finite(value: Any) -> Any:
    """JSON has no NaN or Inf."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
