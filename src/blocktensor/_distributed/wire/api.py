"""`all_reduce`, with its checks and its graph op."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ..._formats import Format, get_format
from ..._tensor.core import check_dtype
from .. import link
from ..agreement import Facts
from . import sums

_OP = "all_reduce"
_libraries: list[torch.library.Library] = []  # torch drops a library's ops when it is collected


def all_reduce(
    tensor: Tensor, format: str | Format, group: dist.ProcessGroup | None = None, *, async_op: bool = False
) -> dist.Work | None:
    """Replace a dense tensor by its sum over the ranks, which travels quantized. Autograd does not see the change.

    Every rank ends with the same bits. Each term is rounded at most once, the terms are added in float32, and the sum
    is rounded once. A NaN or an Inf on any rank makes its block of the sum NaN.

    Args:
        tensor: A floating-point tensor of any shape and strides. Its shape and dtype are the same on all ranks.
        format: A name from `formats()`, or a `Format`. Blocks run along the flattened tensor.
        group: The ranks that take part. The default is all of them.
        async_op: Whether to return a handle at once. Call its `wait()` before you read or write the tensor.
    """
    if not dist.is_initialized():
        raise ValueError(f"{_OP}: there is no process group; call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if torch.compiler.is_dynamo_compiling() or isinstance(tensor, _torch.TRACING_TYPES):
        if async_op:
            raise ValueError(f"{_OP}: a compiled graph cannot return a handle; drop async_op")
        fmt = get_format(_OP, format)
        record = (fmt.name, fmt.element, fmt.block_size, fmt.scale_dtype, fmt.scale_rule, fmt.outer_block_size)
        torch.ops.blocktensor.all_reduce_(tensor.detach(), group.group_name, *record)  # type: ignore[union-attr]
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{_OP}: the group is {group!r}; pass a ProcessGroup that has this rank, or None")
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()  # type: ignore[attr-defined]
    # To compare the ranks' arguments, an accelerator would have to wait for the host.
    compares = _torch.message_device(group).type == "cpu" and not _on_accelerator(tensor)
    try:
        fmt = _checked(tensor, format, group)
    except (TypeError, ValueError) as error:
        if compares:
            link.wait_for_turn(group)
            link.agree(_OP, error, group)
        raise
    values = tensor.detach()
    facts: Facts = {"the format": fmt.name, "the format's definition": fmt}
    facts |= {"the dtype": tensor.dtype, "the shape": tuple(tensor.shape)}

    def job() -> list[Tensor]:
        if compares:
            link.agree(_OP, facts, group)
        sums.all_reduce(values, fmt, group)
        return [tensor]

    pending = link.in_turn(job, group, in_background=async_op and tensor.is_cpu)
    return pending if async_op else None


def _on_accelerator(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not (tensor.is_cpu or tensor.is_meta)


def _checked(tensor: Tensor, format: str | Format, group: dist.ProcessGroup) -> Format:
    if not isinstance(tensor, Tensor) or _torch.is_wrapper(tensor):
        raise TypeError(f"{_OP}: got a {type(tensor).__name__}; pass a plain dense tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{_OP}: got a sparse or nested tensor; pass a plain dense tensor")
    check_dtype(_OP, "the tensor's dtype", tensor.dtype, "use torch.distributed.all_reduce for it")
    if _torch.message_device(group, tensor.device) != tensor.device:
        raise ValueError(f"{_OP}: the group cannot send from {tensor.device}; move the tensor to the group's device")
    if tensor.numel() and _torch.has_internal_overlap(tensor):
        raise ValueError(f"{_OP}: several elements of the tensor share their memory; pass a clone()")
    return get_format(_OP, format)


def _in_graph(tensor: Tensor, group: str, *record: Any) -> None:
    all_reduce(tensor, Format(*record), _torch.process_group(group))


def define_op() -> None:
    library = torch.library.Library("blocktensor", "FRAGMENT")
    _libraries.append(library)
    name = library.define(
        "all_reduce_(Tensor(a!) tensor, str group, str name, str element, int[]? block_size, ScalarType scale_dtype, "
        "str scale_rule, int[]? outer_block_size) -> ()"
    )
    library.impl(name, _in_graph, "CompositeExplicitAutograd")
    torch.library.register_fake(f"blocktensor::{name}", lambda *args: None, lib=library)
