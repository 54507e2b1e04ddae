"""Quantizing a DTensor shard by shard, to the same bytes as the whole tensor would get.

Ranks exchange only the statistics of blocks that a cut runs through, and the largest magnitude for an outer scale.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .. import _kernels, _torch
from .._formats import SEARCH, Format, get_format, rule_for
from .._grid import Axis, Box, Grid, counts, whole_grid
from .._kernels import Noise
from .._kernels.reference import encode_blocks
from .._kernels.reference.rules import Blocks
from .._ops.outputs import check_no_gradient, mark_written
from .._ops.quantization import checked_importance, choose_rule, noise_for, quantize, quantize_checked
from .._ops.writes.apply import check_writable, write
from .._packed import Layout, Packed
from .._packed.blocks import reduce_blocks, window
from .._tensor import BlockTensor
from .._tensor.core import check_dtype, is_traced, wrap
from .._tensor.layouts import layout_for, with_outer_grid
from .agreement import Facts, agreed, grid_facts
from .placements import all_reduce, coordinate, cut_dims, from_shard, local_box, placed_facts, shard_box
from .redistribution import full_tensor, redistribute

_OP = "quantize"
_MAGNITUDE = 0x7FFFFFFF
_NEED_WHOLE_BLOCKS = (SEARCH, "ggml_offset")  # the largest magnitude of each sign does not decide their scales


def quantize_sharded(
    tensor: DTensor,
    format: str | Format,
    block_size: Any,
    rule: str | None,
    importance: Any,
    out: Any,
    draw_seed: Callable[[], Tensor | None],
) -> DTensor:
    """`quantize` for a DTensor.

    The arguments are validated here, collectively, so that a bad one raises on all ranks. Every rank draws a seed for
    stochastic rounding, and all use that of the mesh's first rank.
    """
    if is_traced(tensor.to_local()):
        raise ValueError(f"{_OP}: a compiled graph cannot quantize a DTensor; do it outside the compiled function")
    mesh, place = tensor.device_mesh, coordinate(_OP, tensor.device_mesh)
    with agreed(_OP, tensor.device_mesh.get_all_groups()) as facts:
        check_dtype(_OP, "the tensor's dtype", tensor.dtype, "convert it first, for example with .float()")
        fmt = get_format(_OP, format)
        layout = layout_for(_OP, fmt, tensor.shape, block_size)
        facts |= placed_facts(_OP, tensor, "the tensor's") | {"the format": fmt.name, "the format's definition": fmt}
        facts |= grid_facts(layout)
        if out is not None:
            _check_out(out, tensor, layout, block_size is not None)
            facts |= placed_facts(_OP, out, "out's")
        scale_dtype = fmt.scale_dtype if out is None else out.to_local()._layout.scale_dtype
        seed = draw_seed()
        facts["the rounding"] = "nearest" if seed is None else "stochastic"
        facts["the scale rule"] = rule = choose_rule(fmt, scale_dtype, rule, importance, seed)
        facts["importance"] = (
            placed_facts(_OP, importance) if isinstance(importance, DTensor) else importance is not None
        )
    if importance is not None:
        importance = full_tensor(importance) if isinstance(importance, DTensor) else importance
        with agreed(_OP, tensor.device_mesh.get_all_groups()) as facts:
            facts |= _importance_facts(importance, tensor, fmt, rule)
    if seed is not None:
        seed = all_reduce(seed * (not any(place)), mesh, range(mesh.ndim), dist.ReduceOp.SUM)

    if out is not None and importance is None:
        return write_sharded(out, tensor, rule, seed)
    if out is not None:
        out.to_local().copy_(_searched(tensor, out.placements, fmt, block_size, importance, seed).to(out.dtype))
        mark_written(out)
        return out
    placements = [placement if type(placement) is Shard else Replicate() for placement in tensor.placements]
    if importance is not None:
        local = _searched(tensor, placements, fmt, block_size, importance, seed)
        return from_shard(local, tensor.device_mesh, placements, tensor.shape)
    tensor = redistribute(tensor, placements)
    return from_shard(
        _StraightThrough.apply(tensor.to_local(), tensor, layout, rule, seed),
        tensor.device_mesh,
        placements,
        tensor.shape,
    )


def _check_out(out: Any, tensor: DTensor, layout: Layout, has_block_size: bool) -> None:
    shard = out.to_local() if isinstance(out, DTensor) else None
    if not isinstance(shard, BlockTensor) or shard.format != layout.format or out.shape != tensor.shape:
        raise TypeError(f"{_OP}: out is no DTensor of {layout.format.name} with shape {tuple(tensor.shape)}; pass one")
    if out.device_mesh != tensor.device_mesh:
        raise ValueError(f"{_OP}: out is on {out.device_mesh}; pass one on the tensor's {tensor.device_mesh}")
    blocks = tuple(axis.block for axis in layout.grid[: tensor.ndim])
    if has_block_size and shard.numel() and blocks != shard.block_size:
        raise ValueError(f"{_OP}: block_size is {blocks} but out has {shard.block_size}; drop block_size to use out's")
    check_no_gradient(_OP, [tensor, out])
    check_writable(_OP, shard)


def _importance_facts(importance: Any, tensor: DTensor, fmt: Format, rule: str) -> Facts:
    """Quantizing one row of zeros checks `importance` exactly as the whole tensor would."""
    row = torch.zeros(tensor.shape[-1:], dtype=torch.float32, device=tensor.device)
    quantize(row, fmt, scale_rule=rule, importance=importance)
    values = importance.detach().to("cpu", torch.float64).numpy()
    return {"the checksum of importance": hashlib.sha256(values.tobytes()).hexdigest()[:16]}


def _searched(
    tensor: DTensor, placements: Sequence[Any], fmt: Format, block_size: Any, importance: Any, seed: Tensor | None
) -> Tensor:
    """This rank's shard of a search with importance, for which each rank gathers the whole tensor."""
    mesh = tensor.device_mesh
    gradients = [Partial() if type(placement) is Shard else Replicate() for placement in placements]
    values = full_tensor(tensor, gradients).clone()
    importance = checked_importance(importance, values, fmt, SEARCH)
    whole = quantize_checked(values, fmt, block_size, SEARCH, importance, None, seed)
    return window(whole, local_box(_OP, tensor.shape, mesh, placements)).clone()


def write_sharded(out: DTensor, values: DTensor, rule: str | None = None, seed: Tensor | None = None) -> DTensor:
    """Round `values` into a quantized DTensor, as they would be rounded into the whole tensor.

    The ranks must already have agreed on the arguments.
    """
    mesh, shard = out.device_mesh, out.to_local()
    assert isinstance(shard, BlockTensor)
    values, box = (
        redistribute(values, out.placements),
        local_box(_OP, out.shape, mesh, out.placements) or [(0, 1)],
    )
    # Each rank with elements infers the whole tensor's block sizes and phases from its own shard's.
    grids = [shard._layout.grid, *[shard._layout.outer_grid] * (shard.format.outer_block_size is not None)]
    seen = torch.tensor(
        [
            [(axis.block, (axis.phase - start) % axis.block) for axis, (start, _) in zip(grid, box, strict=True)]
            for grid in grids
        ],
        dtype=torch.int64,
        device=shard.device,
    )
    bounds = torch.stack([seen, -seen]) if shard.numel() else torch.stack([seen, seen]).fill_(-(1 << 62))
    highest, lowest = all_reduce(bounds, mesh, range(mesh.ndim), dist.ReduceOp.MAX)
    rule = rule or rule_for(shard.format, shard._layout.scale_dtype)
    local = values.to_local()
    if torch.equal(highest, -lowest):  # otherwise the shards have grids of their own
        inner, *outer = highest.mT.tolist()
        layout = layout_for(_OP, shard.format, out.shape, *inner)
        for outer_block_size, outer_phase in outer:
            layout = with_outer_grid(_OP, layout, outer_block_size, outer_phase, divides=False)
        layout = layout._replace(scale_dtype=shard._layout.scale_dtype)
        local = _StraightThrough.apply(local, values, layout, rule, seed).to(shard.dtype)
        shard.copy_(local)
    elif seed is None:
        shard.copy_(local)
    else:
        write(_OP, shard, _dense(local), rule=rule, noise=Noise.of(seed, out.shape).cut(box))
        mark_written(shard)
    mark_written(out)  # a DTensor's version counter is not its shard's
    return out


def _dense(shard: Tensor) -> Tensor:
    values = shard.dequantize(torch.float32) if isinstance(shard, BlockTensor) else shard.detach()
    return values.clone() if _torch.is_wrapper(values) else values  # cloning waits for an asynchronous collective


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, whole: DTensor, layout: Layout, rule: str, seed: Tensor | None) -> Tensor:
        values = _dense(shard)
        return wrap(
            _quantize_shard(values if values.ndim else values[None], whole, layout, rule, noise_for(seed, layout)),
            shard.dtype,
            scalar=not shard.ndim,
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return gradient, None, None, None, None


def _quantize_shard(values: Tensor, whole: DTensor, layout: Layout, rule: str, noise: Noise | None) -> Packed:
    mesh, dims = whole.device_mesh, cut_dims(whole.placements)
    mesh_dims = [mesh_dim for mesh_dim, dim in enumerate(dims) if dim is not None]
    box = local_box(_OP, layout.shape, mesh, whole.placements)
    boxes = [shard_box(layout.shape, dims, mesh.shape, place) for place in itertools.product(*map(range, mesh.shape))]
    out = Packed.empty(layout.cut(box), values.device)
    own_noise = noise and noise.cut(box)
    has_outer_blocks = layout.format.outer_block_size is not None
    if has_outer_blocks or rule in _NEED_WHOLE_BLOCKS:
        # If a shard boundary runs through a block, each rank gathers the tensor, and rounds the blocks that it touches.
        grid = layout.outer_grid if has_outer_blocks else layout.grid
        if any(_cut_blocks(axis, dim, boxes) for dim, axis in enumerate(grid)):
            grid = grid if has_outer_blocks or not layout.has_outer else layout.outer_grid
            cover = [axis.cover(*span) for axis, span in zip(grid, box, strict=True)]
            gathered, wide = (
                full_tensor(cast(DTensor, whole.detach())).clone(),
                Packed.empty(layout.cut(cover), values.device),
            )
            _kernels.quantize(window(_dense(gathered), cover), wide, rule, None, noise and noise.cut(cover))
            if values.numel():
                out.copy_(wide.cut([(a - b, size) for (a, size), (b, _) in zip(box, cover, strict=True)]))
            return out
        if has_outer_blocks:
            _kernels.quantize(values, out, rule, None, own_noise)
            return out
    if layout.has_outer:
        amax = (
            _kernels.block_amax(values, whole_grid(values.shape))
            if values.numel()
            else values.new_zeros([1] * values.ndim, dtype=torch.float32)
        )
        # Reduce the bits as integers: magnitudes keep their order, and NaN is largest. A float MAX could drop NaN.
        bits = all_reduce(amax.view(torch.int32) & _MAGNITUDE, mesh, mesh_dims, dist.ReduceOp.MAX)
        _kernels.set_outer_scale(out, bits.view(torch.float32), rule)
    _kernels.encode(values, out, rule, None, own_noise)

    for dim, axis in enumerate(layout.grid):
        cut = _cut_blocks(axis, dim, boxes)
        if not cut or 0 in layout.shape:
            continue
        # Blocks that a shard boundary runs through were encoded from partial statistics. Reduce their statistics over
        # the ranks, with one row of `table` per slab of such blocks, and encode them again.
        shape = [1 if d == dim else count for d, count in enumerate(counts(layout.grid))]
        table = values.new_zeros((len(cut), 3 if rule == "ggml_signed" else 2, *shape), dtype=torch.int64)
        slabs = [_Slab(values, out, layout.grid, box, dim, block) for block in cut]
        for slab, row in zip(slabs, table, strict=True):
            slab.report(row)
        for slab, row in zip(slabs, all_reduce(table, mesh, mesh_dims, dist.ReduceOp.MAX), strict=True):
            slab.encode(row, rule, noise)
    return out


def _cut_blocks(axis: Axis, dim: int, boxes: Sequence[Box]) -> list[int]:
    """The blocks along one dim that a boundary between the shards runs through."""
    starts = {each[dim][0] for each in boxes if 0 < each[dim][0] < axis.size}
    return sorted({(start + axis.phase) // axis.block for start in starts if (start + axis.phase) % axis.block})


class _Slab:
    """A rank's part of all the blocks that have one index along one dim. It may be empty."""

    def __init__(self, values: Tensor, out: Packed, grid: Grid, box: Box, dim: int, block: int) -> None:
        axis, (offset, size) = grid[dim], box[dim]
        start, end = (min(max(edge * axis.block - axis.phase - offset, 0), size) for edge in (block, block + 1))
        self.grid, self.values = grid, values.narrow(dim, start, end - start).float()
        self.target = out.narrow(dim, start, end - start)
        self.corner = [first + start * (d == dim) for d, (first, _) in enumerate(box)]
        firsts = [
            0 if d == dim else axis.cut(first, 1)[1]
            for d, (axis, first) in enumerate(zip(grid, self.corner, strict=True))
        ]
        self.blocks = list(zip(firsts, counts(self.target.layout.grid), strict=True))

    def report(self, row: Sequence[Tensor] | Tensor) -> None:
        """Fill `row` with this rank's statistics per block, as integers that a MAX all-reduce can merge.

        They are the largest positive and negative magnitudes. The rule "ggml_signed" also needs the sign of the first
        element of largest magnitude, so a third key packs the magnitude, the reversed position and the sign.
        """
        if self.values.numel() == 0:
            return
        bits = self.values.view(torch.int32)
        statistics = [bits.clamp(min=0), torch.where(bits < 0, bits & _MAGNITUDE, 0)]
        if len(row) == 3:
            statistics.append((bits & _MAGNITUDE).long() << 32 | (_MAGNITUDE - self._positions()) << 1 | (bits < 0))
        for target, statistic in zip(row, statistics, strict=True):
            window(target, self.blocks).copy_(reduce_blocks(statistic, self.target.layout.grid, torch.amax))

    def _positions(self) -> Tensor:
        """Each value's place in its block, in row-major order."""
        extents, device = [min(axis.block, axis.size) for axis in self.grid], self.values.device
        positions = torch.zeros((), dtype=torch.int64, device=device)
        for dim, (axis, first) in enumerate(zip(self.grid, self.corner, strict=True)):
            index = torch.arange(first, first + self.values.shape[dim], dtype=torch.int64, device=device)
            inside = torch.minimum((index + axis.phase) % axis.block, index) * math.prod(extents[dim + 1 :])
            positions = positions + inside.view([-1 if d == dim else 1 for d in range(len(extents))])
        return positions.clamp(max=_MAGNITUDE)

    def encode(self, row: Sequence[Tensor] | Tensor, rule: str, noise: Noise | None) -> None:
        if self.values.numel() == 0:
            return
        high, low, *keys = (window(statistic, self.blocks) for statistic in row)
        blocks = Blocks(self.values, self.target)
        blocks.amax = torch.maximum(high, low).int().view(torch.float32)
        blocks.range = (-low.int().view(torch.float32), high.int().view(torch.float32))
        if keys:
            blocks.leads_negative = keys[0] & 1 == 1
        encode_blocks(blocks, rule, noise and noise.cut(list(zip(self.corner, self.values.shape, strict=True))))
