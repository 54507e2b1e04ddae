"""The memory of one layer of a KV cache, and appending and attending in plain torch and the backends' kernels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import SEARCH, Format, rule_for
from ..._grid import counts
from ..._kernels import Scoring
from ..._packed import OUTER_PARTS, Packed
from ..._tensor.core import BlockTensor, attach, wrap
from ..._tensor.layouts import layout_for
from .rotation import Rotation

CacheFormat = Format | torch.dtype


def has_few_bits(fmt: CacheFormat) -> bool:
    return isinstance(fmt, Format) and fmt.bits < 8


def scale_rule(fmt: Format) -> str:
    return SEARCH if has_few_bits(fmt) else rule_for(fmt, fmt.scale_dtype)


def empty_states(fmt: CacheFormat, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for keys or values, in which no block spans two tokens.

    `Packed.empty` would ask for huge pages, and so make room resident that has not been used.
    """
    if isinstance(fmt, torch.dtype):
        return torch.empty(shape, dtype=fmt, device=device)
    block = fmt.block_size[-1] if fmt.block_size else -1
    layout = layout_for("KVCache", fmt, shape, (1, 1, 1, block if block < shape[3] else -1))
    parts = {
        # An outer scale that followed the values would change old tokens.
        name: (torch.ones if name in OUTER_PARTS else torch.empty)(
            counts(layout.grid_of(name)), dtype=part_dtype, device=device
        )
        for name, part_dtype in layout.part_dtypes.items()
    }
    return wrap(Packed(layout, torch.empty(layout.codes_shape, dtype=torch.uint8, device=device), parts), dtype)


def stored(states: Tensor) -> Tensor | Packed:
    return states._holder.packed if isinstance(states, BlockTensor) else states


def per_token(states: Tensor) -> list[Tensor]:
    """The plain tensors that have an entry for each token."""
    if not isinstance(packed := stored(states), Packed):
        return [states]
    return [packed.codes, *(part for name, part in packed.parts.items() if name not in OUTER_PARTS)]


def token_bytes(states: Tensor) -> int:
    return sum(math.prod((*each.shape[:2], each.shape[3], each.itemsize)) for each in per_token(states))


@dataclass(frozen=True, eq=False)
class Buffers:
    """Keys and values are [batch, KV heads, capacity, size]. A token is in slot `position - origin`."""

    keys: Tensor
    values: Tensor
    rotation: Rotation | None
    origin: int
    dtype: torch.dtype  # of the model

    def view(self, states: Tensor, position: int, count: int) -> Tensor:
        """Some tokens of the keys or the values, as they are stored."""
        if not isinstance(states, BlockTensor):
            return states.narrow(2, position - self.origin, count)
        (batch, groups, _, size), strides, _ = states._geometry
        return attach(
            states._holder, (batch, groups, count, size), strides, (position - self.origin) * size, self.dtype
        )

    def real_keys(self, position: int, count: int) -> Tensor:
        keys = self.view(self.keys, position, count)
        if self.rotation is not None:
            assert isinstance(keys, BlockTensor)
            keys = self.rotation.restore(keys.dequantize(torch.float32), position)
        return keys.to(self.dtype)

    def real_values(self, position: int, count: int) -> Tensor:
        values = self.view(self.values, position, count)
        if self.rotation is not None and self.rotation.has_values:
            assert isinstance(values, BlockTensor)
            values = self.rotation.turn_values(values.dequantize(torch.float32))
        return values.to(self.dtype)

    def _span(self, states: Tensor, position: int, count: int) -> Tensor | Packed:
        return stored(states).narrow(2, position - self.origin, count)

    def append(self, keys: Tensor, values: Tensor, position: int) -> None:
        end = position + keys.shape[2]
        if self.rotation is not None:
            keys, values = self.rotation.take(keys, position), self.rotation.turn_values(values)
        for states, new in ((self.keys, keys), (self.values, values)):
            if not new.shape[2]:
                continue
            if isinstance(span := self._span(states, end - new.shape[2], new.shape[2]), Packed):
                _kernels.encode(new, span, scale_rule(span.layout.format))
            else:
                span.copy_(new)

    def attend(self, query: Tensor, position: int, count: int, scoring: Scoring) -> Tensor:
        if self.rotation is None:
            return self._attend_span(query, None, position, count, scoring)[0]
        return self.rotation.attend(query, position, count, scoring, self._attend_span).to(query.dtype)

    def _attend_span(
        self, query: Tensor, keys: Tensor | None, position: int, count: int, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        out = query.new_empty(*query.shape[:3], self.values.shape[3])
        log_sum = query.new_empty(query.shape[:3], dtype=torch.float32)
        read = self._span(self.keys, position, count) if keys is None else keys
        _kernels.attention(query, read, self._span(self.values, position, count), out, scoring, log_sum)
        return out, log_sum
