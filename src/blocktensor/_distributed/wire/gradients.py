"""Gradients that travel quantized, through the hooks of DistributedDataParallel and FSDP2."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ... import _torch
from ..._formats import Format, get_format
from .. import link
from . import sums

_OP = "quantize_gradients"


def quantize_gradients(model: nn.Module, format: str | Format) -> None:
    """Make the ranks average a model's gradients over a quantized wire, as `all_reduce` sums.

    Call it on every rank, before the first backward pass. The gradients themselves stay dense.

    Args:
        model: A `DistributedDataParallel`, or a model in which `fully_shard` has been applied to any modules.
        format: A name from `formats()`, or a `Format`.
    """
    from torch.distributed.fsdp import FSDPModule

    if not isinstance(model, nn.Module):
        raise TypeError(f"{_OP}: got a {type(model).__name__}; pass a torch.nn.Module")
    fmt = get_format(_OP, format)
    wrapped = [module for module in model.modules() if isinstance(module, (DistributedDataParallel, FSDPModule))]
    if not wrapped:
        raise TypeError(
            f"{_OP}: nothing in this {type(model).__name__} averages gradients; wrap it in DistributedDataParallel, or "
            "apply fully_shard, first"
        )
    agreement = _Agreement(fmt)
    for module in wrapped:
        if isinstance(module, FSDPModule):
            module.set_custom_reduce_scatter(_ReduceScatter(agreement))  # type: ignore[arg-type]
            continue
        try:
            module.register_comm_hook((agreement, module.process_group), _average_bucket)
        except RuntimeError as error:
            raise ValueError(
                f"{_OP}: the model has a communication hook already, and torch allows one; wrap the model anew"
            ) from error


class _Agreement:
    """The format, which the ranks of each group compare before its first use. torch has checked the sizes."""

    def __init__(self, fmt: Format) -> None:
        self.fmt = fmt
        self.groups: set[str] = set()

    def format_for(self, tensor: Tensor, group: dist.ProcessGroup) -> Format:
        if tensor.is_cpu and group.group_name not in self.groups:
            link.agree(_OP, {"the format": self.fmt.name, "the format's definition": self.fmt}, group)
            self.groups.add(group.group_name)
        return self.fmt


def _average_bucket(
    state: tuple[_Agreement, dist.ProcessGroup], bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    (agreement, group), gradients = state, bucket.buffer()
    if gradients.is_sparse:
        work = dist.all_reduce(gradients.div_(group.size()), group=group, async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    def job() -> list[Tensor]:
        sums.all_reduce(gradients, agreement.format_for(gradients, group), group, 1 / group.size())
        return [gradients]

    return link.in_turn(job, group, gradients.is_cpu).get_future().then(lambda future: future.value()[0])


def _factor(op: Any, group: dist.ProcessGroup) -> float:
    """What FSDP2's choice of a reduction multiplies the sum by."""
    if op == dist.ReduceOp.AVG:
        return 1 / group.size()
    return 1 if op == dist.ReduceOp.SUM else float(op.__getstate__()[1])  # PREMUL_SUM


class _Buffer(Tensor):
    """HSDP has no hook for its all-reduce over the replicas, but runs it on a buffer that we allocate."""

    agreement: _Agreement

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.without_torch_function():
            return (_sum_over_replicas if func is dist.all_reduce else func)(*args, **(kwargs or {}))


def _sum_over_replicas(buffer: _Buffer, op: Any, group: dist.ProcessGroup, async_op: bool = False) -> dist.Work:
    def job() -> list[Tensor]:
        sums.all_reduce(buffer.detach(), buffer.agreement.format_for(buffer, group), group, _factor(op, group))
        return [buffer]

    return link.in_turn(job, group, in_background=False)


class _ReduceScatter:
    """FSDP2's interface for a reduce-scatter."""

    def __init__(self, agreement: _Agreement) -> None:
        self.agreement = agreement

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = torch.empty(size, dtype=dtype, device=device).as_subclass(_Buffer)
        buffer.agreement = self.agreement
        return buffer

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> dist.Work:
        def job() -> list[Tensor]:
            fmt = self.agreement.format_for(input_tensor, group)
            sums.reduce_scatter(output_tensor, input_tensor, fmt, group, _factor(op, group))
            return [output_tensor]

        return link.in_turn(job, group, in_background=async_op and input_tensor.is_cpu)
