"""Converting GGUF's blocks to and from our separate tensors of codes and scales.

GGUF stores each block as one record, with its scales followed by its codes.
"""

from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from ... import _kernels
from ..._formats import Format, formats
from ..._packed.memory import prefer_huge_pages
from ..safetensors.stored import as_bytes

_Q = GGMLQuantizationType
DENSE = {
    _Q.F32: torch.float32,
    _Q.F16: torch.float16,
    _Q.BF16: torch.bfloat16,
    _Q.F64: torch.float64,
    _Q.I8: torch.int8,
    _Q.I16: torch.int16,
    _Q.I32: torch.int32,
    _Q.I64: torch.int64,
}


class RecordType(NamedTuple):
    type: GGMLQuantizationType
    format: Format
    block: int  # elements under one scale

    @property
    def elements(self) -> int:
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def size(self) -> int:
        return GGML_QUANT_SIZES[self.type][1]

    def _move(self, records: Tensor, scales: Tensor, codes: Tensor, to_records: bool) -> None:
        count = len(records)
        # In each block of nibbles, byte j holds elements j and j + block / 2.
        half = self.block // 2 if self.format.bits == 4 else 0
        if count:
            _kernels.move_records(records, scales.view(count, -1), codes.view(count, -1), half, to_records)

    def split(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Split records into a flat tensor of codes and a flat tensor of scales."""
        records, width = data.view(-1, self.size), self.elements * self.format.bits // 8
        codes = torch.empty(len(records) * width, dtype=torch.uint8, device=data.device)
        scales = torch.empty(len(records) * (self.size - width), dtype=torch.uint8, device=data.device)
        self._move(records, prefer_huge_pages(scales), prefer_huge_pages(codes), to_records=False)
        return codes, scales.view(torch.float16) if self.format.scale_dtype == torch.float16 else scales

    def join(self, codes: Tensor, scales: Tensor) -> Tensor:
        scales = as_bytes(scales)
        count = (codes.numel() + scales.numel()) // self.size
        records = torch.empty(count, self.size, dtype=torch.uint8, device=codes.device)
        self._move(prefer_huge_pages(records), scales, as_bytes(codes), to_records=True)
        return records


RECORD_TYPES = {
    kind: RecordType(kind, formats()[name], block)
    for kind, name, block in (
        (_Q.Q8_0, "q8_0", 32),
        (_Q.Q4_0, "q4_0", 32),
        (_Q.MXFP4, "mxfp4", 32),
        (_Q.NVFP4, "nvfp4", 16),
    )
}
