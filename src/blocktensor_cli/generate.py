"""`blocktensor generate`."""

import argparse
import sys
from contextlib import nullcontext
from typing import Any

from . import options, ranks
from .terminal import emit

_DEFAULT_FORMAT = "q8_0"


def add_parser(commands: Any) -> None:
    parser = options.add_command(commands, "generate", "answer a prompt with a quantized model, greedily", run)
    parser.add_argument("model", metavar="MODEL", help="a folder, a .gguf file, or a Hugging Face hub name")
    parser.add_argument(
        "--format",
        metavar="F",
        help=f"such as mxfp4, nvfp4 or mxfp8 (default: a quantized model's own, and otherwise {_DEFAULT_FORMAT})",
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


def _generate(args: argparse.Namespace, mesh: Any) -> None:
    import blocktensor as bt
    from blocktensor._checkpoint.inventory import inventory
    from blocktensor._checkpoint.reader import open_model
    from blocktensor._formats import get_format

    fmt = get_format("--format", args.format or _DEFAULT_FORMAT)
    activations = None if args.activations is None else get_format("--activations", args.activations)
    bt.backend_info()  # fails early on a bad BLOCKTENSOR_ISA
    checkpoint = open_model(args.model)

    import torch
    import transformers

    from blocktensor._models.generate import engine
    from blocktensor._models.hf import loading
    from blocktensor._models.quantize.summary import format_size
    from blocktensor._models.weights import parameter_bytes

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    tokenizer = loading.tokenizer_from(checkpoint)
    ids = engine.encode_prompt(tokenizer, args.prompt)
    is_kept = checkpoint.is_quantized and args.format is None
    if is_kept and args.skip:
        raise ValueError("--skip has no effect on a model that is already quantized; drop it, or add --format")
    has_own_file = is_kept and mesh is not None and len(checkpoint.ranks) == mesh.size()
    dtype = options.dtype_of(args) or engine.best_dtype(checkpoint)
    model = loading.rank_from(checkpoint, mesh, dtype) if has_own_file else loading.model_from(checkpoint, dtype)
    if not model.can_generate():
        raise ValueError(f"{args.model}: {type(model).__name__} does not generate text; use a causal language model")
    if is_kept:
        held = inventory(checkpoint)
        names = dict.fromkeys(
            each["format"] for each in held["tensors"] if each["block_size"] or each["loads_as_dense"]
        )
        size = f"{format_size(held['total']['bytes'])} in {', '.join(names)}"
    else:
        sizes = bt.quantize_model(model, fmt, skip=args.skip)
        size = f"{format_size(sizes.bytes_before)} -> {format_size(sizes.bytes_after)} in {fmt.name}"
    if mesh is not None:
        model, ids = (
            (model if has_own_file else bt.parallelize(model, mesh)).to(mesh.device_type),
            ids.to(mesh.device_type),
        )
        size += f" ({format_size(parameter_bytes(model))} on the first of {mesh.size()} ranks)"
    engine.prepare(model, activations, is_sharded=mesh is not None)
    show = emit if mesh is None or mesh.get_local_rank() == 0 else lambda text: None
    timing = engine.generate(model, tokenizer, ids, args.max_new_tokens, show)

    rate = "" if timing.tokens_per_second is None else f"{timing.tokens_per_second:.1f} tokens/s, "
    threads = torch.get_num_threads()
    show(
        f"\n\nsize:    {size}\n"
        f"speed:   {rate}first of {timing.tokens} tokens after {timing.first_token_seconds:.2f} s\n"
        f"kernels: {bt.backend_info(ids.device)}, {threads} thread{'s' * (threads > 1)}\n"
    )
