"""Reading from the Python stack what stock DTensor, FSDP2 and torch's collectives do not pass to a tensor subclass.

This is the only file that inspects frames. It depends on the names of torch's functions and of their local variables,
which tests/distributed/test_frames.py pins. The package's own collectives, in `redistribution.py`, do not need it.
"""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor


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


def scatter_output() -> Tensor | None:
    """The tensor into which the running `dist.scatter` receives."""
    variables = _enclosing("scatter")
    return None if variables is None else variables["tensor"]


def fsdp_parameter() -> tuple[object, tuple[int, ...] | None]:
    """FSDP2's record of the parameter whose all-gather hook it is calling, and the whole shape, or else two Nones."""
    variables = _enclosing("all_gather_inputs")
    return (None, None) if variables is None else (variables["self"], tuple(variables["self"]._orig_size))
