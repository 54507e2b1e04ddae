"""Block FP8, as DeepSeek and Qwen publish it. `weight_scale_inv` multiplies, despite its name."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._formats import E8M0, formats
from ..._tensor import BlockTensor
from ..entries import CACHE_SCALES, Checkpoint, Entry, leaf_of, module_of
from ..errors import blaming
from ..files.fields import items
from ..safetensors.settings import Settings
from ..safetensors.stored import E4M3, FLOATS, U8, Pool, Stored, layout_of, quantized, scale_shape
from ..target import Notes, describe, first_fitting, float_scales, is_ragged
from .serving import Serving, fused_with, has_cache_zero_points

NAME = "fp8"
MARKS = ("_scale_inv",)
_TILE = (128, 128)


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    with blaming(settings.path):
        tile = items(settings.values, "weight_block_size", int, None if settings.values else _TILE, count=2)
    entries = {}
    for owner in list(pool.tensors.values()):
        if owner.dtype not in (E4M3, torch.int8):
            continue
        name, scale_name = owner.name, _scale_name(pool, owner.name)
        if owner.dtype == torch.int8:
            if scale_name in pool:
                entries[name] = _fp4(pool, owner, scale_name, settings.dtype)
        elif tile is None:
            entries[name] = unblocked(pool, owner, scale_name, settings.dtype)
        else:
            entries[name] = tiled(pool, owner, scale_name, settings.dtype, tile)
    pool.refuse_leftovers([*MARKS, ".weight_scale"])
    return entries


def _scale_name(pool: Pool, name: str) -> str:
    """DeepSeek-V4 has `<module>.scale`. Beside a dense weight, a tensor of that name is a parameter of the model."""
    names = [f"{name}_scale", f"{name}_scale_inv", *[name.removesuffix("weight") + "scale"] * name.endswith(".weight")]
    return next(filter(pool.__contains__, names), names[1])


def _fp4(pool: Pool, owner: Stored, scale_name: str, dtype: torch.dtype) -> Entry:
    """DeepSeek-V4's experts, which are MXFP4 with two codes in each int8."""
    codes = pool.take_matrix(owner.name, owner, torch.int8)
    layout = layout_of(owner, formats()["mxfp4"], (*codes.shape[:-1], 2 * codes.shape[-1]), (1, 32))
    scale = pool.take(scale_name, owner, [E8M0, U8], scale_shape(layout))
    return quantized(layout, dtype, codes.read, scale=scale.read)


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


class BlockFp8(Serving):
    name = NAME

    def __init__(self, source: Checkpoint, notes: Notes) -> None:
        if source.config and source.config.get("model_type") == "deepseek_v4":  # vLLM assumes FP4 experts otherwise
            source = replace(source, config=source.config | {"expert_dtype": "fp8"})
        super().__init__(source, notes)
        self._keeps_cache_scales = False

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
        if reason is not None or len(entry.shape) != 2:
            return reason
        if name in self.structure.in_float32 and self.may_choose(is_fresh):
            return "transformers runs this layer only in float32"
        if is_fresh and is_ragged(entry.shape, _TILE):
            return "transformers misreads partial tiles"
        if entry.shape[0] % _TILE[0] and leaf_of(module_of(name)) in fused_with(name)[:-1]:
            return "vLLM joins another weight to it in the middle of a tile"
        return None

    def prepare(self, entries: Mapping[str, Entry]) -> None:
        for name, entry in entries.items():
            if entry.layout and name in self.structure.of_subclasses:
                self.notes.add("on a GPU, transformers needs FineGrainedFP8Config(dequantize=True) for this", name)
            if entry.layout and is_ragged(entry.shape, _TILE):
                self.notes.add("transformers may misread these partial tiles", name)
        are_single = all(entry.numel == 1 for name, entry in entries.items() if leaf_of(name) in CACHE_SCALES)
        self._keeps_cache_scales = are_single and not has_cache_zero_points(entries)

    def keeps(self, scale_name: str, weight: Entry | None) -> bool:
        return self._keeps_cache_scales and leaf_of(scale_name) in CACHE_SCALES  # inputs are scaled dynamically

    def flatten(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not isinstance(tensor, BlockTensor):
            return {name: tensor}
        return {name: tensor.codes.view(E4M3), f"{name}_scale_inv": float_scales(tensor, _TILE).float()}

    def settings(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        dense = self.dense_modules(entries)
        return {
            "quant_method": NAME,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(_TILE),
            "modules_to_not_convert": dense,  # for transformers
            "ignored_layers": dense,  # for vLLM
        }
