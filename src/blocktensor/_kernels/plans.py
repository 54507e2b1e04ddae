"""The one cache of what has been worked out for packed data, shared by eager and compiled calls.

A small matmul takes less time than deriving the view of its weight and checking that for the C++ kernels. Both depend
only on the layout, the view, and the shapes, strides and types of the buffers, so those are the key. A plan holds no
tensor and no address: each call passes its own. So a plan cannot go stale, and all weights of one shape share it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._grid.strided import Geometry
from .._packed import Layout, Packed
from .._packed.views import view_packed

if TYPE_CHECKING:
    from .._native import Plan as NativePlan

_MOST_PLANS = 2048  # each takes up to 10 kB
_plans: dict[Hashable, "Plan"] = {}


class Window(NamedTuple):
    """Where one tensor of a view lies in the same tensor of its base."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Plan:
    __slots__ = ("geometry", "is_whole", "launches", "layout", "names", "native", "windows")

    def __init__(self, base: Packed, view: Packed) -> None:
        self.layout, self.names, self.is_whole = view.layout, tuple(view.parts), view is base
        self.geometry = Geometry.row_major(view.layout.shape)
        pairs = list(zip(view.tensors(), base.tensors(), strict=True))
        # None for a view that strides cannot express. It is copied for each call, since the base may have changed.
        self.windows: list[Window] | None = None
        if all(new.untyped_storage() is old.untyped_storage() for new, old in pairs):
            self.windows = [
                Window(tuple(new.shape), new.stride(), int(new.storage_offset() - old.storage_offset()), new.dtype)
                for new, old in pairs
            ]
        self.native: NativePlan | None = None  # the cpu backend fills this in on first use
        self.launches: dict[Hashable, Callable[[list[int]], None]] = {}  # and the triton backend these


def _remember(key: Hashable, plan: Plan) -> Plan:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()  # the plans in use come back at once, and a hit needs no bookkeeping
    _plans[key] = plan
    return plan


def plan_for(base: Packed, view: Geometry | None = None) -> Plan:
    """The plan for a view of `base`, or for all of it. The tensors must be real ones, not those of a tracer."""
    whole = base.plan or _whole_plan(base)
    if view is None:
        return whole
    return _plans.get((whole, view)) or _remember((whole, view), Plan(base, view_packed(base, view)))


def _key(name: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    key = [name]
    for tensor in tensors:
        key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu)
    return tuple(key)


def _whole_plan(base: Packed) -> Plan:
    key = _key((base.layout, *base.parts), base.tensors())
    base.plan = _plans.get(key) or _remember(key, Plan(base, base))
    return base.plan


def plan_by_name(name: str, tensors: Sequence[Tensor], find: Callable[[], Plan]) -> Plan:
    """The plan that `find` gives, which is faster to look up again by a string that implies the layout and the view."""
    return _plans.get(key := _key(name, tensors)) or _remember(key, find())


def plan_for_new(layout: Layout) -> Plan:
    """The plan for what `Packed.empty` allocates on the CPU. Its windows describe those tensors."""
    if (plan := _plans.get(layout)) is None:
        sample = Packed.empty(layout, torch.device("cpu"))
        plan = _remember(layout, plan_for(sample))
    return plan


def view_of(base: Packed, view: Geometry) -> Packed:
    """`view_packed`, by its plan where there is one."""
    if type(base.codes) is not Tensor:
        return view_packed(base, view)
    plan = plan_for(base, view)
    if plan.is_whole:
        return base
    if plan.windows is None:
        return view_packed(base, view)
    codes, *parts = (
        tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
        for tensor, (shape, strides, offset, _) in zip(base.tensors(), plan.windows, strict=True)
    )
    return Packed(plan.layout, codes, dict(zip(plan.names, parts, strict=True)))
