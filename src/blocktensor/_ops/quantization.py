"""`quantize` and `dequantize`. Gradients pass straight through both."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _kernels, _torch
from .._formats import COVER, PUBLISHED, SEARCH, Format, check_rule, get_format, rule_for
from .._grid import pieces
from .._grid.strided import Geometry
from .._kernels.noise import Noise, draw_seed
from .._packed import Layout, Packed
from .._tensor.core import BlockTensor, check_dtype, wrap_plainly
from .._tensor.layouts import layout_for
from .._tensor.operands import describe
from .._tensor.pieces import PieceReader
from .declare import Result
from .outputs import DEQUANTIZE, check_no_gradient, mark_written, prepare
from .table import INSTALLED, Table
from .writes.apply import can_stream, stream, write

TABLE = Table()


def noise_for(seed: Tensor | None, layout: Layout) -> Noise | None:
    return None if seed is None else Noise.of(seed, layout.shape)


def _quantize_meta(
    values: Tensor, layout: Layout, rule: str, dtype: torch.dtype, importance: Tensor | None, seed: Tensor | None = None
) -> Result:
    return Result(layout.shape[: values.ndim], dtype, layout)


def _quantize_kernel(
    values: Tensor,
    layout: Layout,
    rule: str,
    dtype: torch.dtype,
    importance: Tensor | None,
    seed: Tensor | None = None,
    *,
    out: Packed,
) -> None:
    if importance is not None and not bool(((importance >= 0) & importance.isfinite()).all()):
        raise ValueError("quantize: importance must be finite and not negative; pass mean squares of inputs, say")
    if isinstance(values, BlockTensor):
        if importance is None and can_stream(layout):
            return stream(out, PieceReader(values, torch.float32), rule, noise_for(seed, layout))
        values = DEQUANTIZE(values, torch.float32)
    _kernels.quantize(values if values.ndim else values[None], out, rule, importance, noise_for(seed, layout))


def _trace_quantize(
    values: Tensor, layout: Layout, rule: str, dtype: torch.dtype, importance: Tensor | None, seed: Tensor | None
) -> list[Tensor] | None:
    if isinstance(values, BlockTensor):
        return None
    description = describe(layout, Geometry.row_major(layout.shape), values.ndim, dtype)
    return torch.ops.blocktensor.quantize.packed(values, description, rule, importance, seed)


_QUANTIZE = TABLE.op("quantize", _quantize_meta, _quantize_kernel, _trace_quantize)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, layout: Layout, rule: str, importance: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        return _QUANTIZE(_readable(values), layout, rule, values.dtype, importance, seed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return gradient, None, None, None, None


def _readable(values: Tensor) -> Tensor:
    values = values.detach()
    return DEQUANTIZE(values, torch.float32) if isinstance(values, BlockTensor) else values


def quantize(
    tensor: Tensor,
    format: str | Format,
    *,
    block_size: int | Sequence[int] | None = None,
    scale_rule: str | None = None,
    importance: Tensor | None = None,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
    out: BlockTensor | None = None,
) -> BlockTensor:
    """Quantize a floating-point tensor to a block format. Gradients pass straight through.

    Args:
        tensor: A dense tensor, a quantized one or a DTensor, of any shape. The result has its shape, dtype and device.
        format: A name from `formats()`, or a `Format`.
        block_size: How many elements share a scale, along each dim. A short tuple counts from the last dim, and -1 is a
            whole dim. The default is the format's.
        scale_rule: How scales are chosen, such as "rceil" for an MX format. The default is the format's published rule.
            "search" also tries nearby scales, and gives each block the one with the least squared error. The K-quants
            and IQ4 formats always search.
        importance: For a search, a vector along the last dim that weights the squared errors of each column.
        rounding: "nearest", or "stochastic", which picks one of the two codes around each value so that the value is
            right on average. Its default scales clip nothing; `scale_rule="published"` gives the format's own.
        generator: Where stochastic rounding draws its one seed from. The default is that of the tensor's device.
        out: A tensor of the same format to write into. It keeps its grid, and is returned.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"quantize: got a {type(tensor).__name__}; pass a torch.Tensor")
    if type(tensor).__name__ == "DTensor" and not torch.compiler.is_dynamo_compiling():
        # The ranks check the arguments together, so that all of them raise.
        draw = partial(_seed_for, rounding, generator, tensor.device)
        return INSTALLED.quantizers["DTensor"](tensor, format, block_size, scale_rule, importance, out, draw)
    check_dtype("quantize", "the tensor's dtype", tensor.dtype, "convert it first, for example with .float()")
    fmt = get_format("quantize", format)
    if importance is not None:
        importance = checked_importance(importance, tensor, fmt, scale_rule)
    seed = _seed_for(rounding, generator, tensor.device)
    if torch.compiler.is_dynamo_compiling() or _torch.is_exporting_python():
        # These tracers stop at a dispatcher op, and leave what is behind it to the tracer that knows subclasses.
        blocks = [block_size] if isinstance(block_size, int) else block_size
        record = (fmt.name, fmt.element, fmt.block_size, fmt.scale_dtype, fmt.scale_rule)
        options = (blocks, scale_rule, importance)
        if out is None:
            return torch.ops.blocktensor.quantize.default(tensor, *record, *options, fmt.outer_block_size, seed)
        torch.ops.blocktensor.quantize_into(tensor, *record, *options, out, fmt.outer_block_size, seed)
        return out
    is_usual = block_size is None and scale_rule is None and out is None and type(tensor) is Tensor
    if is_usual and _torch.may_skip_dispatch(tensor) and _torch.is_plain_cpu(tensor):
        layout = layout_for("quantize", fmt, tensor.shape, None)
        rule = rule_for(fmt, fmt.scale_dtype) if seed is None else COVER
        if importance is None and (packed := _kernels.quantize_small(tensor, layout, rule, noise_for(seed, layout))):
            return wrap_plainly(packed, packed.plan.geometry, tensor.dtype)
    return quantize_checked(tensor, fmt, block_size, scale_rule, importance, out, seed)


def _seed_for(rounding: Any, generator: Any, device: torch.device) -> Tensor | None:
    """Check both arguments, and draw a seed if the rounding needs one."""
    if rounding == "stochastic":
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"quantize: generator is a {type(generator).__name__}; pass a torch.Generator")
        return draw_seed(generator, device)
    if rounding != "nearest":
        raise ValueError(f"quantize: unknown rounding {rounding!r}; use 'nearest' or 'stochastic'")
    if generator is not None:
        raise ValueError("quantize: a generator needs rounding='stochastic', not 'nearest'; pass that too")
    return None


def choose_rule(fmt: Format, scale_dtype: torch.dtype, rule: str | None, importance: Any, seed: Tensor | None) -> str:
    """The rule that a call asks for. Clipping would be a bias, so stochastic rounding has a default of its own."""
    is_default = rule is None and importance is None
    return COVER if is_default and seed is not None else check_rule("quantize", fmt, scale_dtype, rule)


def checked_importance(importance: Any, tensor: Tensor, fmt: Format, rule: str | None) -> Tensor:
    if not isinstance(importance, Tensor):
        raise TypeError(f"quantize: importance is a {type(importance).__name__}; pass a torch.Tensor")
    always_searches = rule_for(fmt, fmt.scale_dtype) == SEARCH and rule in (None, PUBLISHED, fmt.scale_rule)
    if rule != SEARCH and not always_searches:
        raise ValueError(f"quantize: importance needs scale_rule={SEARCH!r}, not {rule!r}; pass that too")
    if importance.shape != tensor.shape[-1:] or not tensor.ndim:
        columns = tensor.shape[-1] if tensor.ndim else 0
        raise ValueError(
            f"quantize: importance has shape {tuple(importance.shape)}; "
            f"give one number for each of the {columns} columns"
        )
    return _readable(importance).to(tensor.device, torch.float64)


def quantize_checked(
    tensor: Tensor,
    fmt: Format,
    block_size: Any,
    rule: str | None,
    importance: Tensor | None,
    out: BlockTensor | None = None,
    seed: Tensor | None = None,
) -> BlockTensor:
    """The part of `quantize` that follows its first checks. Traced graphs enter here."""
    if type(tensor).__name__ in INSTALLED.quantizers:
        return INSTALLED.quantizers[type(tensor).__name__](tensor, fmt, block_size, rule, importance, out, lambda: seed)
    is_foreign = _torch.is_wrapper(tensor) and not isinstance(tensor, (BlockTensor, *_torch.TRACING_TYPES))
    if is_foreign or tensor.layout != torch.strided or tensor.is_nested:
        kind = type(tensor).__name__ if is_foreign else "sparse or nested tensor"
        raise TypeError(f"quantize: cannot read a {kind}; convert it to a plain dense tensor first")
    layout = layout_for("quantize", fmt, tensor.shape, block_size)
    if out is None:
        rule = choose_rule(fmt, fmt.scale_dtype, rule, importance, seed)
        if (tensor.requires_grad and torch.is_grad_enabled()) or not _torch.in_plain_eager_mode():
            return _StraightThrough.apply(tensor, layout, rule, importance, seed)
        source = tensor if isinstance(tensor, BlockTensor) and tensor.numel() > pieces.PIECE else _readable(tensor)
        return _QUANTIZE(source, layout, rule, tensor.dtype, importance, seed)

    if not isinstance(out, BlockTensor) or out.format != fmt:
        found = out.format.name if isinstance(out, BlockTensor) else f"a {type(out).__name__}"
        raise TypeError(f"quantize: out is {found}; pass a BlockTensor of format {fmt.name}")
    blocks = tuple(axis.block for axis in layout.grid[: tensor.ndim])
    if block_size is not None and out.shape == tensor.shape and blocks != out.block_size:
        raise ValueError(f"quantize: block_size is {blocks} but out has {out.block_size}; drop block_size to use out's")
    choose_rule(fmt, out._layout.scale_dtype, rule, importance, seed)
    check_no_gradient("quantize", [tensor, out])
    prepare("quantize", out, Result(tensor.shape, tensor.dtype, layout), tensor.device, casts=True)
    # A resized `out` may have another type of scale.
    values, rule = _readable(tensor), choose_rule(fmt, out._layout.scale_dtype, rule, importance, seed)
    if importance is not None:  # quantized values are written bit for bit
        values = _QUANTIZE(values, out._layout._replace(start=0), rule, out.dtype, importance, seed)
    write("quantize", out, values, rule=rule, noise=noise_for(seed, layout))
    mark_written(out)
    return out
