"""NVIDIA ModelOpt: NVFP4 whose outer scale is a multiplier, and FP8 with a scale per tensor or per row."""

from ..._formats import formats
from ..entries import Entry
from ..errors import bad_file, blaming, brief
from ..files.fields import field, positive
from ..safetensors.settings import Settings
from ..safetensors.stored import E4M3, F32, U8, Pool, layout_of, quantized, scale_shape
from .block_fp8 import unblocked

NAME = "modelopt"
MARKS = (".weight_scale_2",)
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
    pool.refuse_leftovers(["weight_scale", "weight_scale_2"])
    return entries
