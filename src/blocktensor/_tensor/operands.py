"""A quantized tensor as graph ops take it: its codes, its other parts, and a description in JSON.

The description says what the plain tensors hold, and which view of that is meant. Exported programs store it, so it
has a version, and every released version must keep loading.
"""

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._formats import dtype_name, dtype_named
from .._grid.strided import Geometry
from .._packed import Layout, Packed
from .core import BlockTensor, Holder, attach, check_dtype

VERSION = 1
_OP = "a blocktensor op"


class Description(NamedTuple):
    layout: Layout
    view: Geometry
    rank: int  # 0 for a scalar, whose view is one element of a vector
    dtype: torch.dtype
    part_names: tuple[str, ...]

    def packed(self, codes: Tensor, parts: Sequence[Tensor]) -> Packed:
        if len(parts) != len(self.part_names):
            raise ValueError(f"{_OP}: got {len(parts)} parts; pass {', '.join(self.part_names)}")
        return Packed(self.layout, codes, dict(zip(self.part_names, parts, strict=False)))

    def tensor(self, codes: Tensor, parts: Sequence[Tensor]) -> BlockTensor:
        size, stride, offset = self.view
        return attach(Holder(self.packed(codes, parts)), size[: self.rank], stride[: self.rank], offset, self.dtype)


def describe(layout: Layout, view: Geometry, rank: int, dtype: torch.dtype) -> str:
    fields = {"version": VERSION, "layout": layout.record(), "view": view, "rank": rank, "dtype": dtype_name(dtype)}
    return json.dumps(fields, separators=(",", ":"))


@lru_cache(maxsize=4096)
def parse(text: str) -> Description:
    try:
        fields = json.loads(text)
        if (version := fields["version"]) == VERSION:
            layout, (size, stride, offset) = Layout.from_record(fields["layout"]), fields["view"]
            view, dtype = Geometry(tuple(size), tuple(stride), offset), dtype_named(fields["dtype"])
            check_dtype(_OP, "dtype", dtype)
            if min(*size, *stride, offset) < 0 or (0 not in size and view.last >= math.prod(layout.shape)):
                raise ValueError("its view lies outside its data")
            return Description(layout, view, fields["rank"], dtype, tuple(layout.part_dtypes))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{_OP}: a tensor's description is damaged ({error}); export the program again") from None
    raise ValueError(
        f"{_OP}: it was traced in version {version!r}, but this release reads {VERSION}; upgrade blocktensor"
    )


def operand(tensor: BlockTensor, view: Geometry | None = None) -> tuple[Tensor, list[Tensor], str]:
    """The three arguments that stand for a tensor, or for another view of its data. No op is traced for the view."""
    base = tensor._holder.packed
    rank = tensor.ndim if view is None else len(view.size)
    return base.codes, list(base.parts.values()), describe(base.layout, view or tensor._geometry, rank, tensor.dtype)
