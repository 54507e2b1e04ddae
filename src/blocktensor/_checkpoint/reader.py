"""Opening a checkpoint in any convention. Only headers are read."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import ranks
from .conventions import (
    awq,
    bitsandbytes,
    block_fp8,
    compressed_tensors,
    dense,
    expert_stacks,
    gpt_oss,
    gptq,
    groups,
    mlx,
    mlx_models,
    modelopt,
    native,
    torchao,
)
from .entries import Checkpoint, Entry, leaf_of, module_of, natural_order
from .errors import CheckpointError, bad_file, brief
from .files.carried import is_for_transformers, side_files
from .files.fields import first_bytes
from .files.locate import CONFIG, GPTQ_CONFIGS, MODELOPT_CONFIG, Location, is_rank_file, locate
from .safetensors.settings import Settings, read_settings
from .safetensors.stored import Pool

_BY_METHOD = {
    "mxfp4": gpt_oss,
    "fp8": block_fp8,
    "modelopt": modelopt,
    "modelopt_fp4": modelopt,
    "compressed-tensors": compressed_tensors,
    "mlx": mlx,
    "gptq": gptq,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
}
_PROPER_NAMES = {"hqq": "HQQ", "aqlm": "AQLM"}
# The architectures whose layers of these names are transformers' `Conv1D`, with weights of shape [in, out].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


def open_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    location = locate(source, revision)
    checkpoint = _open(location)
    described_by = [location.index_file] if location.index_file else []
    if checkpoint.gguf_metadata is None:
        described_by += [location.folder / name for name in (CONFIG, MODELOPT_CONFIG, *GPTQ_CONFIGS)]
    beside = [f for name, f in checkpoint.side_files.items() if isinstance(f, Path) and is_for_transformers(name)]
    return replace(checkpoint, inputs=tuple(file.absolute() for file in (*location.files, *described_by, *beside)))


@contextmanager
def open_headers(source: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    """As `open_checkpoint`, but the weights of a model on the hub stay there, and so do its side files."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield _open(locate(source, scratch=Path(scratch)))
        except CheckpointError as error:
            raise type(error)(str(error).replace(scratch + os.sep, "")) from error.__cause__


def _open(location: Location) -> Checkpoint:
    path, files = location.path, tuple(location.files)
    if first_bytes(files[0], 4) == b"GGUF":
        from .gguf.reader import read_gguf  # importing gguf takes a while

        return read_gguf(path, files, location.opener)
    config, settings = read_settings(location.folder)
    beside = side_files(location.folder) if config is not None else {}
    if is_rank_file(files[0]) and path.is_dir():
        whole, each_rank = ranks.read(files, location.opener)
        joined = Checkpoint(path, native.NAME, natural_order(whole), config, beside, files, ranks=each_rank)
        return replace(joined, activations=settings.activations)
    if is_rank_file(files[0]):
        config, beside = None, {}  # one rank's share is no model
    pool = Pool(files, location.places, location.opener)
    settings = groups.completed(settings, pool)
    convention = _detect(pool, settings)
    entries = convention.read(pool, settings)
    if convention in (gptq, awq, bitsandbytes):
        entries = _as_in_the_model(entries, settings)
    entries = natural_order(entries | pool.rest())
    return Checkpoint(path, convention.NAME, entries, config, beside, files, activations=settings.activations)


def _as_in_the_model(entries: dict[str, Entry], settings: Settings) -> dict[str, Entry]:
    """Transpose the weights of `Conv1D` layers back. These libraries replace such a layer by a linear one."""
    if settings.model_type not in _CONV1D_MODELS:
        return entries
    return {
        name: entry.permuted([1, 0]) if leaf_of(module_of(name)) in _CONV1D_LAYERS and len(entry.shape) == 2 else entry
        for name, entry in entries.items()
    }


def open_model(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """As `open_checkpoint`, with the names and the row order of transformers."""
    return translated(open_checkpoint(source, revision))


def open_tokenizer(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """As `open_checkpoint`, with the tokenizer of a GGUF file as side files."""
    checkpoint = open_checkpoint(source, revision)
    if checkpoint.gguf_metadata is None:
        return checkpoint
    from .gguf import tokenizer

    return replace(checkpoint, side_files=tokenizer.from_gguf(checkpoint.files[0], checkpoint.gguf_metadata))


def translated(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.gguf_metadata is not None and any(key.endswith(".block_count") for key in checkpoint.gguf_metadata):
        from .gguf.model import from_gguf

        return from_gguf(checkpoint)
    if checkpoint.convention == mlx.NAME:
        return mlx_models.from_mlx(checkpoint)
    return expert_stacks.with_llama4_stacked(checkpoint)


def _detect(pool: Pool, settings: Settings) -> Any:
    for convention in (native, torchao):
        if any(convention.KEY in metadata for metadata in pool.metadata.values()):
            return convention
    if settings.method in _BY_METHOD:
        return _BY_METHOD[settings.method]
    if settings.method not in (None, native.NAME, torchao.NAME):
        name = _PROPER_NAMES.get(settings.method or "", brief(settings.method))
        raise bad_file(settings.path, f"the model is quantized with {name}, which is not supported", dense.WAY_OUT)
    is_from_mlx = any(metadata.get("format") == "mlx" for metadata in pool.metadata.values())
    if is_from_mlx and settings.model_type and not pool.ending(".scales"):
        return mlx  # it is not quantized, but MLX has rearranged it all the same
    return next((each for each in (gpt_oss, block_fp8, modelopt, bitsandbytes) if pool.ending(*each.MARKS)), dense)
