"""A tensor as a header of fixed size and a payload of bytes.

Headers go first, to every rank. gloo aborts the process if message sizes differ, and ranks have different grids, so
they must agree on the payload's size; and if they disagree on what they exchange, all of them can then raise.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._formats import dtype_name, dtype_named
from .._grid import counts
from .._kernels import Layout, Packed
from .._kernels.memory import prefer_huge_pages
from .._tensor import BlockTensor
from .._tensor.core import is_traced, wrap

_HEADER_BYTES = 384
_ALIGNMENT = 4  # of each part in a payload


class Header(NamedTuple):
    layout: Layout  # of the data, without the padding that torch.distributed has added
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: BlockTensor) -> "Header":
        return cls(unpadded(tensor)._layout, tuple(tensor.shape), tensor.dtype)

    def sections(self) -> list[tuple[str, tuple[int, ...], torch.dtype]]:
        layout = self.layout
        parts = [(name, counts(layout.grid_of(name)), dtype) for name, dtype in layout.part_dtypes.items()]
        return [("codes", layout.codes_shape, torch.uint8), *parts]

    @property
    def nbytes(self) -> int:
        return sum(_aligned(math.prod(shape) * dtype.itemsize) for _, shape, dtype in self.sections())

    def view(self, payload: Tensor) -> Packed:
        """The data in a payload's own memory."""
        order, tensors, start = self.layout.packed_last(), {}, 0
        for name, shape, dtype in self.sections():
            size = math.prod(shape) * dtype.itemsize
            flat = payload[start : start + size].view(dtype) if size else payload.new_empty(0, dtype=dtype)
            tensors[name] = flat.view([shape[dim] for dim in order]).movedim(-1, self.layout.dim)
            start += _aligned(size)
        return Packed(self.layout, tensors.pop("codes"), tensors)

    def read(self, payload: Tensor) -> BlockTensor:
        return wrap(self.view(payload), self.dtype, scalar=not self.shape)

    def __str__(self) -> str:
        return f"{self.layout.format.name} of shape {self.shape} and {self.dtype}"


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def unpadded(tensor: BlockTensor) -> Any:
    """`tensor` without the padding that torch.distributed has added for a collective."""
    shape = tensor._holder.unpadded
    is_whole = tensor.shape == tensor._holder.packed.layout.shape and tensor.is_contiguous()
    return tensor[tuple(map(slice, shape))] if shape is not None and is_whole else tensor


def payload_size(headers: Sequence[Header]) -> int:
    return max(_ALIGNMENT, *(header.nbytes for header in headers))


def new_payload(size: int, device: torch.device) -> Tensor:
    return prefer_huge_pages(torch.empty(size, dtype=torch.uint8, device=device))


def payload_of(tensor: BlockTensor, size: int) -> Tensor:
    header, payload = Header.of(tensor), new_payload(size, tensor.device).zero_()
    header.view(payload).copy_(unpadded(tensor)._packed)
    return payload


def encode(headers: Sequence[Header], device: torch.device) -> Tensor:
    """One row per header. One that is too long travels as null, so that every rank raises."""
    texts = [json.dumps([h.layout.record(), h.shape, dtype_name(h.dtype)], separators=(",", ":")) for h in headers]
    data = "".join((text if len(text) <= _HEADER_BYTES else "null").ljust(_HEADER_BYTES) for text in texts)
    return torch.frombuffer(bytearray(data.encode()), dtype=torch.uint8).view(len(headers), -1).to(device)


def decode(op: str, rows: Tensor) -> list[Header]:
    fields = [json.loads(row.tobytes()) for row in rows.cpu().numpy().reshape(-1, _HEADER_BYTES)]
    if None in fields:
        raise ValueError(
            f"{op}: the tensor's grid takes over {_HEADER_BYTES} bytes to describe; flatten some of its dims"
        )
    return [Header(Layout.from_record(record), tuple(shape), dtype_named(dtype)) for record, shape, dtype in fields]


def all_gather_bytes(data: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A row per rank."""
    rows = new_payload(group.size() * data.numel(), data.device).view(group.size(), -1)
    dist.all_gather(list(rows), data.view(-1), group)
    return rows


def exchange_headers(op: str, tensor: BlockTensor, group: dist.ProcessGroup, same_shape: bool = True) -> list[Header]:
    if is_traced(tensor):
        raise ValueError(
            f"{op}: a compiled graph cannot send a quantized tensor, whose grid is known only on arrival; "
            "redistribute it outside the compiled function"
        )
    headers = decode(op, all_gather_bytes(encode([Header.of(tensor)], tensor.device), group))
    check_alike(op, headers, same_shape)
    return headers


def check_alike(op: str, headers: Sequence[Header], same_shape: bool = True) -> None:
    keys = [(h.layout.format, h.dtype, h.shape if same_shape else h.shape[1:]) for h in headers]
    for rank, key in enumerate(keys):
        if key != keys[0]:
            raise ValueError(
                f"{op}: rank {rank} of the group has {headers[rank]}, but rank 0 has {headers[0]}; make them agree"
            )
