"""`blocktensor generate`."""

import argparse
import importlib.util
import sys
from contextlib import nullcontext
from typing import Any

from . import ranks
from .terminal import emit


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_parser(commands: Any) -> None:
    summary = "quantize a language model and answer a prompt"
    parser = commands.add_parser("generate", help=summary, description=f"{summary.capitalize()}, decoding greedily.")
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub name, or a folder")
    parser.add_argument(
        "--format", default="q8_0", metavar="F", help="such as mxfp4, nvfp4 or mxfp8 (default: %(default)s)"
    )
    parser.add_argument(
        "--prompt", default="What is the capital of France?", metavar="TEXT", help="(default: %(default)r)"
    )
    parser.add_argument("--max-new-tokens", type=_positive, default=128, metavar="N", help="(default: %(default)s)")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="PATTERN", help="leave matching weights dense; repeatable"
    )
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="of the activations (default: auto, the checkpoint's)",
    )
    parser.add_argument(
        "--ranks", type=_positive, metavar="N", help="run tensor parallel on N processes of this machine"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("transformers is not installed; install it, or blocktensor with the extra [transformers]")
    count = ranks.world_size()
    if count is None and (args.ranks or 1) > 1:
        return ranks.launch(args.arguments, args.ranks)
    if count is not None and args.ranks not in (None, count):
        raise ValueError(f"--ranks is {args.ranks}, but {count} ranks were started; drop --ranks")
    ranks.follow_launcher()
    with ranks.joined_mesh() if (count or 1) > 1 else nullcontext() as mesh:
        _generate(args, mesh)


def _generate(args: argparse.Namespace, mesh: Any) -> None:
    import blocktensor as bt
    from blocktensor._formats import get_format

    fmt, kernels = get_format("--format", args.format), bt.backend_info()

    import torch
    import transformers

    from blocktensor._models import generation
    from blocktensor._models.quantizer import parameter_bytes
    from blocktensor._models.summary import format_size

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    model, tokenizer = generation.load_pretrained(args.model, args.dtype)
    ids = generation.encode_prompt(tokenizer, args.prompt)
    sizes = bt.quantize_model(model, fmt, skip=args.skip)
    after = format_size(sizes.bytes_after)
    if mesh is not None:
        model, ids = bt.parallelize(model, mesh).to(mesh.device_type), ids.to(mesh.device_type)
        after += f" ({format_size(parameter_bytes(model))} on the first of {mesh.size()} ranks)"
    show = emit if mesh is None or mesh.get_local_rank() == 0 else lambda text: None
    timing = generation.generate(model, tokenizer, ids, args.max_new_tokens, show)

    rate = "" if timing.tokens_per_second is None else f"{timing.tokens_per_second:.1f} tokens/s, "
    threads = torch.get_num_threads()
    show(
        f"\n\nsize:    {format_size(sizes.bytes_before)} -> {after} in {fmt.name}\n"
        f"speed:   {rate}first of {timing.tokens} tokens after {timing.first_token_seconds:.2f} s\n"
        f"kernels: {kernels if ids.is_cpu else 'reference'}, {threads} thread{'s' * (threads > 1)}\n"
    )
