"""Integer weights in groups along the input, which compressed-tensors, GPTQ and AWQ all store."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._formats import Format, formats
from ..._packed import Layout, Packed, bits
from ..._packed.places import codes_along
from ..._tensor import BlockTensor
from ..._tensor.act_order import ORDER_DTYPE, Sorted, unsorted_layout
from ..entries import Entry
from ..safetensors.stored import F32, Stored, as_bytes, assemble, quantized

Reader = Callable[[], Tensor]


@cache
def integer_format(count: int, is_symmetric: bool) -> Format:
    name = f"int{count}_{'sym' if is_symmetric else 'asym'}"
    known = formats().get({"int4_asym": "int4", "int8_sym": "int8", "int4_sym": "int4_sym"}.get(name, ""))
    return known or Format(name, f"int{count}", (128,), F32, "symmetric" if is_symmetric else "asymmetric")


class GroupIndex(NamedTuple):
    """A `g_idx` tensor, which gives the group of each column. It is read when the checkpoint is opened."""

    stored: Stored
    group_size: int | None  # None for the placeholder of compressed-tensors, which is all -1
    is_sorted: bool

    @classmethod
    def of(cls, stored: Stored) -> "GroupIndex":
        groups = stored.peek("<i4")
        if (groups == -1).all():
            return cls(stored, None, True)
        size = max(int((groups == 0).sum()), 1)
        regular = np.arange(len(groups), dtype=np.int32) // size
        is_sorted = np.array_equal(groups, regular)
        if not is_sorted and not np.array_equal(np.sort(groups), regular):
            raise stored.fault("does not put the columns into groups of one size")
        return cls(stored, size, is_sorted)

    def entry(self, layout: Layout, dtype: torch.dtype, codes: Reader, **parts: Reader) -> Entry:
        """As `quantized`, for codes whose columns are in the weight's own order."""
        columns = layout.grid[1]
        if self.group_size not in (None, min(columns.block, columns.size)):
            raise self.stored.fault(f"has groups of {self.group_size}, but the scales are for {columns.block}")
        if self.is_sorted:
            return quantized(layout, dtype, codes, **parts)
        read = partial(self._read, layout, dtype, codes, parts)
        return Entry(layout.shape, dtype, unsorted_layout(layout), read, sorted_layout=layout)

    def _read(self, layout: Layout, dtype: torch.dtype, codes: Reader, parts: Mapping[str, Reader]) -> BlockTensor:
        order = self.stored.read().reshape(-1).argsort(stable=True)
        # With the columns as the leading dim, each of them moves as one run of bytes.
        columns = as_bytes(codes()).view(layout.shape[0], -1).t().contiguous()
        in_groups = codes_along(Packed(layout.permute([1, 0]), columns, {}), order)
        sorted_codes = bits.pack(in_groups.t(), layout.format.bits)
        weight = assemble(layout, dtype, sorted_codes, {name: read() for name, read in parts.items()})
        return Sorted(weight, order.to(ORDER_DTYPE)).tensor()
