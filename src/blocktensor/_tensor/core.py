"""The tensor class. Its ops live in `blocktensor._ops`."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._errors import ArgumentValueError
from .._formats import Format
from .._grid.strided import Geometry, row_major_strides
from .._kernels import view_of
from .._packed import PARTS, Layout, Packed
from .._packed.codec import block_offsets, integer_scale
from .._packed.views import view_layout
from .printing import describe

LOGICAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

serials = itertools.count()

# These functions write into a copy of their argument, which would quantize values that should stay dense. An eager call
# is stopped at that write (see _ops/functions.py). Dynamo cannot do that, so it dequantizes their arguments first.
_WRITE_TO_THEIR_OWN_COPY = (
    *(F.alpha_dropout, F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout, F.rrelu),
    *(F.gaussian_nll_loss, F.hinge_embedding_loss, torch.dropout, torch.index_fill, Tensor.index_fill),
    *(torch.linalg.matrix_power, torch.matrix_power, Tensor.matrix_power),
)


def check_dtype(op: str, name: str, dtype: object, way_out: str = "use one of those") -> None:
    if dtype not in LOGICAL_DTYPES:
        raise TypeError(f"{op}: {name} is {dtype}, not float32, bfloat16, float16 or float64; {way_out}")


class Holder:
    """The data behind a tensor and all its views, as a storage is for dense tensors.

    A write may replace `packed` with one on another grid, and the views then derive themselves again.
    """

    was_refined = False  # by a write
    unpadded: tuple[int, ...] | None = None  # the shape before torch.distributed padded it for a collective

    def __init__(self, packed: Packed) -> None:
        self.packed, self.serial = packed, next(serials)

    @property
    def lock(self) -> threading.RLock:
        """Held by each write, because a write that replaces `packed` would drop those that run beside it."""
        return vars(self).get("_lock") or vars(self).setdefault("_lock", threading.RLock())

    @property
    def is_shared(self) -> bool:
        """Whether other processes may hold this memory. torch calls all CUDA memory shared, so that tells nothing."""
        codes = self.packed.codes
        return type(codes) is Tensor and codes.is_cpu and codes.is_shared()

    def check_replaceable(self, op: str) -> None:
        if self.is_shared:
            raise ArgumentValueError(
                f"{op}: this write has to change the grid or the scale type of a tensor in shared memory, which other "
                "processes would not see; write whole blocks on the same grid, or write into a clone()"
            )

    def replace(self, op: str, packed: Packed) -> None:
        """Put other data in the place of the whole."""
        with self.lock:
            self.check_replaceable(op)
            self.packed, self.unpadded = packed, None


_ATTRIBUTES = {name: f"_{name}" for name in PARTS}


def _inner(name: str) -> Any:
    """A part of the holder as an attribute, which is how torch.compile reaches it."""
    return property(lambda self: self._holder.packed.parts[name])


class BlockTensor(Tensor):
    """A block-quantized tensor. Make one with `quantize` or `from_parts`, and use it as any other tensor.

    It stores packed codes and one scale for each block. Its `dtype` is the logical one, to which values are rounded
    when they are read. Its size, strides and storage offset are those that a dense tensor would have, and address the
    elements of its base in row-major order.
    """

    _holder: Holder
    _known_geometry: Geometry | None = None

    # Set by `blocktensor._install`, since the ops are in a higher layer.
    _call_function: ClassVar[Callable[..., Any]]
    _call_op: ClassVar[Callable[..., Any]]
    _dequantize_into: ClassVar[Callable[["BlockTensor", Tensor], None]]

    def __new__(cls, *args: Any, **kwargs: Any) -> "BlockTensor":
        if len(args) == 1 and isinstance(args[0], Tensor) and "requires_grad" in kwargs:
            # accelerate moves a parameter with `type(parameter)(values, requires_grad=...)`.
            return torch.nn.Parameter(args[0], kwargs["requires_grad"])  # type: ignore[return-value]
        raise TypeError("BlockTensor: there is no constructor; use blocktensor.quantize or blocktensor.from_parts")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            if func in _WRITE_TO_THEIR_OWN_COPY and not (kwargs or {}).get("inplace"):
                args = [arg.dequantize() if isinstance(arg, BlockTensor) else arg for arg in args]
            with torch._C.DisableTorchFunctionSubclass():  # dynamo knows it only by this name
                return func(*args, **(kwargs or {}))
        with _torch.without_torch_function():
            return BlockTensor._call_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with _torch.without_torch_function():
            return BlockTensor._call_op(func, types, args, kwargs or {})

    @property
    def _geometry(self) -> Geometry:
        """Where this tensor lies in the holder. A 0-d tensor counts as one element of a vector."""
        if self._known_geometry is None:
            with _torch.without_torch_function():
                size, stride = tuple(map(int, self.size())), tuple(map(int, self.stride()))
                self._known_geometry = Geometry(size or (1,), stride or (1,), int(self.storage_offset()))
        return self._known_geometry

    @property
    def _layout(self) -> Layout:
        return view_layout(self._holder.packed.layout, self._geometry)

    @property
    def _packed(self) -> Packed:
        """The values as kernels read them. It may be a copy, so writes go to the holder."""
        return view_of(self._holder.packed, self._geometry)

    def _rebind(self, source: "BlockTensor") -> None:
        """Become another alias of `source`."""
        _torch.set_data(self, source)
        self._holder = source._holder
        self._forget_geometry()

    def _forget_geometry(self) -> None:
        self._known_geometry = None

    def _part(self, name: str) -> Tensor | None:
        part = self._packed.parts.get(name)
        return None if part is None else part.detach() if self.ndim else part[0]

    @property
    def format(self) -> Format:
        """The `Format` record, whose `name` is the one that `quantize` takes."""
        return self._holder.packed.layout.format

    @property
    def block_size(self) -> tuple[int, ...]:
        """How many elements share a scale, along each dim."""
        return tuple(axis.block for axis in self._layout.grid[: self.ndim])

    @property
    def phase(self) -> tuple[int, ...]:
        """How far into its first block each dim starts: element `i` is in block `(i + phase) // block_size`."""
        return tuple(axis.phase for axis in self._layout.grid[: self.ndim])

    @property
    def outer_block_size(self) -> tuple[int, ...] | None:
        """The `block_size` of the outer scale's grid, or None if the format has no outer scale."""
        return tuple(axis.block for axis in self._layout.outer_grid[: self.ndim]) if self._layout.has_outer else None

    @property
    def outer_phase(self) -> tuple[int, ...] | None:
        """The `phase` of the outer scale's grid, or None if the format has no outer scale."""
        return tuple(axis.phase for axis in self._layout.outer_grid[: self.ndim]) if self._layout.has_outer else None

    @property
    def codes(self) -> Tensor:
        """The codes as uint8, packed along the last dim. This may be a view or a copy, so do not write to it."""
        packed = self._packed
        plain = packed.layout._replace(dim=len(packed.layout.grid) - 1, start=0)
        if packed.layout != plain or (packed is not self._holder.packed and plain.shape[-1] * plain.format.bits % 8):
            packed = packed.clone(plain)
        return packed.codes.detach() if self.ndim else packed.codes[0]

    @property
    def scale(self) -> Tensor:
        """The block scales, as a dense tensor of the same rank with one entry for each block."""
        stored, dtype = self._packed.parts["scale"], self._layout.scale_dtype
        scale = integer_scale(stored, dtype) if self._layout.has_integer_scales else stored.view(dtype)
        return scale if self.ndim else scale[0]

    @property
    def zero_point(self) -> Tensor | None:
        """The integer zero point of each block, or None if the format has none."""
        return self._part("zero_point")

    @property
    def offset(self) -> Tensor | None:
        """What is added to each block after scaling, in units of `outer_offset` if there is one, or None."""
        offset = block_offsets(self._packed)
        return offset if offset is None else offset.detach() if self.ndim else offset[0]

    @property
    def outer_scale(self) -> Tensor | None:
        """The factor on the block scales, such as NVFP4's global scale or a K-quant's `d`, or None."""
        return self._part("outer_scale")

    @property
    def outer_divisor(self) -> Tensor | None:
        """The float32 divisor of the block scales, which some NVFP4 files store instead of a factor, or None."""
        return self._part("outer_divisor")

    @property
    def outer_offset(self) -> Tensor | None:
        """The factor on the block offsets, which is minus a K-quant's `dmin`, or None if the format has none."""
        return self._part("outer_offset")

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The size of a compact copy in bytes, counting the codes, the scales and all other parts."""
        return self._layout.nbytes

    def dequantize(self, dtype: torch.dtype | None = None, *, out: Tensor | None = None) -> Tensor:
        """Return the values as a dense tensor. They are decoded in float32 and then rounded once to `dtype`.

        Args:
            dtype: The dtype of the result. The default is that of `out` if it is given, and else this tensor's.
            out: A dense tensor to write into, which is also returned.
        """
        if out is not None and (isinstance(out, BlockTensor) or not isinstance(out, Tensor)):
            raise TypeError(f"dequantize: out is a {type(out).__name__}; pass a dense tensor")
        if dtype is None:
            dtype = self.dtype if out is None else out.dtype
        check_dtype("dequantize", "the result's dtype", dtype)
        if out is None:
            return torch.ops.blocktensor.dequantize.default(self, dtype)
        if out.dtype != dtype:
            raise TypeError(f"dequantize: dtype is {dtype} but out has {out.dtype}; drop dtype to use out's")
        if is_dynamo_compiling():
            return out.resize_(self.shape).copy_(torch.ops.blocktensor.dequantize.default(self, dtype))
        with _torch.without_torch_function():
            BlockTensor._dequantize_into(self, out)
        return out

    @property
    def data(self) -> Tensor:
        """As `Tensor.data`, except that only another `BlockTensor` can be assigned to it."""
        return _torch.get_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, BlockTensor):
            raise TypeError(
                f"data: a quantized tensor cannot become a {type(value).__name__} in place; "
                "use copy_ to round the values into it, or replace the parameter"
            )
        self._rebind(value)

    def data_ptr(self) -> int:
        """Return an address inside the packed codes. It tells tensors apart, but does not point to dense values."""
        codes = self._holder.packed.codes
        return codes.data_ptr() and codes.data_ptr() + self._geometry.offset * self.format.bits // 8

    def tolist(self) -> Any:
        """Return the dequantized values as nested lists."""
        return self.detach().dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Return the dequantized values as an array. Unlike a dense tensor's array, it shares no memory."""
        return self.dequantize().numpy(force=force)

    def share_memory_(self) -> "BlockTensor":
        """Move the codes and scales to shared memory. A write that needs another grid raises from then on."""
        with self._holder.lock:
            for tensor in self._holder.packed.tensors():
                tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Return whether the codes are in shared memory."""
        return self._holder.packed.codes.is_shared()

    def apply_(self, *args: Any, **kwargs: Any) -> Any:
        """Raise a `TypeError`, because this needs dense memory. Call `dequantize` first."""
        raise TypeError("apply_, map_: a quantized tensor has no dense memory to walk; call dequantize() first")

    map_ = map2_ = apply_

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("__dlpack__: a quantized tensor has no dense memory to share; call dequantize() first")

    def __repr__(self) -> str:  # type: ignore[override]
        return describe(self, self._holder.packed, self._geometry)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 and spec else repr(self)

    # What torch.compile needs.

    _codes = property(attrgetter("_holder.packed.codes"))
    _scale, _zero_point, _offset = _inner("scale"), _inner("zero_point"), _inner("offset")
    _outer_scale, _outer_divisor, _outer_offset = _inner("outer_scale"), _inner("outer_divisor"), _inner("outer_offset")

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        packed = self._holder.packed
        return ["_codes", *map(_ATTRIBUTES.__getitem__, packed.parts)], (packed.layout, self._geometry, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> "BlockTensor":
        layout, geometry, dtype = context
        packed = Packed(layout, inner["_codes"], {name: inner[f"_{name}"] for name in layout.part_dtypes})
        # A grid is made of plain integers, so sizes that dynamo has made symbolic are pinned again.
        rank = len(size)
        return attach(Holder(packed), geometry.size[:rank], geometry.stride[:rank], geometry.offset, dtype)

    def _stable_hash_for_caching(self) -> str:
        """Compiled graphs hold layouts as constants, so the cache on disk must tell them apart."""
        packed = self._holder.packed
        strides = [tensor.stride() for tensor in packed.tensors()]
        key = (packed.layout.record(), self._geometry, self.ndim, strides, self.dtype, self.device, self.requires_grad)
        return hashlib.sha256(repr(key).encode()).hexdigest()


def attach(holder: Holder, size: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype) -> BlockTensor:
    """A tensor over `holder` that autograd does not know as a view."""
    extent = 1
    for axis in holder.packed.layout.grid:
        extent *= axis.size
    tensor = _torch.make_wrapper(BlockTensor, size, stride, offset, extent, dtype, holder.packed.codes.device)
    tensor._holder = holder
    return tensor


def wrap(packed: Packed, dtype: torch.dtype, order: Sequence[int] | None = None, scalar: bool = False) -> BlockTensor:
    """A new tensor that owns `packed`. `order` lists its dims from the longest stride to the shortest."""
    if scalar:
        return attach(Holder(packed), (), (), 0, dtype)
    shape = packed.layout.shape
    order = list(order or range(len(shape)))
    strides = row_major_strides([shape[dim] for dim in order])
    return attach(
        Holder(packed.permute(order)), shape, [strides[order.index(dim)] for dim in range(len(shape))], 0, dtype
    )


def wrap_plainly(packed: Packed, geometry: Geometry, dtype: torch.dtype) -> BlockTensor:
    """As `wrap`, with less set-up now and on first use. `geometry` is the row-major one."""
    tensor = attach(Holder(packed), *geometry, dtype)
    tensor._known_geometry = geometry
    return tensor


def relabel(tensor: BlockTensor, dtype: torch.dtype) -> BlockTensor:
    """An alias with another logical dtype, outside autograd: it has a version counter of its own."""
    return attach(tensor._holder, tensor.shape, tensor.stride(), tensor._geometry.offset, dtype)


def float32_values(tensor: Tensor) -> Tensor:
    """A dense tensor in float32, whatever the logical dtype. One that is so already is not copied."""
    return tensor.dequantize(torch.float32) if isinstance(tensor, BlockTensor) else tensor.float()


def stride_order(tensor: Tensor) -> list[int]:
    """The dims from the longest stride to the shortest: the memory order that torch gives a result like `tensor`."""
    strides = tensor.stride()
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    moving = [dim for dim in range(tensor.ndim) if strides[dim]]
    ordered = iter(sorted(moving, key=lambda dim: -strides[dim]))
    return [next(ordered) if dim in moving else dim for dim in range(tensor.ndim)]


def is_traced(tensor: Tensor) -> bool:
    """Whether kernels must not touch this tensor's memory, because a graph is being recorded."""
    inner = tensor._holder.packed.codes if isinstance(tensor, BlockTensor) else tensor
    return isinstance(inner, _torch.TRACING_TYPES) or _torch.in_dispatch_mode()


def has_values(tensor: Tensor) -> bool:
    """Whether a decision may depend on this tensor's values."""
    return not (tensor.is_meta or is_traced(tensor))
