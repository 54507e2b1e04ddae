"""Getting a model ready to generate."""

import copy
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._checkpoint.entries import Checkpoint
from ..._formats import Format
from ..quantize.activations import round_inputs
from .joining import join_projections


def best_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """The dtype for activations, or None to use the checkpoint's. A GGUF file does not name one.

    Matmuls with quantized weights are fastest in bfloat16. Dense ones are so only if the CPU has bfloat16 instructions.
    """
    balance = sum(entry.numel if entry.layout else -entry.numel for entry in checkpoint.entries.values())
    is_faster = balance > 0 or _torch.cpu_has("avx512_bf16")
    return torch.bfloat16 if checkpoint.convention == "gguf" and is_faster else None


def check_generates_text(source: str, model: Any) -> None:
    """Models of speech and of images have a `generate` too, which takes or gives something other than token ids."""
    takes_text = model.main_input_name == "input_ids"
    if not (model.can_generate() and takes_text and model.get_output_embeddings() is not None):
        raise ValueError(
            f"{source}: {type(model).__name__} does not generate text from text; use a causal language model"
        )


def checked_device(op: str, name: torch.device | str | int) -> torch.device:
    try:
        device = torch.empty(0, dtype=torch.uint8, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each of these for some kind of device
        cause = str(error).strip().splitlines()[0].partition(". ")[0][:120]
        raise ValueError(f"{op}: torch cannot use the device {name!r} ({cause}); use 'cpu', for example") from None
    if device.type == "meta":
        raise ValueError(f"{op}: the meta device holds no values; use 'cpu', for example")
    return device


def prepare(
    model: Any, activations: Format | None, device: torch.device | None = None, is_sharded: bool = False
) -> None:
    """Optimize a quantized model for generation, in place. Afterwards it is fit for nothing else."""
    if device not in (None, model.device):
        nn.Module.to(model, device)  # transformers refuses this for some quantized models
    if activations is not None:
        round_inputs(model, activations)
    if not is_sharded:
        join_projections(model)


def twin_of(model: nn.Module) -> Any:
    """A copy in eval mode that shares the memory of the weights. Moving it or adding hooks leaves `model` as it is."""
    shared: dict[int, Any] = {id(each): each for each in model.buffers()}
    shared |= {id(each): nn.Parameter(each.detach(), requires_grad=False) for each in model.parameters()}
    return copy.deepcopy(model, shared).eval()
