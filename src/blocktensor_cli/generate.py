"""`blocktensor generate`."""

import argparse
import io
import math
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from . import options, ranks
from .terminal import emit, one_line

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from blocktensor._commands.generate import Generation

_DEFAULT_FORMAT = "q8_0"
_DEFAULT_PROMPT = "What is the capital of France?"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


def _number(most: float, text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text)) and 0 <= value <= most:
            return value
    wanted = "of at least 0" if most == math.inf else f"from 0 to {most}"
    raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "generate", "answer a prompt with a quantized model, or chat with it", run)
    parser.add_argument("model", metavar="MODEL", help="a folder, a .gguf file, or a Hugging Face hub name")
    parser.add_argument(
        "--format",
        metavar="F",
        help=f"such as mxfp4, nvfp4 or q4_k_m (default: a quantized model's own, and otherwise {_DEFAULT_FORMAT})",
    )
    parser.add_argument("--prompt", metavar="TEXT", help=f"(default: {_DEFAULT_PROMPT!r})")
    parser.add_argument("--chat", action="store_true", help="answer each line of stdin, as one conversation")
    parser.add_argument(
        "--max-new-tokens", type=options.positive, default=128, metavar="N", help="(default: %(default)s)"
    )
    options.add_skip(parser)
    parser.add_argument("--activations", metavar="F", help="round the inputs of quantized layers too, such as to q8_0")
    parser.add_argument(
        "--dtype",
        choices=["auto", *options.DTYPES],
        default="auto",
        help="of the activations (default: auto, the checkpoint's)",
    )
    parser.add_argument(
        "--ranks", type=options.positive, metavar="N", help="run tensor parallel on N processes of this machine"
    )
    options.add_cache_and_device(parser)
    group = parser.add_argument_group("sampling", "Without any of the first four, decoding is greedy.")
    group.add_argument("--temperature", type=partial(_number, math.inf), metavar="T", help="divides the logits")
    group.add_argument("--top-k", type=_whole, metavar="K", help="keep the K likeliest tokens")
    group.add_argument("--top-p", type=partial(_number, 1), metavar="P", help="keep the fewest that add up to P")
    group.add_argument(
        "--min-p", type=partial(_number, 1), metavar="P", help="keep those at least P times as likely as the best"
    )
    group.add_argument("--seed", type=_whole, metavar="N", help="makes the sample repeatable")


def run(args: argparse.Namespace) -> None:
    options.need_transformers()
    count = ranks.world_size()
    if (count or args.ranks or 1) > 1 and (args.chat or args.device):
        raise ValueError(f"{'--chat' if args.chat else '--device'} needs a single process; drop it, or --ranks")
    if count is None and (args.ranks or 1) > 1:
        return ranks.launch(args.arguments, args.ranks)
    if count is not None and args.ranks not in (None, count):
        raise ValueError(f"--ranks is {args.ranks}, but {count} ranks were started; drop --ranks")
    ranks.follow_launcher()
    with ranks.joined_mesh() if (count or 1) > 1 else nullcontext() as mesh:
        _generate(args, mesh)


def _generate(args: argparse.Namespace, mesh: "DeviceMesh | None") -> None:
    from blocktensor._commands.generate import generate

    show = emit if mesh is None or mesh.get_local_rank() == 0 else lambda text: None
    result = generate(
        args.model,
        _turns(args.prompt) if args.chat else [_DEFAULT_PROMPT if args.prompt is None else args.prompt],
        show,
        max_new_tokens=args.max_new_tokens,
        format=args.format,
        default_format=_DEFAULT_FORMAT,
        is_chat=args.chat,
        sampling={name: getattr(args, name) for name in _SAMPLING},
        skip=args.skip,
        cache=args.cache,
        device=args.device,
        activations=args.activations,
        dtype=options.dtype_of(args),
        mesh=mesh,
        progress=sys.stderr.isatty(),
    )
    if result is not None:
        show(("" if args.chat else "\n\n") + _footer(result, 1 if mesh is None else mesh.size(), args.cache))


def _turns(first: str | None) -> Iterator[str]:
    """The user's messages. Each is asked for only after the one before has been answered."""
    if first is not None:
        yield first
        emit("\n\n")
    for line in _lines():
        if re.search("[\0\ud800-\udfff]", line):
            raise ValueError(f"--chat: stdin is not text in {sys.stdin.encoding}; convert it to that")
        if message := line.removeprefix("\ufeff").strip():
            yield message
            emit("\n\n")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape", newline=None)
    is_typed = sys.stdin.isatty()
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        yield line
    if is_typed:
        print(file=sys.stderr)


def _footer(result: "Generation", rank_count: int, cache: str | None) -> str:
    from blocktensor._commands.formatting import format_size

    size = f"{format_size(result.size.nbytes)} in {', '.join(result.size.formats)}"
    if result.size.nbytes_before is not None:
        size = f"{format_size(result.size.nbytes_before)} -> {size}"
    if result.rank_nbytes is not None:
        size += f" ({format_size(result.rank_nbytes)} on the first of {rank_count} ranks)"
    rate = "" if result.tokens_per_second is None else f"{result.tokens_per_second:.1f} tokens/s, "
    return (
        f"size:    {size}\n"
        + (f"cache:   {format_size(result.cache_nbytes)} in {one_line(cache)}\n" if cache else "")
        + f"speed:   {rate}first of {result.tokens} tokens after {result.first_token_seconds:.2f} s\n"
        f"kernels: {result.kernels}, {result.threads} thread{'s' * (result.threads > 1)}\n"
    ) + "".join(f"note:    {one_line(note)}\n" for note in result.notes)
