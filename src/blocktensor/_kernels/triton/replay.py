"""`F.linear` by repeating an earlier launch with other addresses.

At batch 1 a kernel runs for about 10 microseconds, and choosing it and binding its arguments takes ten times as long.
All of that depends only on the weight's plan and on the type and the number of rows of the input.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._packed import Packed
from ..plans import Plan
from .multiply import Launch, multiply
from .operands import LONGEST, part_names, suits


def _repeater(launch: Launch, plan: Plan) -> Callable[[list[int]], None]:
    """A function of the addresses of the weight's tensors, the input, the result and the bias. It keeps no tensor."""
    assert plan.windows is not None
    operand, x, out, bias, *numbers = launch.arguments
    run, order = launch.compiled[launch.programs, 1, 1], ("codes", *plan.names)
    slots = []
    for name, argument in zip(("codes", *part_names(plan.layout)), operand, strict=False):
        window = plan.windows[index := order.index(name) if argument else 0]
        slots.append((index, window.offset * window.dtype.itemsize, argument[1:]))
    table = tuple(each.data_ptr() for each in operand[-1])
    x, out, bias = x[1:], out[1:], bias and bias[1:]

    def repeat(addresses: list[int]) -> None:
        weight = [(addresses[index] + offset, *rest) if rest else () for index, offset, rest in slots]
        *_, x_address, out_address, bias_address = addresses
        run((*weight, table), (x_address, *x), (out_address, *out), bias and (bias_address, *bias), *numbers)

    return repeat


def linear(
    x: Tensor, plan: Plan, tensors: Sequence[Tensor], view: Callable[[], Packed], bias: Tensor | None
) -> Tensor | None:
    """None stands for the long way. `tensors` are those of the weight's base, and `view` gives the weight.

    The caller has checked the shapes, and that dense tensors are plain ones of one dtype, with a contiguous bias.
    """
    (n, k), x, device = plan.geometry.size, x.contiguous(), x.get_device()
    if plan.windows is None or not (n and x.numel()) or device != torch.cuda.current_device():
        return None
    out = x.new_empty((*x.shape[:-1], n))
    addresses = [*map(Tensor.data_ptr, tensors), x.data_ptr(), out.data_ptr(), 0 if bias is None else bias.data_ptr()]
    if any(address & 15 for address in addresses):  # A kernel is compiled for the alignment of its pointers.
        return None
    rows = x.numel() // k
    if repeat := plan.launches.get(key := (rows, x.dtype, device, bias is None)):
        repeat(addresses)
    elif not suits(out) or k > LONGEST:
        return None
    elif launch := multiply(
        x.view(rows, k), view(), out.view(rows, n), None if bias is None else bias.expand(rows, n), 1, 1
    ):
        plan.launches[key] = _repeater(launch, plan)
    return out
