"""The commands that turn one checkpoint into another: `quantize`, `convert`, `shard` and `merge`."""

import argparse
from typing import TYPE_CHECKING

from . import options
from .terminal import emit, one_line

if TYPE_CHECKING:
    from blocktensor._commands.output import Output, Written

_MAX_RANKS = 4096


def _add(
    commands: options.Commands, name: str, summary: str, run: options.Run, source: str = "IN"
) -> argparse.ArgumentParser:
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


def add_parser(commands: options.Commands) -> None:
    parser = _add(commands, "quantize", "quantize a model's files, a tensor at a time", _quantize, "MODEL")
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--format", metavar="F", help="such as mxfp4, nvfp4, q8_0, int4_sym, or a mix like q4_k_m")
    size.add_argument(
        "--bits", type=float, metavar="B", help="a budget per weight, such as 4.25, within which to choose the formats"
    )
    options.add_rounding(parser)
    parser.add_argument("--device", metavar="D", help="where calibration runs, such as cuda (default: cpu)")

    parser = _add(commands, "convert", "write a checkpoint in another convention, without rounding again", _convert)
    parser.add_argument("--requantize", metavar="F", help="round what the convention cannot hold to this format")
    parser.add_argument(
        "--dtype", choices=["auto", *options.DTYPES], default="auto", help="for all that is dense (default: as it is)"
    )

    parser = _add(commands, "shard", "write one file for each rank of tensor parallelism", _shard)
    parser.add_argument("--ranks", type=options.positive, required=True, metavar="N", help="how many")

    _add(commands, "merge", "join the files that shard wrote", _merge)


def _output(args: argparse.Namespace) -> "Output":
    from blocktensor._commands.output import Output

    if args.command == "shard":
        return Output(args.out, args.overwrite)
    return Output(args.out, args.overwrite, args.to, args.max_shard_size)


def _show(result: "Written") -> None:
    from blocktensor._commands.formatting import format_size

    last = f"wrote {result.path}: {format_size(result.nbytes)}, {result.convention}"
    for line in (*(f"note: {note}" for note in result.notes), last):
        emit(one_line(line) + "\n")


def _quantize(args: argparse.Namespace) -> None:
    if args.bits is not None:
        options.need_transformers()
    settings = options.quantize_options(args)
    from blocktensor._commands.quantize import quantize

    _show(quantize(args.source, _output(args), args.format, settings, args.bits, args.device))


def _convert(args: argparse.Namespace) -> None:
    from blocktensor._commands.convert import convert

    _show(convert(args.source, _output(args), requantize=args.requantize, dtype=options.dtype_of(args)))


def _shard(args: argparse.Namespace) -> None:
    options.need_transformers()
    if args.ranks > _MAX_RANKS:
        raise ValueError(f"--ranks is {args.ranks}; use at most {_MAX_RANKS}")
    from blocktensor._commands.shard import shard

    _show(shard(args.source, _output(args), args.ranks))


def _merge(args: argparse.Namespace) -> None:
    from blocktensor._commands.merge import merge

    _show(merge(args.source, _output(args)))
