"""The tensors of a GGUF file, under its own names and in its own row order."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gguf
import torch
from torch import Tensor

from ..._grid import make_grid, pieces
from ..._packed import Layout
from ..._packed.memory import drop_pages
from ..._tensor import BlockTensor
from ..._tensor.layouts import layout_for
from ..entries import Checkpoint, Entry
from ..errors import bad_file, brief
from ..files.mapping import Opener
from ..safetensors.stored import assemble, from_bytes, without_top_exponent
from .header import GgufTensor, read_header
from .records import DENSE, RECORD_TYPES

NAME = "gguf"
_Q = gguf.GGMLQuantizationType


def read_gguf(path: Path, files: Sequence[Path], opener: Opener) -> Checkpoint:
    headers = [read_header(file, opener) for file in files]
    metadata = headers[0][0]
    tensors: dict[str, GgufTensor] = {}
    if metadata.get("split.count", len(files)) not in (0, len(files)):
        raise bad_file(files[0], "it is one of several parts", "keep the parts together, under their own names")
    for tensor in (tensor for _, listed in headers for tensor in listed):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise bad_file(tensor.path, f"{brief(tensor.name)} is there twice")
    outer = {
        name: tensors.pop(outer_name(name), None) for name, tensor in list(tensors.items()) if tensor.type == _Q.NVFP4
    }
    entries = {name: _entry(tensor, outer.get(name)) for name, tensor in tensors.items()}
    return Checkpoint(path, NAME, entries, files=tuple(files), gguf_metadata=metadata)


def outer_name(name: str) -> str:
    return name.removesuffix(".weight") + ".scale"


def _entry(tensor: GgufTensor, outer: GgufTensor | None) -> Entry:
    if tensor.type in DENSE:
        return Entry(tensor.shape, DENSE[tensor.type], None, partial(_dense, tensor))
    if tensor.type not in RECORD_TYPES:
        return Entry(tensor.shape, torch.float32, None, partial(_dequantized, tensor), stored=tensor)
    layout = layout_for("load", RECORD_TYPES[tensor.type].format, tensor.shape, None)
    if outer is not None:
        count = math.prod(outer.shape)
        if outer.type != _Q.F32 or not (count == 1 or (count,) == tensor.shape[:-2]):
            raise bad_file(outer.path, f"{brief(outer.name)} is not one float32 for each matrix")
        layout = layout._replace(outer_grid=make_grid("load", tensor.shape, None if count == 1 else (-1, -1)))
    return Entry(tensor.shape, torch.float32, layout, partial(_quantized, tensor, outer, layout))


def _dense(tensor: GgufTensor) -> Tensor:
    return from_bytes(tensor.read(), DENSE[tensor.type], tensor.shape)


def _quantized(tensor: GgufTensor, outer: GgufTensor | None, layout: Layout) -> BlockTensor:
    parts = RECORD_TYPES[tensor.type].split(records := tensor.read())
    drop_pages(records)
    codes, scale = parts.pop("codes"), parts["scale"]
    if tensor.type == _Q.MXFP4:
        without_top_exponent(tensor.path, tensor.name, scale)
    elif tensor.type == _Q.NVFP4 and scale.numel() and int(scale.max()) >= 0x7F:
        if int(scale.max()) > 0x7F:
            raise bad_file(tensor.path, f"{brief(tensor.name)} has a scale with a sign, which NVFP4 in GGUF lacks")
        scale.masked_fill_(scale == 0x7F, 0)  # this byte is NaN in E4M3, but GGUF reads it as zero
    if outer is not None:
        parts["outer_scale"] = _dense(outer).flatten()
    return assemble(layout, torch.float32, codes, parts)


def _dequantized(tensor: GgufTensor) -> Tensor:
    """Decode with the gguf package. It needs several times the memory of its result, so it gets a piece at a time."""
    block, size = gguf.GGML_QUANT_SIZES[tensor.type]
    records, values = tensor.read().view(-1, size), torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
    try:
        for source, target in zip(
            *(t.split(pieces.size(block)) for t in (records, values.view(-1, block))), strict=True
        ):
            if len(source):
                target.copy_(torch.from_numpy(gguf.dequantize(source.numpy(), tensor.type)))
    except NotImplementedError:
        cause = f"{brief(tensor.name)} is {tensor.type.name}, which the gguf package cannot decode"
        raise bad_file(tensor.path, cause, "use a file of another type") from None
    return values
