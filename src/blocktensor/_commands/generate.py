"""`blocktensor generate`: load a model, quantize it if need be, and answer a prompt."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._checkpoint.entries import Checkpoint
from .._checkpoint.inventory import inventory
from .._checkpoint.reader import open_model
from .._checkpoint.writer import dense_notes
from .._formats import dtype_name, get_format
from .._kernels import backend_info
from .._models.api import parallelize, quantize_model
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
    tokens: int
    first_token_seconds: float
    tokens_per_second: float | None
    kernels: str
    threads: int
    notes: Sequence[str]


def generate(
    source: str,
    prompt: str,
    on_text: Callable[[str], None],
    *,
    max_new_tokens: int,
    format: str | None,
    default_format: str,
    skip: Sequence[str] = (),
    activations: str | None = None,
    dtype: str | None = None,
    mesh: "DeviceMesh | None" = None,
    progress: bool = False,
) -> Generation:
    """Decode greedily, and pass the text to `on_text` as it comes.

    Without a `format`, a quantized checkpoint is used as it is, and a dense one is quantized to `default_format`. With
    a `mesh`, all of its ranks must make this call.
    """
    fmt = format_or_mix("--format", format or default_format).name
    input_format = None if activations is None else get_format("--activations", activations)
    backend_info()  # fails early on a bad BLOCKTENSOR_ISA
    checkpoint = open_model(source)

    from .._models.generate import engine  # these import transformers, which takes seconds
    from .._models.hf import loading

    if not progress:
        hide_loading_bars()
    engine.check_generates_text(source, loading.skeleton(checkpoint))
    tokenizer = loading.tokenizer_from(checkpoint)
    ids = engine.encode_prompt(tokenizer, prompt)
    is_kept = checkpoint.is_quantized and format is None
    if is_kept and skip:
        raise ValueError("--skip has no effect on a model that is already quantized; drop it, or add --format")
    model_dtype = dtype_or_none(dtype) or engine.best_dtype(checkpoint)
    if is_kept and mesh is not None and len(checkpoint.ranks) == mesh.size():
        model, is_sharded = loading.rank_from(checkpoint, mesh, model_dtype), True
    else:
        model, is_sharded = loading.model_from(checkpoint, model_dtype), False

    if is_kept:
        size = _loaded_size(checkpoint, model, is_sharded)
    else:
        summary = quantize_model(model, fmt, skip=skip)
        size = ModelSize([fmt], summary.bytes_after, summary.bytes_before)
    if mesh is not None:
        model, ids = (model if is_sharded else parallelize(model, mesh)).to(mesh.device_type), ids.to(mesh.device_type)
    rank_nbytes = None if mesh is None else parameter_bytes(model)
    engine.prepare(model, input_format, is_sharded=mesh is not None)
    timing = engine.generate(model, tokenizer, ids, max_new_tokens, on_text)
    notes = dense_notes(checkpoint) if is_kept else []
    return Generation(size, rank_nbytes, *timing, str(backend_info(ids.device)), torch.get_num_threads(), notes)


def _loaded_size(checkpoint: Checkpoint, model: torch.nn.Module, is_sharded: bool) -> ModelSize:
    """A rank has loaded only its own shards, so for it the whole model's size comes from the headers."""
    dtype = next(model.parameters()).dtype
    held = [each for each in checkpoint.entries.values() if each.layout or each.stored]
    formats = dict.fromkeys(each.kind if each.layout else dtype_name(dtype) for each in held)
    nbytes = inventory(checkpoint.with_dtype(dtype))["total"]["bytes"] if is_sharded else parameter_bytes(model)
    return ModelSize(list(formats), nbytes, None)
