"""Every private name of transformers that the package uses.

tests/models/test_transformers.py, test_decoder.py and the sweeps in tests/fit pin what they do.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    rename_source_key,
    revert_weight_conversion,
)

__all__ = ["ConversionOps", "WeightConverter"]

# The methods of `PreTrainedModel` that resize an embedding or a head, and those of `Trainer` that read a checkpoint.
RESIZERS = ("_get_resized_embeddings", "_get_resized_lm_head")
TRAINER_READS = ("_load_from_checkpoint", "_load_best_model")
DTYPE_CHOICE = "_get_dtype"  # the function in modeling_utils that resolves the `dtype` of `from_pretrained`


def parameter_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The parameter or buffer that each tensor of a file becomes, or becomes a part of."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    state, steps = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    renamed = {
        name: rename_source_key(name, renamings, converters, model.base_model_prefix, state)[0] for name in names
    }
    return {name: new if new in state else name for name, new in renamed.items() if new in state or name in state}


def in_file_form(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert a state dict to the form of the architecture's files, and stop `save_pretrained` redoing that."""
    model._weight_conversions = None
    try:
        return revert_weight_conversion(model, state)
    finally:
        model._weight_conversions = []


def loaded_dtype(model: Any, name: str) -> torch.dtype:
    """The dtype that `from_pretrained` gives a parameter. Some models keep a few in float32, such as T5's `wo`."""
    plan = model._get_dtype_plan(model.config.dtype)
    if plan and build_glob_alternation(list(plan))[0].search(name):
        return torch.float32
    return model.get_parameter_or_buffer(name).dtype


def saves_only_adapters(model: Any) -> bool:
    """Whether `add_adapter` or `load_adapter` has been called, after which `save_pretrained` writes only adapters."""
    return getattr(model, "_hf_peft_config_loaded", False)


def was_loaded(parameter: nn.Parameter) -> bool:
    """Whether `from_pretrained` read this parameter from a checkpoint, as opposed to initializing it."""
    return getattr(parameter, "_is_hf_initialized", False)


def is_kept_in_float32(model: Any, module: str) -> bool:
    """Whether transformers' quantizers skip the module of this name, whatever a config says."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    return not should_convert_module(module, list(model._keep_in_fp32_modules or ()))


def has_fp8_form(layer: nn.Linear) -> bool:
    """Whether transformers replaces the layer when it loads block FP8 on a GPU."""
    return type(layer) is nn.Linear or "GroupedLinear" in type(layer).__name__


def attention_implementation(config: Any) -> str | None:
    """The name of the function that the model's attention layers call, such as "sdpa"."""
    return config._attn_implementation


def ignore_on_load(model: Any, pattern: str) -> None:
    """Keep tensors whose names match out of the report of unexpected ones."""
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), pattern}


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """The activation between the two projections of stacked experts."""
    return experts._apply_gate(gate_and_up)


def normalize_experts(experts: Any, outputs: Tensor, index: Tensor) -> Tensor:
    """The norm that a few architectures apply to each expert's output. `index` names the expert of each row."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(outputs, index) if has_norm else outputs
