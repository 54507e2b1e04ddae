"""A vector of floats as one message of bytes, whose size follows from the format and the length alone.

Gradients may be scaled by 2^16 or be as small as 1e-30, and one message holds those of many layers. Scales of float32
and E8M0 cover that range. The other two kinds do not, so their messages have a trailer that extends it.
"""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _kernels
from ..._formats import Format, rule_for
from ..._packed import Layout, Packed
from ..._tensor.layouts import layout_for
from ..hooks.messages import Header

_ROW = 256  # stands for a row of the tensor, in formats that have one scale for each row or for all
_EXPONENT = 0x7F800000  # of a float32
_TINY = torch.finfo(torch.float32).tiny


def _length(block: tuple[int, ...] | None) -> int:
    return block[-1] if block and block[-1] > 0 else _ROW


def granule(fmt: Format) -> int:
    """A vector that is cut at multiples of this has no block cut."""
    block = _length(fmt.block_size)
    return math.lcm(block, _length(fmt.outer_block_size)) if fmt._has_outer else block


def _power_below(magnitudes: Tensor) -> Tensor:
    """The largest normal power of two that is not above each, or the smallest. Inf and NaN give Inf."""
    return (magnitudes.view(torch.int32) & _EXPONENT).view(torch.float32).clamp(min=_TINY)


class Codec:
    """Sends the format's own codes and scales."""

    def __init__(self, layout: Layout) -> None:
        self.header = Header(layout, layout.shape, torch.float32, may_refuse=False)
        self.rule = rule_for(layout.format, layout.scale_dtype)
        self.nbytes = self.body = self.header.nbytes

    def encode(self, values: Tensor) -> Tensor:
        message = values.new_empty(self.nbytes, dtype=torch.uint8)
        if self.nbytes:
            self._write(values, message)
        return message

    def decode(self, message: Tensor, out: Tensor) -> Tensor:
        if self.nbytes:
            self._read(message, out)
        return out

    def _write(self, values: Tensor, message: Tensor) -> None:
        _kernels.quantize(values, self.header.view(message), self.rule)

    def _read(self, message: Tensor, out: Tensor) -> None:
        _kernels.dequantize(self.header.view(message), out)


class _HalfScales(Codec):
    """For float16 scales. They are chosen in float32, and travel as float16 multiples of one power of two.

    If they span more than float16's normal range, they travel as bfloat16, and the trailer has 0 for that power.
    Offsets are treated likewise.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.wide = layout._replace(scale_dtype=torch.float32)
        self.names = [name for name, dtype in layout.part_dtypes.items() if dtype == torch.float16]
        self.nbytes += 4 * len(self.names)

    def _write(self, values: Tensor, message: Tensor) -> None:
        sent = self.header.view(message)
        wide = {name: torch.empty_like(sent.parts[name], dtype=torch.float32) for name in self.names}
        _kernels.quantize(values, Packed(self.wide, sent.codes, sent.parts | wide), self.rule)
        for (name, part), trailer in zip(wide.items(), message[self.body :].view(torch.float32), strict=True):
            magnitudes = part.abs().nan_to_num_(0, 0)
            unit = (_power_below(magnitudes.amax()) / 2**14).clamp(min=_TINY)
            fits = torch.where(magnitudes > 0, magnitudes, math.inf).amin() / unit >= 2**-14
            half, brain = (part / unit).half().view(torch.int16), part.bfloat16().view(torch.int16)
            torch.where(fits, half, brain, out=sent.parts[name].view(torch.int16))
            trailer.copy_(unit * fits)

    def _read(self, message: Tensor, out: Tensor) -> None:
        sent, wide = self.header.view(message), {}
        for name, unit in zip(self.names, message[self.body :].view(torch.float32), strict=True):
            part = sent.parts[name]
            wide[name] = torch.where(unit > 0, part.float() * unit, part.view(torch.bfloat16).float())
        _kernels.dequantize(Packed(self.wide, sent.codes, sent.parts | wide), out)


class _OuterScales(Codec):
    """For formats with an outer scale. Each granule is divided by a power of two, whose exponent travels as a byte.

    A granule that is not finite travels as zeros times Inf, so that it cannot spoil an outer scale that others share.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.width = granule(layout.format)
        self.nbytes += layout.shape[0] // self.width

    def _write(self, values: Tensor, message: Tensor) -> None:
        rows = F.pad(values.float(), (0, -len(values) % self.width)).view(-1, self.width)
        powers = _power_below(rows.abs().amax(1, keepdim=True))
        super()._write((rows / powers).nan_to_num_(0).view(-1), message)
        message[self.body :] = powers.view(torch.int32).view(-1) >> 23

    def _read(self, message: Tensor, out: Tensor) -> None:
        values = out.new_empty(self.header.shape, dtype=torch.float32)
        super()._read(message, values)
        values.view(-1, self.width).mul_((message[self.body :].int() << 23).view(torch.float32)[:, None])
        out.copy_(values[: len(out)])


@lru_cache(maxsize=1024)
def codec_for(fmt: Format, count: int) -> Codec:
    if fmt._has_outer:
        count += -count % granule(fmt)
    kind = _OuterScales if fmt._has_outer else _HalfScales if fmt.scale_dtype == torch.float16 else Codec
    codec = kind(layout_for("all_reduce", fmt, (count,), _length(fmt.block_size)))
    if count == 0:
        codec.nbytes = 0
    return codec
