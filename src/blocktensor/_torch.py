"""Every private name of torch that the package uses. tests/tensor/test_torch_internals.py pins what they do."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, update_wrapper
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import wrapt
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

T = TypeVar("T", bound=Tensor)
_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

__all__ = ["OpOverload"]

# Context managers that stop a subclass's `__torch_function__`, and all `__torch_dispatch__`, from being called.
without_torch_function = _C.DisableTorchFunctionSubclass
without_dispatch = _C._DisableTorchDispatch

is_any_autocast_enabled = _C._is_any_autocast_enabled
_count_modes = _C._len_torch_dispatch_stack
_is_transforming = _C._are_functorch_transforms_active
_is_tracing = _C._is_tracing
_any_requires_grad = _C._any_requires_grad

# Takes a tuple of sizes, one of strides, and a dtype. It skips the dispatcher, as compiled code does.
empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu

GROUPED_PRODUCTS = (torch._grouped_mm, torch.nn.functional.grouped_mm)

TRACING_TYPES = (FakeTensor, FunctionalTensor)


@cache
def parallel_for_address() -> int:
    """The address of torch's C function `torch_parallel_for`, or 0 if this build lacks it."""
    for path in sorted((Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")):
        with suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
    with suppress(OSError, AttributeError):  # distributions that keep libtorch elsewhere
        return ctypes.cast(ctypes.CDLL(_C.__file__).torch_parallel_for, ctypes.c_void_p).value or 0
    return 0


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def make_wrapper(
    cls: type[T],
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    extent: int,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    """A tensor that has a shape, strides and a storage of `extent` elements, but no memory."""
    return Tensor._make_wrapper_subclass(
        cls, size, stride, offset, dtype=dtype, device=device, storage_size=extent * dtype.itemsize
    )


def retype(cls: type[T], tensor: Tensor) -> T:
    return Tensor._make_subclass(cls, tensor)


def set_data(tensor: Tensor, source: Tensor) -> None:
    """`tensor.data = source`, past any override."""
    with without_torch_function():
        _C.TensorBase.data.__set__(tensor, source)


def get_data(tensor: Tensor) -> Tensor:
    with without_torch_function():
        return _C.TensorBase.data.__get__(tensor)


def is_parameter(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_param", False)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass intercepts this tensor's ops, so that its memory cannot be read directly."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def in_dispatch_mode() -> bool:
    """Whether something, such as a tracer, is recording torch's ops."""
    return _count_modes() > 0


def in_plain_eager_mode() -> bool:
    """Whether a call may skip the dispatcher without a mode, a transform or a tracer missing it."""
    return not (_count_modes() or _is_transforming() or forward_ad._current_level >= 0 or _is_tracing())


def may_skip_dispatch(input: Any, weight: Any = None, bias: Any = None) -> bool:
    """As `in_plain_eager_mode`, without autocast, and with no gradient to record for these."""
    needs_gradient = torch.is_grad_enabled() and _any_requires_grad(input, weight, bias)
    return not (needs_gradient or is_any_autocast_enabled()) and in_plain_eager_mode()


def is_plain_cpu(tensor: Tensor) -> bool:
    """Whether its values lie in the processor's memory as its strides say: not sparse, nested or negated."""
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines `op` only by calling other ops."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), _C.DispatchKey.CPU)


def decomposition(op: OpOverload) -> Callable[..., Any]:
    """The C++ definition of a composite op."""
    return lambda *args, **kwargs: op._op_dk(_COMPOSITE, *args, **kwargs)


def has_internal_overlap(tensor: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@contextmanager
def unobserved() -> Iterator[None]:
    """Run torch calls that no mode, tracer or functorch transform sees, as torch does while it prints a tensor."""
    with _C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes(), _C._DisableFuncTorch():
        yield


def print_limits() -> tuple[float, int]:
    """The `threshold` and `edgeitems` of `torch.set_printoptions`."""
    options = torch._tensor_str.PRINT_OPTS
    return options.threshold, options.edgeitems


def format_values(values: Tensor, indent: int, elide: bool) -> str:
    """The bracketed numbers of a tensor's `repr`. With `elide`, "..." replaces the middle of each long dim."""
    printer = torch._tensor_str
    formatter = printer._Formatter(printer.get_summarized_data(values) if elide else values)
    return printer._tensor_str_with_formatter(values, indent, elide, formatter)


def close_repr(text: str, fields: list[str], indent: int) -> str:
    """Append fields such as "dtype=..." and the closing bracket, with line breaks at torch's line width."""
    return torch._tensor_str._add_suffixes(text, fields, indent, force_newline=False)


class Argument(NamedTuple):
    name: str
    default: Any
    is_written: bool
    is_out: bool
    type: str


@cache
def arguments(op: OpOverload) -> tuple[Argument, ...]:
    return tuple(
        Argument(a.name, a.default_value, bool(a.alias_info and a.alias_info.is_write), a.is_out, str(a.type))
        for a in op._schema.arguments
    )


def op_name(op: OpOverload) -> str:
    return op._opname


def return_count(op: OpOverload) -> int:
    return len(op._schema.returns)


def returns_one_tensor(op: OpOverload) -> bool:
    return [str(result.type) for result in op._schema.returns] == ["Tensor"]


def _caller() -> FrameType | None:
    """The frame that called the torch function now being handled, past any modes, such as a default device."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_name == "__torch_function__"
        or _module_of(frame).startswith(("blocktensor.", "torch._utils", "torch.overrides", "torch.nn.functional"))
    ):
        frame = frame.f_back
    return frame


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _runs(frame: FrameType, function: str) -> bool:
    return frame.f_code.co_name == function and _module_of(frame).startswith("torch.distributed.")


def _enclosing(function: str) -> dict[str, Any] | None:
    """The variables of the innermost running call to this function of torch.distributed."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _runs(frame, function):
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def called_by_distributed() -> bool:
    """Whether the torch function now being handled was called from inside torch.distributed."""
    frame = _caller()
    return frame is not None and _module_of(frame).startswith("torch.distributed.")


class Distribution(NamedTuple):
    mesh: Any
    placements: Sequence[Any] | None
    source: int | None


def distribute_tensor_call() -> Distribution | None:
    """The arguments of `distribute_tensor`, if that is the caller of the torch function now being handled."""
    frame = _caller()
    if frame is None or not _runs(frame, "distribute_tensor"):
        return None
    return Distribution(*(frame.f_locals[name] for name in ("device_mesh", "placements", "src_data_rank")))


class Redistribution(NamedTuple):
    shard: Tensor | None  # under the source placements; torch keeps it only during the first step
    shape: Sequence[int]
    mesh: Any
    source: Sequence[Any]
    target: Sequence[Any]


def redistribution() -> Redistribution | None:
    """The change of a DTensor's placements that the collective now being handled is a step of, if any."""
    variables = _enclosing("redistribute_local_tensor")
    if variables is None:
        return None
    old, new = variables["current_spec"], variables["target_spec"]
    is_first = variables["transform_info"] is variables["optimized_transform_infos"][0]
    return Redistribution(
        variables["local_tensor"] if is_first else None, old.shape, old.mesh, old.placements, new.placements
    )


def collective_checking_dtypes() -> str | None:
    """The name of the collective, such as "scatter", that is asking for a tensor's dtype to check its arguments."""
    frame = _caller()
    is_check = frame is not None and _runs(frame, "_ensure_all_tensors_same_dtype")
    return frame.f_back.f_code.co_name if frame and frame.f_back and is_check else None


def fsdp_parameter_shape() -> tuple[int, ...] | None:
    """The whole shape of the parameter whose all-gather hook FSDP2 is calling, which the hook is not told."""
    variables = _enclosing("all_gather_inputs")
    return None if variables is None else tuple(variables["self"]._orig_size)


def wrap_state_dict_broadcast(wrapper: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Wrap the function that `broadcast_from_rank0` runs, once torch's module for state dicts is imported."""

    def install(module: Any) -> None:
        stock = module._broadcast_state_dict
        module._broadcast_state_dict = update_wrapper(wrapper(stock), stock)

    wrapt.register_post_import_hook(install, "torch.distributed.checkpoint.state_dict")


def key_dtensor_caches_by_shards(shard_type: type) -> None:
    """Make the compile cache on disk tell DTensors apart by their shards of this type.

    DTensor hashes only its own spec, so ranks with different phases, and runs with different formats, would share a
    graph. Its hash stays the same for all other shards.
    """
    dtensor: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    stock = getattr(dtensor, "_stable_hash_for_caching", None)
    if stock is not None and stock.__module__ != __name__:

        def with_shard(self: Any) -> str:
            is_ours = type(self._local_tensor) is shard_type
            return stock(self) + (self._local_tensor._stable_hash_for_caching() if is_ours else "")

        dtensor._stable_hash_for_caching = with_shard


def process_group(group: Any) -> Any:
    """The process group that a collective op has been given, by name or as a script object."""
    if isinstance(group, str):
        return torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return group if isinstance(group, torch.distributed.ProcessGroup) else torch.distributed.ProcessGroup.unbox(group)


def message_device(group: Any, wanted: torch.device | None = None) -> torch.device:
    """A device from which the group can send: `wanted` if it can, and by default the processor."""
    wanted, usable = wanted or torch.device("cpu"), group._device_types
    return wanted if not usable or any(device.type == wanted.type for device in usable) else usable[0]


def gloo_at(address: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A gloo backend that listens at this address alone. torch's own can only be given an interface's name."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, size, options)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """A private parameter table for a shallow copy of a module."""
    module._parameters = dict(module._parameters)
    return module._parameters
