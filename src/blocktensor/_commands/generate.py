"""`blocktensor generate`: load a model, quantize it if need be, and answer prompts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._checkpoint.entries import Checkpoint
from .._checkpoint.inventory import inventory
from .._checkpoint.reader import open_model
from .._checkpoint.writer import dense_notes
from .._formats import dtype_name, get_format
from .._kernels import backend_info
from .._models.api import parallelize, quantize_model
from .._models.cache.store import parse_formats
from .._models.generate.preparing import best_dtype, check_generates_text, checked_device, prepare
from .._models.quantize.choices import format_or_mix
from .._models.weights import parameter_bytes
from .arguments import dtype_or_none, hide_loading_bars

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ModelSize(NamedTuple):
    formats: list[str]
    nbytes: int  # of the parameters in memory
    nbytes_before: int | None  # None if the checkpoint's own quantized weights were used


class Generation(NamedTuple):
    size: ModelSize
    rank_nbytes: int | None  # of the parameters on this rank, under tensor parallelism
    cache_nbytes: int
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None
    kernels: str
    threads: int
    notes: Sequence[str]


def generate(
    source: str,
    prompts: Iterable[str],
    on_text: Callable[[str], None],
    *,
    max_new_tokens: int,
    format: str | None,
    default_format: str,
    is_chat: bool = False,
    sampling: Mapping[str, Any],
    skip: Sequence[str] = (),
    activations: str | None = None,
    cache: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    mesh: "DeviceMesh | None" = None,
    progress: bool = False,
) -> Generation | None:
    """Answer the prompts as one conversation, and pass the text to `on_text` as it comes.

    Returns the figures of the last answer, if there was one. `sampling` holds arguments of `Generator.stream`. Without
    a `format`, a quantized checkpoint is used as it is, and a dense one is quantized to `default_format`. With a
    `mesh`, all of its ranks must make this call.
    """
    fmt = format_or_mix("--format", format or default_format).name
    input_format = None if activations is None else get_format("--activations", activations)
    if cache is not None:
        parse_formats("--cache", cache)
    target = checked_device("--device", device or (mesh.device_type if mesh else "cpu"))
    backend_info()  # fails early on a bad BLOCKTENSOR_ISA
    checkpoint = open_model(source)

    from .._models.generate import engine, text  # these import transformers, which takes seconds
    from .._models.hf import loading

    if not progress:
        hide_loading_bars()
    check_generates_text(source, loading.skeleton(checkpoint))
    tokenizer = loading.tokenizer_from(checkpoint)
    if is_chat and not tokenizer.chat_template:
        raise ValueError(f"{source}: its tokenizer has no chat template; drop --chat, or use an instruction model")
    for prompt in () if is_chat else (prompts := list(prompts)):  # a bad one should not wait for the weights
        text.encode("--prompt", tokenizer, text.as_question(tokenizer, prompt))
    is_kept = checkpoint.is_quantized and format is None
    if is_kept and skip:
        raise ValueError("--skip has no effect on a model that is already quantized; drop it, or add --format")
    model_dtype = dtype_or_none(dtype) or best_dtype(checkpoint)
    if is_kept and mesh is not None and len(checkpoint.ranks) == mesh.size():
        model, is_sharded = loading.rank_from(checkpoint, mesh, model_dtype), True
    else:
        model, is_sharded = loading.model_from(checkpoint, model_dtype), False

    if is_kept:
        size = _loaded_size(checkpoint, model, is_sharded)
    else:
        summary = quantize_model(model, fmt, skip=skip)
        size = ModelSize([fmt], summary.bytes_after, summary.bytes_before)
    if mesh is not None and not is_sharded:
        parallelize(model, mesh)
    rank_nbytes = None if mesh is None else parameter_bytes(model)
    prepare(model, input_format, target, is_sharded=mesh is not None)
    generator = engine.owning(model, tokenizer, cache)

    messages: list[dict[str, str]] = []
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        answer, question = "", messages if tokenizer.chat_template else prompt
        for piece in generator.stream(question, max_new_tokens=max_new_tokens, **sampling):
            on_text(piece)
            answer += piece
        messages.append({"role": "assistant", "content": answer})
    if not messages:
        return None
    return Generation(
        size,
        rank_nbytes,
        generator.cache_nbytes,
        *engine.last_timing(generator),
        str(backend_info(target)),
        torch.get_num_threads(),
        dense_notes(checkpoint) if is_kept else [],
    )


def _loaded_size(checkpoint: Checkpoint, model: torch.nn.Module, is_sharded: bool) -> ModelSize:
    """A rank has loaded only its own shards, so for it the whole model's size comes from the headers."""
    dtype = next(model.parameters()).dtype
    held = [each for each in checkpoint.entries.values() if each.layout or each.stored]
    formats = dict.fromkeys(each.kind if each.layout else dtype_name(dtype) for each in held)
    nbytes = inventory(checkpoint.with_dtype(dtype))["total"]["bytes"] if is_sharded else parameter_bytes(model)
    return ModelSize(list(formats), nbytes, None)
