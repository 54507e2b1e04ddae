"""Packing codes into bytes, in plain torch.

A row is a little-endian bit stream: code `i` starts at bit `i * bits`, counted from the low bit of the first byte.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw(tensor: Tensor) -> Tensor:
    """The same memory as integers, which compare bit for bit."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def group_size(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def byte_count(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def unpack(data: Tensor, bits: int, start: int, count: int) -> Tensor:
    """Codes `start` to `start + count` of each row, one per byte."""
    if bits == 8:
        return data[..., start : start + count]
    group, width = group_size(bits), byte_count(group_size(bits), bits)
    if data.shape[-1] % width:
        data = F.pad(data, (0, -data.shape[-1] % width))
    codes = []
    for place in range(group):
        byte, shift = divmod(place * bits, 8)
        code = data[..., byte::width] >> shift
        if shift + bits > 8:
            code = code | (data[..., byte + 1 :: width] << (8 - shift))
        codes.append(code & ((1 << bits) - 1))
    return torch.stack(codes, -1).flatten(-2)[..., start : start + count]


def pack(codes: Tensor, bits: int, start: int = 0) -> Tensor:
    """Rows of one code per byte as bit streams. The first `start` places and any spare bits at the end are zero."""
    if bits == 8:
        return codes.contiguous()
    group, end = group_size(bits), start + codes.shape[-1]
    if start or end % group:
        codes = F.pad(codes, (start, -end % group))
    data: dict[int, Tensor] = {}
    for place in range(group):
        byte, shift = divmod(place * bits, 8)
        code = codes[..., place::group]
        data[byte] = data[byte] | (code << shift) if shift else code
        if shift + bits > 8:
            data[byte + 1] = code >> (8 - shift)
    return torch.stack(list(data.values()), -1).flatten(-2)[..., : byte_count(end, bits)].contiguous()


def shift(data: Tensor, by: int, width: int) -> Tensor:
    """Move the bits of each row `by` places toward its end, or its start if negative, in rows of `width` bytes."""
    whole, part = divmod(by, 8)
    # Byte i of the result takes its bits from bytes i - whole - 1 and i - whole.
    data = F.pad(data, (whole + 1, width - whole - data.shape[-1]))
    return (data[..., 1:] << part).bitwise_or_(data[..., :-1] >> (8 - part)) if part else data[..., 1:]


def store(data: Tensor, new: Tensor, bits: int, start: int, count: int) -> None:
    """Copy codes `start` to `start + count` from the packed rows `new` to `data`, and leave all other bits."""
    if count == 0:
        return
    first, head = divmod(start * bits, 8)
    end, tail = byte_count(start + count, bits), (start + count) * bits % 8
    data, new = data[..., first:end], new[..., first:end]
    kept = [(index, mask, data[..., index] & mask) for index, mask in _edge_masks(head, tail)]
    data.copy_(new)
    for index, mask, old in kept:
        data[..., index] = data[..., index] & (0xFF ^ mask) | old


def _edge_masks(head: int, tail: int) -> list[tuple[int, int]]:
    return [(0, (1 << head) - 1)] * (head > 0) + [(-1, 0xFF << tail & 0xFF)] * (tail > 0)
