"""Bringing tensors of one format to the same part types, with no change in their values."""

from collections.abc import Sequence

import torch

from .codec import decode_scale
from .data import Packed
from .layout import Layout


def common_types(layouts: Sequence[Layout]) -> Layout:
    """The first layout, with parts that can hold those of all the others."""
    dtypes = {layout.scale_dtype for layout in layouts}
    return layouts[0]._replace(
        scale_dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
        has_divisor=any(layout.has_divisor for layout in layouts),
    )


def widen(packed: Packed, types: Layout) -> Packed:
    """`packed` with the part types of `types`. The codes are shared."""
    layout = packed.layout._replace(scale_dtype=types.scale_dtype, has_divisor=types.has_divisor)
    parts = {}
    for name, dtype in layout.part_dtypes.items():
        part = packed.parts[name] if name in packed.parts else torch.ones_like(packed.parts["outer_scale"])
        parts[name] = part if part.dtype == dtype else decode_scale(part, packed.layout.scale_dtype)
    return Packed(layout, packed.codes, parts)
