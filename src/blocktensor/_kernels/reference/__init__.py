"""The reference backend: plain torch on any device. It defines the results of every other backend."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._formats import COVER
from ..._grid import pieces
from ..._packed import Packed, bits
from ..._packed.codec import decode, encode_saturating
from ..._packed.places import codes_along
from ..noise import Noise
from .attend import Scoring as Scoring
from .attend import attention as attention
from .rules import RULES, Blocks
from .search import encode_searched
from .stochastic import cover, encode_stochastic
from .trials import moves

instruction_set: str | None = None


def amax(values: Tensor) -> Tensor:
    return torch.maximum(-values.amin(), values.amax()).abs().float()


def quantize(
    values: Tensor, out: Packed, rule: str, importance: Tensor | None = None, noise: Noise | None = None
) -> None:
    blocks = Blocks(values.float(), out)
    trials = moves(out.layout.format, out.layout.scale_dtype, rule)
    if not trials:
        return encode_blocks(blocks, rule, noise)
    encode_searched(blocks, trials, importance)
    if noise is not None:
        out.store(encode_stochastic(blocks.values, out, noise))


def encode_blocks(blocks: Blocks, rule: str, noise: Noise | None = None) -> None:
    """Fill the target of `blocks`, by a rule that has a closed form."""
    target = blocks.target
    codes, parts = (None, cover(blocks)) if rule == COVER else RULES[rule](blocks)
    for name, part in parts.items():
        target.parts[name].copy_(part)
    if noise is not None:
        codes = encode_stochastic(blocks.values, target, noise)
    target.store(encode_saturating(blocks.values, target) if codes is None else codes)


def dequantize(packed: Packed, out: Tensor) -> None:
    out.copy_(decode(packed, packed.unpack()))


def matmul(x: Tensor | Packed, weight: Packed, out: Tensor, bias: Tensor | None, alpha: float, beta: float) -> None:
    rows, depth = weight.layout.shape
    x = (decode(x, x.unpack()) if isinstance(x, Packed) else x).to(torch.promote_types(out.dtype, torch.float32))
    step = pieces.size(max(depth, 1))
    for start in range(0, rows, step):
        panel = weight.narrow(0, start, min(step, rows - start))
        result = torch.matmul(x, decode(panel, panel.unpack()).to(x.dtype).t()) * alpha
        if bias is not None:
            result += bias[..., start : start + step].to(x.dtype) * beta
        out[..., start : start + step] = result


def gather(packed: Packed, index: Tensor, out: Tensor) -> None:
    layout = packed.layout
    parts = {}
    for name, part in packed.parts.items():
        axis = layout.grid_of(name)[0]
        parts[name] = part.index_select(0, (index + axis.phase) // axis.block)
    rows = packed.layout.regrid(lambda grid: [grid[0]._replace(size=len(index), block=1, phase=0), grid[1]])
    if layout.dim == 0:
        codes = codes_along(packed, index)
        dequantize(Packed.from_codes(rows._replace(dim=1, start=0), codes, parts), out)
    else:
        dequantize(Packed(rows, packed.codes.index_select(0, index), parts), out)


def copy_codes(source: Packed, out: Packed) -> None:
    out.store_packed(source)


def take(part: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
    torch.gather(part, dim, index.view([-1 if d == dim else 1 for d in range(part.ndim)]).expand(out.shape), out=out)


def in_tile_order(rows: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Views of both as [tile row, tile column, face row, face column, row of the face, its bytes]."""
    size = tiles.shape[1] // 64
    ordered = rows.unflatten(0, (-1, 2, 16)).unflatten(-1, (-1, 2, size)).permute(0, 3, 1, 4, 2, 5)
    return ordered, tiles.view(ordered.shape)


def write_tiles(rows: Tensor, tiles: Tensor) -> None:
    source, target = in_tile_order(rows, tiles)
    target.copy_(source)


def move_records(records: Tensor, scales: Tensor, codes: Tensor, half: int, to_records: bool) -> None:
    heads, tails = records.split([scales.shape[1], codes.shape[1]], 1)
    (source, target), (old, new) = (
        ((scales, heads), (codes, tails)) if to_records else ((heads, scales), (tails, codes))
    )
    target.copy_(source)
    if half:
        nibbles = bits.unpack(old, 4, 0, 2 * old.shape[1]).unflatten(1, (-1, 2, half) if to_records else (-1, half, 2))
        old = bits.pack(nibbles.mT.flatten(1), 4)
    new.copy_(old)


class BitRun(NamedTuple):
    """The same bits of `length` adjacent bytes of a record, each of which belong to one number."""

    byte: int
    length: int
    shift: int  # of the bits in their byte
    width: int
    number: int  # the index of the first number
    place: int = 0  # of the bits in their number
    stride: int = 1  # between the numbers


def move_bits(records: Tensor, stream: Tensor, width: int, runs: Sequence[BitRun], to_records: bool) -> None:
    count = stream.shape[1] * 8 // width
    numbers = bits.unpack(stream, width, 0, count) if to_records else stream.new_zeros(len(stream), count)
    for run in runs:
        in_record = records[:, run.byte : run.byte + run.length], run.shift
        in_numbers = numbers[:, run.number :: run.stride][:, : run.length], run.place
        (source, down), (target, up) = (in_numbers, in_record) if to_records else (in_record, in_numbers)
        target |= (source >> down & (1 << run.width) - 1) << up
    if not to_records:
        stream.copy_(bits.pack(numbers, width))
