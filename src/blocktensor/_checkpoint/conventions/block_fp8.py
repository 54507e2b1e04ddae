"""Block FP8, as DeepSeek and Qwen publish it. `weight_scale_inv` multiplies, despite its name."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._formats import E8M0, formats
from ..._tensor import BlockTensor
from ..entries import CACHE_SCALES, Entry, leaf_of
from ..errors import blaming
from ..files.fields import items
from ..safetensors.settings import Settings
from ..safetensors.stored import E4M3, FLOATS, U8, Pool, Stored, layout_of, quantized, scale_shape
from ..target import LinearOnly, dense_modules, describe, first_fitting, float_scales, is_ragged

NAME = "fp8"
MARKS = ("_scale_inv",)
_TILE = (128, 128)


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    with blaming(settings.path):
        tile = items(settings.values, "weight_block_size", int, None if settings.values else _TILE, count=2)
    entries = {}
    for owner in list(pool.tensors.values()):
        name = owner.name
        if owner.dtype != E4M3:
            continue
        scale_name = f"{name}_scale" if f"{name}_scale" in pool else f"{name}_scale_inv"
        if tile is None:
            entries[name] = unblocked(pool, owner, scale_name, settings.dtype)
        else:
            entries[name] = tiled(pool, owner, scale_name, settings.dtype, tile)
    pool.refuse_leftovers([*MARKS, ".weight_scale"])
    return entries


def tiled(pool: Pool, owner: Stored, scale_name: str, dtype: torch.dtype, tile: tuple[int, ...]) -> Entry:
    """An entry of E4M3 codes with one scale per tile."""
    codes, found = pool.take_matrix(owner.name, owner, E4M3), pool.tensors.get(scale_name, owner).dtype
    fmt = formats()["fp8" if tile[-1] == -1 else "fp8_block"]
    layout = layout_of(owner, fmt, codes.shape, tile, E8M0 if found == U8 else found)
    scale = pool.take(scale_name, owner, [*FLOATS, E8M0, U8], scale_shape(layout))
    return quantized(layout, dtype, codes.read, scale=scale.read)


def unblocked(pool: Pool, owner: Stored, scale_name: str, dtype: torch.dtype) -> Entry:
    """An entry of E4M3 codes with one scale per tensor or per row."""
    stored = pool.tensors.get(scale_name)
    if stored is not None and stored.shape == owner.shape[:-1]:
        pool.tensors[scale_name] = stored._replace(shape=(*stored.shape, 1))
    is_single = stored is not None and math.prod(stored.shape) == 1
    return tiled(pool, owner, scale_name, dtype, (-1, -1) if is_single else (1, -1))


class BlockFp8(LinearOnly):
    name = NAME

    def objection(self, entry: Entry) -> str | None:
        layout = entry.layout
        assert layout is not None
        if len(entry.shape) != 2:
            return f"it has {len(entry.shape)} dims, and {NAME} holds matrices"
        if layout.format.element != "e4m3" or layout.has_outer or not first_fitting(layout, [_TILE]):
            return f"it is {describe(layout)}, and {NAME} holds only E4M3 in tiles of 128 x 128"
        return None

    def dense_reason(self, name: str, entry: Entry, is_fresh: bool) -> str | None:
        reason = super().dense_reason(name, entry, is_fresh)
        if reason is None and is_fresh and is_ragged(entry.shape, _TILE):
            return "transformers misreads partial tiles"
        return reason

    def keeps(self, scale_name: str, weight: Entry | None) -> bool:
        return leaf_of(scale_name) in CACHE_SCALES  # block FP8 scales its inputs dynamically

    def flatten(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not isinstance(tensor, BlockTensor):
            return {name: tensor}
        return {name: tensor.codes.view(E4M3), f"{name}_scale_inv": float_scales(tensor, _TILE).float()}

    def settings(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        dense = dense_modules(entries)
        return {
            "quant_method": NAME,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(_TILE),
            "modules_to_not_convert": dense,  # for transformers
            "ignored_layers": dense,  # for vLLM
        }
