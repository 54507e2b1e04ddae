"""Checkpoints: one module per convention, behind one reader and one writer."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from .._formats import Format, get_format
from .conventions import mlx
from .entries import Checkpoint, LazyTensors, entries_of
from .errors import CheckpointError, raised_by
from .files.carried import is_for_transformers, side_files
from .reader import open_checkpoint, translated
from .safetensors.settings import without_settings
from .writer import GGUF, Destination, write_checkpoint

__all__ = ["load", "save"]


@runtime_checkable
class Tokenizer(Protocol):
    def save_pretrained(self, save_directory: str, /) -> object: ...


def load(path: str | os.PathLike[str], *, revision: str | None = None) -> LazyTensors:
    """Open a checkpoint in any convention of docs/checkpoints.md. Each tensor is read when it is looked up.

    Writing to a tensor never changes the file. Later lookups see the write only if the tensor's bytes needed no
    conversion, so use `dict(bt.load(path))` for tensors that you will edit and save.

    Args:
        path: A file, a folder, or the name of a model on the Hugging Face hub.
        revision: A branch, tag or commit on the hub. It may also follow the name, as in "owner/model@v2".

    Returns:
        A mapping from logical names, such as `model.norm.weight`, to quantized and dense tensors. It also has the
        attributes `convention` and `config`.
    """
    with raised_by("load"):
        return LazyTensors(open_checkpoint(path, revision))


def save(
    tensors: Mapping[str, Tensor],
    path: str | os.PathLike[str],
    convention: str | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    requantize: str | Format | None = None,
    max_shard_size: int = 5_000_000_000,
    overwrite: bool = False,
    tokenizer: Tokenizer | None = None,
) -> None:
    """Write tensors with their codes and block scales unchanged. If that is impossible, raise and write nothing.

    Args:
        tensors: Tensors by name, as from `state_dict()`. A mapping from `load` brings its config and tokenizer along.
        path: A folder, or a single file if it ends in .safetensors or .gguf.
        convention: "blocktensor", "compressed-tensors", "fp8", "gguf" or "dense". The default is "blocktensor", or
            "gguf" for a .gguf file.
        config: The model's config.json, as a dict.
        requantize: A format to which the tensors that the convention cannot hold are quantized again.
        max_shard_size: The size in bytes at which a folder's weights are split into several files.
        overwrite: Whether to replace an existing file, or everything in an existing checkpoint's folder.
        tokenizer: A tokenizer or processor of transformers, to save with the model. A GGUF model needs one.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"save: the path is a {type(path).__name__}; pass the tensors first, and then a path")
    if not isinstance(config, Mapping | None):
        raise TypeError(f"save: config is a {type(config).__name__}; pass a dict, such as model.config.to_dict()")
    if not isinstance(tokenizer, Tokenizer | None):
        raise TypeError(f"save: tokenizer is a {type(tokenizer).__name__}; pass one from bt.load_tokenizer")
    if isinstance(tensors, LazyTensors):
        source = tensors._as_edited()
    else:
        source = Checkpoint(Path(path), "memory", entries_of("save", tensors))
    if config is not None:
        source = replace(source, config=without_settings(config))
    fmt = None if requantize is None else get_format("save", requantize)
    with raised_by("save"):
        destination = Destination(path, convention, overwrite, max_shard_size, progress=False)
        if source.convention == mlx.NAME and source.config is not None:
            source = translated(source)  # the config promises the tensors of transformers
        with _with_tokenizer(source, tokenizer, destination) as whole:
            notes = write_checkpoint(whole, destination, requantize=fmt)
    for note in notes:
        warnings.warn(f"save: {note}", stacklevel=2)


@contextmanager
def _with_tokenizer(source: Checkpoint, tokenizer: Tokenizer | None, destination: Destination) -> Iterator[Checkpoint]:
    """The source with this tokenizer's files in place of its own."""
    if tokenizer is None:
        yield source
        return
    if destination.checked().convention != GGUF and destination.is_file:
        raise CheckpointError("a lone safetensors file has no place for a tokenizer; name a folder")
    if destination.checked().convention == GGUF and (source.config is None or source.gguf_metadata is not None):
        raise CheckpointError("GGUF holds a tokenizer only with a model; pass its state_dict() and its config too")
    others = ("generation_config.json", "processor_config.json")
    kept = {
        name: file for name, file in source.side_files.items() if name.endswith(others) or not is_for_transformers(name)
    }
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        yield replace(source, side_files=kept | side_files(Path(folder)))
