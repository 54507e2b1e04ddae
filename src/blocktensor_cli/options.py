"""Arguments that several commands take."""

import argparse
import importlib.util
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from blocktensor._commands.arguments import QuantizeOptions

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Run = Callable[[argparse.Namespace], None]

CONVENTIONS = ["blocktensor", "compressed-tensors", "fp8", "gguf", "dense"]
DTYPES = ["float32", "bfloat16", "float16"]
ENCODINGS = "UTF-8, UTF-16, UTF-32 or Windows-1252"
SOURCE = "a folder, a .safetensors or .gguf file, or a Hugging Face hub name such as owner/model[@revision]"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def block_size(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"(-1|[1-9]\d*)([x,](-1|[1-9]\d*))?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a block size such as 32, 128x128, or -1 for a whole row")
    return tuple(map(int, re.split("[x,]", text)))


def byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9]\d*) ?([KMG]?)B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 5GB")
    return int(match[1]) * 1000 ** " KMG".index(match[2] or " ")


def add_command(commands: Commands, name: str, summary: str, run: Run) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(run=run)
    return parser


def add_skip(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip", action="append", default=[], metavar="PATTERN", help="leave matching weights as they are; repeatable"
    )


def add_cache_and_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache", metavar="F", help="the KV cache's format, such as q8_0, or q8_0,q4_0 for keys and values"
    )
    parser.add_argument("--device", metavar="D", help="where the model runs, such as cuda (default: cpu)")


def add_rounding(parser: argparse.ArgumentParser) -> None:
    add_skip(parser)
    parser.add_argument("--block-size", type=block_size, metavar="N", help="such as 64 or 128x128")
    parser.add_argument(
        "--scale-rule", metavar="RULE", help="such as search, published or rceil (default: the one that measures best)"
    )
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help=f"a text file by which to make up for rounding errors, in {ENCODINGS}; or self, for text by the model",
    )


def quantize_options(args: argparse.Namespace) -> "QuantizeOptions":
    """The values of the arguments that `add_rounding` declares."""
    if args.calibration is not None:
        need_transformers()
    from blocktensor._commands.arguments import QuantizeOptions

    return QuantizeOptions(args.block_size, args.scale_rule, args.skip, args.calibration)


def dtype_of(args: argparse.Namespace) -> str | None:
    return None if args.dtype == "auto" else args.dtype


def need_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("transformers is not installed; install it, or blocktensor with the extra [transformers]")
