"""The commands that turn one checkpoint into another: `quantize`, `convert`, `shard` and `merge`."""

import argparse
from pathlib import Path
from typing import Any

from . import options
from .terminal import emit, one_line

_MAX_RANKS = 4096


def _add(commands: Any, name: str, summary: str, run: Any, source: str = "IN") -> argparse.ArgumentParser:
    parser = options.add_command(commands, name, summary, run)
    parser.add_argument("source", metavar=source, help=options.SOURCE)
    parser.add_argument("out", metavar="OUT", help="a folder" + ", or a .safetensors or .gguf file" * (name != "shard"))
    parser.add_argument("--overwrite", action="store_true", help="replace OUT, or all that it holds if it is a folder")
    if name != "shard":
        parser.add_argument(
            "--to",
            choices=options.CONVENTIONS,
            metavar="CONVENTION",
            help=f"one of {', '.join(options.CONVENTIONS)} (default: gguf for a .gguf file, else blocktensor)",
        )
        parser.add_argument(
            "--max-shard-size", type=options.byte_count, default="5GB", metavar="SIZE", help="(default: %(default)s)"
        )
    return parser


def add_parser(commands: Any) -> None:
    parser = _add(commands, "quantize", "quantize a model's files, a tensor at a time", _quantize, "MODEL")
    parser.add_argument("--format", required=True, metavar="F", help="such as mxfp4, nvfp4, q8_0 or int4_sym")
    options.add_rounding(parser)

    parser = _add(commands, "convert", "write a checkpoint in another convention, without rounding again", _convert)
    parser.add_argument("--requantize", metavar="F", help="round what the convention cannot hold to this format")
    parser.add_argument(
        "--dtype", choices=["auto", *options.DTYPES], default="auto", help="for all that is dense (default: as it is)"
    )

    parser = _add(commands, "shard", "write one file for each rank of tensor parallelism", _shard)
    parser.add_argument("--ranks", type=options.positive, required=True, metavar="N", help="how many")

    _add(commands, "merge", "join the files that shard wrote", _merge)


def _destination(args: argparse.Namespace) -> Any:
    from blocktensor._checkpoint.files.output import check_output
    from blocktensor._checkpoint.writer import Destination

    inputs = tuple(Path(each).expanduser() for each in (args.source, getattr(args, "calibration", None)) if each)
    destination = Destination(args.out, getattr(args, "to", None), args.overwrite, other_inputs=inputs)
    destination = destination._replace(max_shard_size=getattr(args, "max_shard_size", 1)).checked()
    # Before a download or other long work.
    check_output(args.out, destination.is_file, args.overwrite, inputs)
    return destination


def _finish(args: argparse.Namespace, destination: Any, notes: list[str]) -> None:
    from blocktensor._models.quantize.summary import format_size

    out = Path(args.out).expanduser()
    size = sum(file.stat().st_size for file in ([out] if destination.is_file else out.iterdir()) if file.is_file())
    for line in (*(f"note: {note}" for note in notes), f"wrote {out}: {format_size(size)}, {destination.convention}"):
        emit(one_line(line) + "\n")


def _quantize(args: argparse.Namespace) -> None:
    from blocktensor._checkpoint.reader import open_model
    from blocktensor._models.files.quantize import quantize_files
    from blocktensor._models.quantize.choices import Choices

    choices = Choices("the options", args.format, args.block_size, args.scale_rule, args.skip)
    destination, text = _destination(args), options.calibration_text(args)
    _finish(args, destination, quantize_files(open_model(args.source), destination, choices, text))


def _convert(args: argparse.Namespace) -> None:
    from blocktensor._checkpoint.reader import open_checkpoint, translated
    from blocktensor._checkpoint.writer import write_checkpoint
    from blocktensor._formats import get_format

    fmt = None if args.requantize is None else get_format("--requantize", args.requantize)
    destination, dtype = _destination(args), options.dtype_of(args)
    source = open_checkpoint(args.source)
    if source.convention != destination.convention or dtype:
        source = translated(source)
    notes = write_checkpoint(source.with_dtype(dtype) if dtype else source, destination, requantize=fmt)
    _finish(args, destination, notes)


def _shard(args: argparse.Namespace) -> None:
    options.need_transformers()
    if args.ranks > _MAX_RANKS:
        raise ValueError(f"--ranks is {args.ranks}; use at most {_MAX_RANKS}")
    from blocktensor._checkpoint.reader import open_model
    from blocktensor._models.files.shard import shard_files

    destination = _destination(args)
    shard_files(open_model(args.source), destination, args.ranks)
    _finish(args, destination, [])


def _merge(args: argparse.Namespace) -> None:
    from blocktensor._checkpoint.reader import open_checkpoint
    from blocktensor._checkpoint.writer import write_checkpoint

    destination, source = _destination(args), open_checkpoint(args.source)
    if not source.ranks:
        raise ValueError(f"{args.source}: it is not a folder that shard wrote; use convert for other checkpoints")
    if args.to is None and destination.convention == source.convention and not source.is_quantized:
        destination = destination._replace(convention="dense")
    _finish(args, destination, write_checkpoint(source, destination))
