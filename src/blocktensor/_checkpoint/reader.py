"""Opening a checkpoint in any convention. Only headers are read."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import ranks
from .conventions import block_fp8, compressed_tensors, dense, gpt_oss, mlx, modelopt, native, torchao
from .entries import Checkpoint, natural_order
from .errors import bad_file, brief
from .files.fields import first_bytes
from .files.locate import CONFIG, MODELOPT_CONFIG, Location, is_rank_file, locate, side_files
from .safetensors.settings import Settings, read_settings
from .safetensors.stored import Pool

_BY_METHOD = {
    "mxfp4": gpt_oss,
    "fp8": block_fp8,
    "modelopt": modelopt,
    "modelopt_fp4": modelopt,
    "compressed-tensors": compressed_tensors,
    "mlx": mlx,
}
_PROPER_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "bitsandbytes": "bitsandbytes", "hqq": "HQQ", "aqlm": "AQLM"}


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    location = locate(source)
    checkpoint = _open(location)
    described_by = [location.index_file] if location.index_file else []
    if checkpoint.gguf_metadata is None:
        described_by += [location.folder / CONFIG, location.folder / MODELOPT_CONFIG]
    beside = [file for file in checkpoint.side_files.values() if isinstance(file, Path)]
    return replace(checkpoint, inputs=tuple(file.absolute() for file in (*location.files, *described_by, *beside)))


def _open(location: Location) -> Checkpoint:
    path, files = location.path, tuple(location.files)
    if first_bytes(files[0], 4) == b"GGUF":
        from .gguf.reader import read_gguf  # importing gguf takes a while

        return read_gguf(path, files)
    config, settings = read_settings(location.folder)
    beside = side_files(location.folder) if config is not None else {}
    if is_rank_file(files[0]) and path.is_dir():
        whole, each_rank = ranks.read(files)
        return Checkpoint(path, native.NAME, natural_order(whole), config, beside, files, ranks=each_rank)
    if is_rank_file(files[0]):
        config, beside = None, {}  # one rank's share is no model
    pool = Pool(files, location.places)
    convention = _detect(pool, settings)
    entries = convention.read(pool, settings)
    return Checkpoint(path, convention.NAME, natural_order(entries | pool.rest()), config, beside, files)


def open_model(source: str | os.PathLike[str]) -> Checkpoint:
    """As `open_checkpoint`, with the names and the row order of transformers."""
    return translated(open_checkpoint(source))


def translated(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.gguf_metadata is not None and any(key.endswith(".block_count") for key in checkpoint.gguf_metadata):
        from .gguf.model import from_gguf

        return from_gguf(checkpoint)
    if checkpoint.convention == mlx.NAME:
        return replace(checkpoint, entries=natural_order(mlx.with_experts_apart(checkpoint.entries)))
    return checkpoint


def _detect(pool: Pool, settings: Settings) -> Any:
    for convention in (native, torchao):
        if any(convention.KEY in metadata for metadata in pool.metadata.values()):
            return convention
    if settings.method in _BY_METHOD:
        return _BY_METHOD[settings.method]
    if settings.method not in (None, native.NAME, torchao.NAME):
        name = _PROPER_NAMES.get(settings.method or "", brief(settings.method))
        raise bad_file(settings.path, f"the model is quantized with {name}, which is not supported", dense.WAY_OUT)
    return next((each for each in (gpt_oss, block_fp8, modelopt) if pool.ending(*each.MARKS)), dense)
