"""NVIDIA ModelOpt: NVFP4 whose outer scale is a multiplier, and FP8 with a scale per tensor or per row."""

import math
from functools import partial

import torch

from ..._formats import formats
from ..entries import Entry
from ..errors import bad_file, blaming, brief
from ..files.fields import field, positive
from ..safetensors.settings import Settings
from ..safetensors.stored import E4M3, F32, FLOATS, U8, Pool, Stored, layout_of, quantized, scale_shape
from .block_fp8 import unblocked

NAME = "modelopt"
MARKS = (".weight_scale_2", "_proj_weight_scale_2")
_STACKS = (".experts.gate_up_proj", ".experts.down_proj")  # of gpt-oss and Llama 4
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    with blaming(settings.path):
        algorithm = field(settings.values, "quant_algo", str, "NVFP4")
        group = positive(settings.values, "group_size", 16)
    if algorithm.upper() not in _ALGORITHMS:
        raise bad_file(settings.path, f"ModelOpt's {brief(algorithm)} is not supported", "use an NVFP4 or FP8 export")
    for stored in pool.ending(".pre_quant_scale"):
        raise stored.fault("scales the inputs, as AWQ does, which is not supported", "use a plain NVFP4 export")
    entries = {}
    for owner in pool.ending(".weight"):
        name = owner.name
        if owner.dtype == E4M3:
            entries[name] = unblocked(pool, owner, f"{name}_scale", settings.dtype)
        elif owner.dtype == U8:
            codes = pool.take_matrix(name, owner, U8)
            layout = layout_of(owner, formats()["nvfp4"], (*codes.shape[:-1], 2 * codes.shape[-1]), (group,))
            scale = pool.take(f"{name}_scale", owner, [E4M3], scale_shape(layout))
            outer = pool.take(f"{name}_scale_2", owner, [F32], ())
            entries[name] = quantized(layout, settings.dtype, codes.read, scale=scale.read, outer_scale=outer.read)
    for owner in pool.ending(*_STACKS):
        if owner.dtype in (E4M3, U8):
            entries[owner.name] = _stack(pool, owner, group, settings.dtype)
    for stored in pool.ending(*(f"{stack}_input_scale" for stack in _STACKS)):
        name = f"{stored.name.removesuffix('_input_scale')}.input_scale"  # as other activation scales are named
        pool.tensors[name] = pool.tensors.pop(stored.name)
    pool.refuse_leftovers(["weight_scale", "weight_scale_2"])
    return entries


def _stack(pool: Pool, owner: Stored, group: int, dtype: torch.dtype) -> Entry:
    """Experts as [experts, in, out]. ModelOpt quantizes their transpose, and then transposes the parts back."""
    codes, scale_name = pool.take(owner.name, owner, [E4M3, U8]), f"{owner.name}_weight_scale"
    if len(codes.shape) != 3:
        raise codes.fault(f"has shape {list(codes.shape)}, but a stack of matrices is needed")
    experts, rows, outputs = codes.shape
    if codes.dtype == E4M3:
        scale = pool.take(scale_name, owner, FLOATS)
        # A scale for each output, for each expert, or for all, as the block that it covers.
        blocks = {experts * outputs: (1, 1, -1), experts: (1, -1, -1), 1: (-1, -1, -1)}
        if (block := blocks.get(math.prod(scale.shape))) is None:
            raise scale.fault(f"has shape {list(scale.shape)}, which does not fit {list(codes.shape)}")
        layout = layout_of(owner, formats()["fp8"], (experts, outputs, rows), block, scale.dtype)
        parts = {"scale": lambda: scale.read().reshape(scale_shape(layout))}
    else:
        layout = layout_of(owner, formats()["nvfp4"], (experts, outputs, 2 * rows), (group,))
        scale = pool.take(scale_name, owner, [E4M3], (experts, scale_shape(layout)[2], outputs))
        outer = pool.take(f"{scale_name}_2", owner, [F32], ())
        parts = {"scale": partial(_transposed, scale), "outer_scale": outer.read}
    return quantized(layout, dtype, partial(_transposed, codes), **parts).permuted([0, 2, 1])


def _transposed(stack: Stored) -> torch.Tensor:
    return stack.read().view(U8).mT.contiguous()
