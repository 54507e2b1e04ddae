"""A linear function whose three matmuls follow a recipe."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._kernels.noise import draw_seed
from .._tensor import BlockTensor
from .gathered import GatheredWeight
from .operands import DENSE, Descriptions, is_stochastic

_OP = "a converted layer"
_last = threading.local()


def _seed(like: Tensor, *descriptions: str) -> Tensor | None:
    """The built-in recipes draw only in the backward pass, so a forward pass that is recomputed sees the same RNG."""
    return draw_seed(None, like.device) if any(is_stochastic(each) for each in descriptions) else None


def _project(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ends: Tensor | None,
    pair: tuple[str, str],
    is_transposed: bool,
    is_backward: bool,
    dtype: torch.dtype,
) -> Tensor:
    sums_rows, is_flipped, description = is_transposed != is_backward, False, pair[1]
    outputs = weight.shape[-1 if sums_rows else -2]
    if isinstance(weight, GatheredWeight):
        forward, backward, start, _ = weight.copies
        if description != (backward if is_backward else forward):
            raise ValueError(f"{_OP}: FSDP2 already gathers its weight for another recipe; convert before training")
        is_flipped = is_backward and start == 0
        description = forward if is_flipped else description
        stack = weight.packed_bytes[:, start:] if is_backward else weight.packed_bytes
    else:
        stack = weight if weight.ndim == 3 else weight[None]
        stack = stack.mT if sums_rows else stack
    return torch.ops.blocktensor.train_project(
        input, stack, bias, ends, _seed(input, *pair), pair[0], description, outputs, is_flipped, dtype
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        saved: Tensor | None,
        ends: Tensor | None,
        recipe: Descriptions,
        is_transposed: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        # The weight is in memory anyway, so it is cheaper to quantize it in the backward pass than to keep a copy.
        ctx.save_for_backward(weight, saved, ends)
        ctx.recipe, ctx.is_transposed, ctx.input_dtype = recipe, is_transposed, input.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        return _project(input, weight, bias, ends, recipe[0], is_transposed, False, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise ValueError(f"{_OP}: it has no second derivative; drop create_graph=True, or name the layer in skip=")
        (weight, saved, ends), (_, for_input, for_weight) = ctx.saved_tensors, ctx.recipe
        of_input = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_input = _project(gradient, weight, None, ends, for_input, ctx.is_transposed, True, ctx.input_dtype)
        if ctx.needs_input_grad[1]:
            seed = _seed(gradient, for_weight[0])
            of_weight = torch.ops.blocktensor.train_weight_gradient(
                gradient, saved, ends, seed, *for_weight, weight.shape, ctx.is_transposed, weight.dtype
            )
        if ctx.needs_input_grad[2]:
            of_bias = gradient[None].flatten(0, -2).sum(0, dtype=ctx.bias_dtype)
        return of_input, of_weight, of_bias, None, None, None, None, None


def _save(input: Tensor, ends: Tensor | None, seed: Tensor | None, description: str) -> Tensor:
    """What the weight's gradient needs of the input.

    Dense layers that read one input, as q, k and v do, save it once between them. So the last result is remembered,
    for as long as autograd holds it. A compiled graph merges equal calls by itself.
    """
    if description == DENSE:
        return input.detach()
    if torch.compiler.is_compiling() or ends is not None or seed is not None or not input.requires_grad:
        return torch.ops.blocktensor.train_save(input.detach(), ends, seed, description)
    key = (_torch.version_of(input), description)
    if getattr(_last, "key", None) == key and _last.input() is input and (saved := _last.saved()) is not None:
        return saved
    saved = torch.ops.blocktensor.train_save(input.detach(), None, None, description)
    _last.key, _last.input, _last.saved = key, weakref.ref(input), weakref.ref(saved)
    return saved


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply this tensor, or None if it would leave it alone."""
    device = tensor.device.type
    is_cast = device != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else None


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Descriptions,
    is_transposed: bool = False,
    ends: Tensor | None = None,
) -> Tensor:
    """`F.linear`, or with `ends` a grouped matmul with a stack of weights. A transposed weight is stored [in, out].

    Autocast decides only the dtype of the result. The operands are quantized as they are, and so are rounded once.
    """
    if hasattr(weight, "to_local") or hasattr(input, "to_local"):
        raise TypeError(f"{_OP}: it cannot multiply a DTensor; shard it with fully_shard, or name it in skip=")
    inputs, dtype = weight.shape[-2 if is_transposed else -1], autocast_dtype(weight)
    if input.ndim == 0 or input.shape[-1] != inputs:
        raise ValueError(f"{_OP}: the input has shape {tuple(input.shape)}; its last dim must be {inputs}")
    if not input.is_floating_point() or (dtype is None and input.dtype != weight.dtype):
        raise TypeError(f"{_OP}: the input is {input.dtype}, but the weight is {weight.dtype}; convert one of them")
    if input.device != weight.device:
        raise ValueError(f"{_OP}: the input is on {input.device}, but the weight is on {weight.device}; move one")
    if isinstance(input, BlockTensor):
        input = input.dequantize()
    # This is drawn even without gradients, because reentrant checkpointing runs its first pass so.
    seed, saved = _seed(input, recipe[2][1]), None
    if weight.requires_grad and torch.is_grad_enabled():
        saved = _save(input, ends, seed, recipe[2][1])
    return _Linear.apply(input, weight, bias, saved, ends, recipe, is_transposed, dtype or input.dtype)
