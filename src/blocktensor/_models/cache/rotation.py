"""What keys of fewer than 8 bits need. csrc/cache.cpp does the same on a CPU.

A few channels of every key are far larger than the rest, and would take the whole range of their blocks. So a fixed
centre is subtracted from the keys of each head, and a Hadamard rotation then spreads what is left over all channels.
Queries get the same rotation, which leaves their products with the keys as they were.

The centre is the mean of the first few keys, which stay dense. That also protects the very first one, which draws much
of the attention and is unlike all others. It is left out of the mean. If the values have few bits as well,
they are rotated too, and the output of attention is rotated back.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import SEARCH, Format
from ..._kernels import Scoring
from ..._packed import Packed
from ..._tensor.layouts import layout_for

LEADING = 8  # dense keys
_HORIZON = 2048  # tokens, within which RoPE must turn a channel by less than half a circle for it to count as steady


class Rope(NamedTuple):
    """The rotary embedding that the keys have been through, in which channel `i` pairs with one half a rotation on."""

    base: float
    fraction: float = 1.0  # of the channels that turn

    def steady_channels(self, size: int) -> list[bool]:
        """Those in which the mean of the first keys is still the mean much later. Centring the others does harm."""
        pairs = int(size * self.fraction) // 2
        slow = [self.base ** (-i / pairs) * _HORIZON < math.pi for i in range(pairs)]
        return (slow * 2 + [True] * size)[:size]


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Orthonormal and symmetric, with blocks on the diagonal if the size is no power of two."""
    run = size & -size
    signs = [[(-1) ** (i & j & (run - 1)).bit_count() * (i ^ j < run) for j in range(size)] for i in range(size)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=torch.float32, device=device) / math.sqrt(run)


def _rotate(rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return rows @ _hadamard(rows.shape[-1], rows.device)


@cache
def gain_for(fmt: Format) -> float:
    """What makes up for the shrinking of rotated keys, which are close to Gaussian.

    A scale with the least squared error shortens a block, on average by its relative squared error. That would lower
    the largest scores most, and so flatten the attention.
    """
    cpu = torch.device("cpu")
    sample = torch.randn(64, 128, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device=cpu)
    block = fmt.block_size[-1] if fmt.block_size else -1
    packed, decoded = Packed.empty(layout_for("KVCache", fmt, sample.shape, (1, block)), cpu), torch.empty_like(sample)
    _kernels.quantize(sample, packed, SEARCH)
    _kernels.dequantize(packed, decoded)
    return 1 / (1 - round(float((decoded - sample).square().sum() / sample.square().sum()), 4))


class Rotation(NamedTuple):
    first_keys: Tensor  # float16 [B, G, LEADING, D]
    centres: Tensor  # float32 [B, G, 1, D]
    steady: Tensor  # float32 [D]: 1 for the channels to centre, and otherwise 0
    gain: float  # on the rotated keys
    has_values: bool  # whether all values are rotated too

    def turn_values(self, values: Tensor) -> Tensor:
        """Between values, or sums of them, and their stored form. It is its own inverse."""
        return _rotate(values.float()) if self.has_values else values

    def take(self, keys: Tensor, position: int) -> Tensor:
        """Keep those of the new keys that stay dense, and return the others as they are to be quantized."""
        dense = dense_count(position, keys.shape[2])
        if dense:
            self.first_keys[:, :, position : position + dense] = keys[:, :, :dense]
            if position + dense == LEADING:
                total = self.first_keys[:, :, 1:].sum(2, keepdim=True, dtype=torch.float32)
                # The keys of padding may be NaN, which must not reach the tokens after them.
                torch.mul(total.nan_to_num(0, 0, 0), self.steady / (LEADING - 1), out=self.centres)
        return _rotate(keys[:, :, dense:].float() - self.centres) * self.gain

    def restore(self, rotated: Tensor, position: int) -> Tensor:
        """The keys that dequantized slots stand for. The first slot is that of `position`."""
        keys, dense = _rotate(rotated) + self.centres, dense_count(position, rotated.shape[2])
        keys[:, :, :dense] = self.first_keys[:, :, position : position + dense]
        return keys

    def attend(self, query: Tensor, position: int, total: int, scoring: Scoring, kernel: "SpanKernel") -> Tensor:
        """Attention over the dense first keys and over the rotated ones, merged by the sums of their shares."""
        query, dense, mask = query.float(), dense_count(position, total), scoring.mask
        parts = []
        if dense:
            early = scoring._replace(mask=None if mask is None else mask[..., :dense], sinks=None)
            parts.append(kernel(query, self.first_keys[:, :, position : position + dense], position, dense, early))
        if dense < total:
            diagonal = None if scoring.diagonal is None else scoring.diagonal - dense
            late = scoring._replace(mask=None if mask is None else mask[..., dense:], diagonal=diagonal, sinks=None)
            out, log_sum = kernel(_rotate(query), None, position + dense, total - dense, late)
            centres = self.centres.repeat_interleave(query.shape[1] // self.centres.shape[1], 1)
            parts.append((out, log_sum + (query * centres).sum(-1) * scoring.scale))
        log_sums = [log_sum for _, log_sum in parts]
        if scoring.sinks is not None:
            log_sums.append(scoring.sinks[:, None].expand_as(log_sums[0]))
        shares = torch.stack(log_sums).clamp(min=torch.finfo(torch.float32).min).softmax(0)
        weighted = [out * share[..., None] for (out, _), share in zip(parts, shares, strict=False)]
        return self.turn_values(torch.stack(weighted).sum(0))


# (query, keys or None for the stored ones, position, count, scoring) -> the output and the log-sum over those tokens
SpanKernel = Callable[[Tensor, Tensor | None, int, int, Scoring], tuple[Tensor, Tensor]]


def dense_count(position: int, count: int) -> int:
    """How many of `count` keys from `position` stay dense."""
    return min(max(LEADING - position, 0), count)
