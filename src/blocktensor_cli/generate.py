"""`blocktensor generate`."""

import argparse
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING

from . import options, ranks
from .terminal import emit, one_line

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from blocktensor._commands.generate import Generation

_DEFAULT_FORMAT = "q8_0"


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "generate", "answer a prompt with a quantized model, greedily", run)
    parser.add_argument("model", metavar="MODEL", help="a folder, a .gguf file, or a Hugging Face hub name")
    parser.add_argument(
        "--format",
        metavar="F",
        help=f"such as mxfp4, nvfp4 or q4_k_m (default: a quantized model's own, and otherwise {_DEFAULT_FORMAT})",
    )
    parser.add_argument(
        "--prompt", default="What is the capital of France?", metavar="TEXT", help="(default: %(default)r)"
    )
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


def run(args: argparse.Namespace) -> None:
    options.need_transformers()
    count = ranks.world_size()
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
        args.prompt,
        show,
        max_new_tokens=args.max_new_tokens,
        format=args.format,
        default_format=_DEFAULT_FORMAT,
        skip=args.skip,
        activations=args.activations,
        dtype=options.dtype_of(args),
        mesh=mesh,
        progress=sys.stderr.isatty(),
    )
    show(_footer(result, 1 if mesh is None else mesh.size()))


def _footer(result: "Generation", rank_count: int) -> str:
    from blocktensor._commands.formatting import format_size

    size = f"{format_size(result.size.nbytes)} in {', '.join(result.size.formats)}"
    if result.size.nbytes_before is not None:
        size = f"{format_size(result.size.nbytes_before)} -> {size}"
    if result.rank_nbytes is not None:
        size += f" ({format_size(result.rank_nbytes)} on the first of {rank_count} ranks)"
    rate = "" if result.tokens_per_second is None else f"{result.tokens_per_second:.1f} tokens/s, "
    return (
        f"\n\nsize:    {size}\n"
        f"speed:   {rate}first of {result.tokens} tokens after {result.first_token_seconds:.2f} s\n"
        f"kernels: {result.kernels}, {result.threads} thread{'s' * (result.threads > 1)}\n"
    ) + "".join(f"note:    {one_line(note)}\n" for note in result.notes)
