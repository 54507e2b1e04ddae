"""The private names of torch that the package uses. tests/tensor/test_torch_internals.py pins what they do.

A name that only buys speed has a slower fallback, so the package survives its removal. A missing name that correctness
needs raises an error. What is read from torch's stack frames is in `_distributed/hooks/frames.py`.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, update_wrapper
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import wrapt
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree

T = TypeVar("T", bound=Tensor)
_C: Any = torch._C

__all__ = ["OpOverload"]


def _optional(path: str, fallback: Any = None) -> Any:
    """What a dotted path names in torch, or the fallback if this release has no such name."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback


def _required(path: str) -> Any:
    """What a dotted path names in torch, where no public function gives the right answers."""
    found = _optional(path)
    if found is None:
        raise ImportError(
            f"blocktensor needs torch.{path}, which torch {torch.__version__} lacks; upgrade blocktensor, or install "
            "an earlier torch"
        )
    return found


def _autocasts_on_any_device() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return torch.is_autocast_enabled("cpu") or (accelerator is not None and torch.is_autocast_enabled(accelerator.type))


def _requires_grad_in_python(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _empty_strided_by_dispatch(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cpu")


def _cannot_rule_out() -> bool:
    return True


# Context managers that stop a subclass's `__torch_function__`, and all `__torch_dispatch__`, from being called.
without_torch_function = _required("_C.DisableTorchFunctionSubclass")
without_dispatch = _required("_C._DisableTorchDispatch")

no_torch_function = _required("_C._disabled_torch_function_impl")  # for a subclass that has only dispatch

_count_modes = _required("_C._len_torch_dispatch_stack")
_COMPOSITE = _required("_C.DispatchKey.CompositeImplicitAutograd")

is_any_autocast_enabled = _optional("_C._is_any_autocast_enabled", _autocasts_on_any_device)
_is_tracing = _optional("_C._is_tracing", torch.jit.is_tracing)
_any_requires_grad = _optional("_C._any_requires_grad", _requires_grad_in_python)

# Nothing public tells whether a functorch transform or forward-mode autograd is active. Without either private name,
# every call goes through the dispatcher, which is slower but always right.
_is_transforming = (
    _optional("_C._are_functorch_transforms_active", _cannot_rule_out)
    if hasattr(forward_ad, "_current_level")
    else _cannot_rule_out
)

# Takes a tuple of sizes, one of strides, and a dtype. It skips the dispatcher, as compiled code does.
empty_strided_cpu = _optional("_C._dynamo.guards._empty_strided_cpu", _empty_strided_by_dispatch)

GROUPED_PRODUCTS = (_optional("_grouped_mm", torch.nn.functional.grouped_mm), torch.nn.functional.grouped_mm)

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


def split_tensors(tree: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Any]]:
    """The tensors in nested containers, and a function that builds the containers anew around other tensors."""
    leaves, shape = _pytree.tree_flatten(tree)
    others = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def rebuild(tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        return shape.unflatten([others[i] if i in others else next(given) for i in range(shape.num_leaves)])

    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], rebuild


def tensors_in(tree: Any) -> list[Tensor]:
    return split_tensors(tree)[0]


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, change, tree)


def version_of(tensor: Tensor) -> int:
    """The count of in-place writes, by which autograd notices that a saved tensor has changed."""
    return 0 if tensor.is_inference() else tensor._version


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


def is_exporting_python() -> bool:
    """Whether a non-strict `torch.export` is running the user's code, and records calls before they are dispatched."""
    return torch.compiler.is_exporting() and _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)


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


def may_be_compiling() -> bool:
    """Importing dynamo takes seconds, and nothing is being compiled unless someone else has imported it."""
    return "torch._dynamo" in sys.modules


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


def wrap_state_dict_broadcast(wrapper: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Wrap the function that `broadcast_from_rank0` runs, once torch's module for state dicts is imported."""

    def install(module: Any) -> None:
        stock = module._broadcast_state_dict
        module._broadcast_state_dict = update_wrapper(wrapper(stock), stock)

    wrapt.register_post_import_hook(install, "torch.distributed.checkpoint.state_dict")


def stage_by_pickling(cls: type[Tensor]) -> None:
    """Let `async_save` copy tensors of `cls` by their parts. It would read a wrapper's storage, which has no memory."""

    def install(module: Any) -> None:
        stock: Any = getattr(getattr(module, "StateDictStager", None), "_offload_tensor", None)

        def offload(stager: Any, tensor: Tensor, memo: dict[int, Any], **options: Any) -> Any:
            if not isinstance(tensor, cls):
                return stock(stager, tensor, memo, **options)
            load, fields = tensor.__reduce_ex__(4)
            return load(*stager.deepcopy_with_tensor_offload(fields, memo, **options))

        if stock is not None:
            module.StateDictStager._offload_tensor = update_wrapper(offload, stock)

    wrapt.register_post_import_hook(install, "torch.distributed.checkpoint._state_dict_stager")


def wrap_coalesced_broadcast(wrapper: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Wrap the function with which DistributedDataParallel copies one rank's parameters and buffers to the others."""
    if torch.distributed.is_available():
        stock = _required("distributed._broadcast_coalesced")
        vars(torch.distributed)["_broadcast_coalesced"] = update_wrapper(wrapper(stock), stock)


def extend_fsdp_gathers(find_hooks: Callable[[torch.nn.Module, str, Sequence[int]], Any], module: Any) -> None:
    """Give all-gather hooks to plain parameters. `module` defines FSDP2's record of a parameter.

    FSDP2 looks for hooks on the shard, which would have to be a subclass in the optimizer and in checkpoints too. Here
    only FSDP2 sees them, on an alias. `find_hooks(owner, name, shape)` returns None, or an object with the hooks as
    `before` and `after`. It is asked only about parameters that are cut by rows, and then gathered in the usual way.
    """
    record = getattr(module, "FSDPParam", None)
    if record is None or not (hasattr(record, "_init_extensions") and hasattr(record, "_sharded_local_tensor")):
        return  # the parameters then travel dense, with the same results
    stock_init, stock_shard = record._init_extensions, record._sharded_local_tensor.fget

    def choose_hooks(self: Any) -> None:
        """This runs in `fully_shard`, and again before the first forward pass."""
        owner, after_forward = self._module_info, self.post_forward_mesh_info
        is_usual = (
            type(stock_shard(self)) is Tensor
            and not (self.is_dtensor or self.offload_to_cpu or owner.shared_modules)
            and self.fsdp_placement.dim == 0
            and getattr(self.mesh_info, "shard_mesh_size", 1) > 1
            and (after_forward is None or after_forward == self.mesh_info)
        )
        self.blocktensor_hooks = find_hooks(owner.module, owner.param_name, self._orig_size) if is_usual else None
        stock_init(self)

    def shard_with_hooks(self: Any) -> Tensor:
        shard, hooks = stock_shard(self), getattr(self, "blocktensor_hooks", None)
        if hooks is None:
            return shard
        alias = shard.detach()
        alias.fsdp_pre_all_gather = lambda mesh: hooks.before(shard.detach().to(self.param_dtype or shard.dtype), mesh)
        alias.fsdp_post_all_gather = hooks.after
        return alias

    record._init_extensions, record._sharded_local_tensor = choose_hooks, property(shard_with_hooks)


FSDP_PARAMETERS = "torch.distributed.fsdp._fully_shard._fsdp_param"  # the module for `extend_fsdp_gathers`


def key_dtensor_caches_by_shards(shard_type: type, module: Any) -> None:
    """Make the compile cache on disk tell DTensors apart by their shards of this type. `module` defines DTensor.

    DTensor hashes only its own spec, so ranks with different phases, and runs with different formats, would share a
    graph. Its hash stays the same for all other shards. An older torch has no such hash: it pickles the whole DTensor,
    shard included. If a newer one lacks it, we cannot tell what the key holds, so compiling raises.

    The rank is part of the key too, because it decides the layout of a redistributed shard.
    """
    dtensor = module.DTensor
    stock_hash, stock_flatten = getattr(dtensor, "_stable_hash_for_caching", None), dtensor.__tensor_flatten__

    if stock_hash is not None:

        def hash_with_shard(self: Any) -> str:
            is_ours = type(self._local_tensor) is shard_type
            if not is_ours:
                return stock_hash(self)
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            return f"{stock_hash(self)}{self._local_tensor._stable_hash_for_caching()}{rank}"

        dtensor._stable_hash_for_caching = hash_with_shard
    elif torch.__version__ >= "2.13":

        def flatten_or_refuse(self: Any) -> Any:
            if type(self._local_tensor) is shard_type and not torch.compiler.config.force_disable_caches:
                raise RuntimeError(
                    f"compile: torch {torch.__version__} has no DTensor._stable_hash_for_caching, so its cache could "
                    "return the graph of another quantized shard; upgrade blocktensor, or set "
                    "torch.compiler.config.force_disable_caches = True"
                )
            return stock_flatten(self)

        dtensor.__tensor_flatten__ = flatten_or_refuse


def wrap_redistribution_steps(to_whole: Callable[..., Any], to_other_dim: Callable[..., Any]) -> None:
    """Wrap how DTensor gathers a shard, and moves it to another dim. Each wrapper gets the stock method first.

    Without these methods DTensor's collectives still carry quantized shards, but with more traffic, and eagerly only.
    """

    def install(module: Any) -> None:
        for name, wrapper in (("_to_replicate_tensor", to_whole), ("_to_new_shard_dim", to_other_dim)):
            if stock := getattr(module.Shard, name, None):
                setattr(module.Shard, name, _wrapped_method(stock, wrapper))

    wrapt.register_post_import_hook(install, "torch.distributed.tensor")


def _wrapped_method(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return update_wrapper(lambda *args, **kwargs: wrapper(stock, *args, **kwargs), stock)


def functional_sum(func: Any) -> str | None:
    """The name of a functional collective that takes a tensor and a reduction first, and its group last."""
    name = getattr(func, "_qualified_op_name", "")
    return _FUNCTIONAL_SUMS.get(name) if isinstance(name, str) else None


_FUNCTIONAL_SUMS = {
    "_c10d_functional::all_reduce": "all_reduce",
    "_c10d_functional::reduce_scatter_tensor": "reduce_scatter",
}


def call_under_mode(mode: Any, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function that a mode is handling, with the mode on for the calls inside it, if this torch can."""
    redispatch = _optional("overrides.redispatch_function")
    if redispatch is None:
        return func(*args, **kwargs)
    with mode:
        return redispatch(func, types, args, kwargs)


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


def remove_forward_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """For a hook whose handle was not kept, as in a copy of the module."""
    for key in [key for key, each in module._forward_hooks.items() if each is hook]:
        del module._forward_hooks[key]


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that run before or after the module's `forward`, including those registered for every module."""
    shared = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
    return [hook for hooks in (*shared, module._forward_pre_hooks, module._forward_hooks) for hook in hooks.values()]
