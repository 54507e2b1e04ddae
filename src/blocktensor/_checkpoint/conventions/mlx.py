"""MLX: codes in 32-bit words, with `scales` and, in the affine mode, `biases`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._formats import Format, formats
from ..._grid import make_grid
from ..._packed.codec import divide
from ..entries import Entry, module_of
from ..errors import blaming, brief
from ..files.fields import field, positive
from ..safetensors.settings import Settings
from ..safetensors.stored import F32, FLOATS, U8, Pool, Stored, layout_of, quantized, scale_shape

NAME = "mlx"
_MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4"}
_AFFINE = {bits: Format(f"mlx_affine{bits}", f"uint{bits}", (64,), torch.float16, "offset") for bits in range(2, 9)}


def _format(values: dict[str, Any], module: str) -> tuple[Format, int]:
    """The format of one module. If the module has its own settings, they replace all of the model's."""
    values = own if isinstance(own := values.get(module), dict) else values
    mode = field(values, "mode", str, "affine")
    fmt = formats()[_MODES[mode]] if mode in _MODES else _AFFINE.get(positive(values, "bits"))
    if fmt is None or mode not in ("affine", *_MODES):
        raise ValueError(f"MLX's mode {brief(mode)} with {brief(values.get('bits'))} bits is not supported")
    assert fmt.block_size
    return fmt, positive(values, "group_size", fmt.block_size[0])


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    entries = {}
    for owner in pool.ending(".weight"):
        if owner.dtype != torch.uint32:
            continue
        module, codes = module_of(owner.name), pool.take_matrix(owner.name, owner, torch.uint32)
        with blaming(settings.path):
            fmt, group = _format(settings.values, module)
        is_affine = fmt.scale_rule == "offset"
        scale_dtype = pool.tensors.get(f"{module}.scales", owner).dtype if is_affine else None
        layout = layout_of(owner, fmt, (*codes.shape[:-1], codes.shape[-1] * 32 // fmt.bits), (group,), scale_dtype)
        scale = pool.take(f"{module}.scales", owner, FLOATS if is_affine else [U8], scale_shape(layout))
        parts = {"scale": scale.read}
        if is_affine:
            parts["offset"] = pool.take(f"{module}.biases", owner, [scale.dtype], scale.shape).read
        elif layout.has_outer and f"{module}.global_scale" in pool:
            experts = codes.shape[:-2] if pool.tensors[f"{module}.global_scale"].nbytes > F32.itemsize else ()
            parts["outer_scale"] = partial(_outer_scale, pool.take(f"{module}.global_scale", owner, [F32], experts))
            if experts:
                layout = layout._replace(outer_grid=make_grid("load", layout.shape, (-1, -1)))
        entries[owner.name] = quantized(layout, settings.dtype, codes.read, **parts)
    pool.refuse_leftovers([".scales", ".biases", ".global_scale"])
    return entries


def _outer_scale(amax: Stored) -> Tensor:
    return divide(amax.read(), 448 * 6)
