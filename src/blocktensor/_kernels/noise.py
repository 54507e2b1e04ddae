"""The noise of stochastic rounding: 16 random bits for each element of a tensor.

A stream of random numbers would make the result depend on who rounds which elements, and in what order. So the noise
is a hash of a 64-bit seed and of the element's row-major index in the whole tensor. csrc/loops/noise.h and
triton/encode.py compute the same bits.

Vector units multiply 32-bit integers quickly, and 64-bit ones slowly. The index is therefore split. Its high half and
the seed go through SplitMix64, which gives two keys for a segment of 2^32 elements. Its low half counts along a Weyl
sequence that starts at the first key, and two rounds of xorshift and multiply, with the second key between them, mix
that counter. One 32-bit result serves two adjacent elements. Any two seeds give unrelated noise, even consecutive ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._grid import Box
from .._grid.strided import row_major_strides

BITS = 16
_WORD = 0xFFFFFFFF


def draw_seed(generator: torch.Generator | None, device: torch.device) -> Tensor:
    """An int64 scalar on `device`. It stays a tensor, so that a graph can draw it and a GPU need not be waited for."""
    if generator is None:
        return torch.randint(1 << 62, (), dtype=torch.int64, device=device)
    return torch.randint(1 << 62, (), dtype=torch.int64, device=generator.device, generator=generator).to(device)


def _xorshift(x: Tensor, by: int) -> Tensor:
    """For an int64 that stands for an unsigned number."""
    return x ^ (x >> by & (1 << 64 - by) - 1)


def _keys(seed: Tensor, segment: Tensor | int) -> Tensor:
    key = seed + (seed.new_ones(()) + segment) * (0x9E3779B97F4A7C15 - (1 << 64))
    key = _xorshift(key, 30) * (0xBF58476D1CE4E5B9 - (1 << 64))
    key = _xorshift(key, 27) * (0x94D049BB133111EB - (1 << 64))
    return _xorshift(key, 31)


def _hash(keys: Tensor, index: Tensor) -> Tensor:
    x = ((index & _WORD) >> 1) * 0x9E3779B9 + keys & _WORD
    x = (x ^ x >> 16) * 0x21F0AAAD + (keys >> 32) & _WORD
    x = (x ^ x >> 15) * 0x735A2D97 & _WORD
    return ((x ^ x >> 15) >> (index & 1) * BITS & (1 << BITS) - 1).int()


def noise_at(seed: Tensor, index: Tensor) -> Tensor:
    """The noise of the elements with these int64 indices, as int32 from 0 to 2^16 - 1."""
    return _hash(_keys(seed, index >> 32), index)


class Noise(NamedTuple):
    """A seed, and where a piece lies in the whole tensor: its element `i` has the index `first + dot(i, strides)`."""

    seed: Tensor  # an int64 scalar, on the device of the values
    first: int
    strides: tuple[int, ...]

    @staticmethod
    def of(seed: Tensor, shape: Sequence[int]) -> "Noise":
        """The noise of a whole tensor."""
        return Noise(seed, 0, tuple(row_major_strides(shape)))

    def cut(self, box: Box) -> "Noise":
        corner = sum(start * stride for (start, _), stride in zip(box, self.strides, strict=True))
        return self._replace(first=self.first + corner)

    def permute(self, order: Sequence[int]) -> "Noise":
        return self._replace(strides=tuple(self.strides[dim] for dim in order))

    def indices(self, shape: Sequence[int]) -> Tensor:
        """The index in the whole tensor of each element of a piece of this shape."""
        index = self.seed.new_full((), self.first)
        for size, stride in zip(shape, self.strides, strict=True):
            index = index[..., None] + torch.arange(size, dtype=torch.int64, device=index.device) * stride
        return index

    def bits(self, shape: Sequence[int]) -> Tensor:
        """The noise of a piece of this shape, as int32 from 0 to 2^16 - 1."""
        index = self.indices(shape)
        last = self.first + sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        return _hash(_keys(self.seed, last >> 32 if last >> 32 == self.first >> 32 else index >> 32), index)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """The same as float32 in [0, 1)."""
        return self.bits(shape).float() * 2.0**-BITS
