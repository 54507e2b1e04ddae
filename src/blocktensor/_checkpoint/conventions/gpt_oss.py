"""gpt-oss: MXFP4 experts as `_blocks` and `_scales`."""

from functools import partial

from torch import Tensor

from ..._formats import E8M0, formats
from ..entries import Entry
from ..safetensors.settings import Settings
from ..safetensors.stored import U8, Pool, Stored, layout_of, quantized, without_top_exponent

NAME = "gpt-oss"
MARKS = ("_proj_blocks", "_proj_scales", "_weight.blocks", "_weight.scales")


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    entries = {}
    for owner in pool.ending("_blocks", ".blocks"):
        codes = pool.take(owner.name, owner, [U8])
        if len(codes.shape) < 3 or codes.shape[-1] != 16:
            raise codes.fault(f"has shape {list(codes.shape)}, but rows of blocks of 16 bytes are needed")
        stem = owner.name.removesuffix("blocks")
        scale = pool.take(f"{stem}scales", owner, [U8, E8M0], codes.shape[:-1])
        layout = layout_of(owner, formats()["mxfp4"], (*codes.shape[:-2], 32 * codes.shape[-2]), (32,))
        entry = quantized(layout, settings.dtype, codes.read, scale=partial(_scale, scale))
        # `*_blocks` names a transformers parameter, which is [experts, in, out]. The original release's `*.blocks`
        # names none, so it keeps its stored order.
        entries[stem[:-1]] = entry.permuted([0, 2, 1]) if stem.endswith("_") and len(entry.shape) == 3 else entry
    pool.refuse_leftovers(MARKS)
    return entries


def _scale(stored: Stored) -> Tensor:
    return without_top_exponent(stored.path, stored.name, stored.read().view(U8))
