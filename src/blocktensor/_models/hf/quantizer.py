"""The quantizer and config that `from_pretrained` and `save_pretrained` know as "blocktensor"."""

import copy
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._checkpoint.conventions import native
from ..._checkpoint.entries import Entry, entries_of, is_activation_scale, leaf_of, untied
from ..._checkpoint.errors import bad_file, blaming, brief, raised_by
from ..._checkpoint.files.locate import CONFIG
from ..._checkpoint.safetensors.stored import Pool
from ..._formats import Format, get_format
from ..._tensor import BlockTensor
from ..._tensor.core import LOGICAL_DTYPES
from ..._weights.recipe import Recipe
from ..hooks import offloading
from ..quantize.activations import stop_rounding
from ..quantize.choices import Choices
from ..quantize.left_dense import warn_if_all_dense
from ..weights import Weight, find_weights
from . import activation_settings, internals

_OP = "BlockTensorConfig"


class BlockTensorConfig(QuantizationConfigMixin):
    """Makes `from_pretrained(..., quantization_config=config)` quantize each weight as it is loaded.

    The arguments mean what they do in `quantize_model`. This class needs transformers to be installed.
    """

    def __init__(
        self,
        format: str | Format,
        *,
        block_size: int | Sequence[int] | None = None,
        scale_rule: str | None = None,
        skip: str | Iterable[str] = (),
        overrides: Mapping[str, str | Format] | None = None,
        include: str | Iterable[str] = (),
        activations: str | Format | None = None,
    ) -> None:
        self.quant_method: Any = native.NAME
        self.format, self.block_size, self.scale_rule = format, block_size, scale_rule
        self.skip, self.overrides = [skip] if isinstance(skip, str) else list(skip), dict(overrides or {})
        if include:
            self.include = [include] if isinstance(include, str) else list(include)
        if activations is not None:
            self.activations: object = get_format(_OP, activations)
        self._choices()

    def _choices(self) -> Choices:
        names = ("block_size", "scale_rule", "skip", "overrides", "include")
        given = {name: value for name in names if (value := getattr(self, name, None)) is not None}
        return Choices(_OP, getattr(self, "format", None), **given)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Skips validation: a saved config only records how a model was made, and may name unregistered formats."""
        config = cls.__new__(cls)
        vars(config).update(config_dict, quant_method=native.NAME)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: plain(each) for key, each in value.items()}
            return value.name if isinstance(value, Format) else list(value) if isinstance(value, tuple) else value

        return plain(vars(self))


def _one(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list) else tensors


class _Step(internals.ConversionOps):
    def __init__(self, quantizer: "BlockTensorQuantizer") -> None:
        self.quantizer = quantizer

    def __deepcopy__(self, memo: Any) -> "_Step":
        return self  # the loader copies a step for each weight


class _Quantize(_Step):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: self.quantizer.quantize(name, _one(tensors)) for name, tensors in input_dict.items()}


class _Resolve(_Step):
    """Replaces each placeholder by its quantized tensor, before transformers stacks or splits that weight."""

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        model, name = kwargs["model"], kwargs["full_layer_name"].replace("*.", "0.")
        dtype = internals.loaded_dtype(model, name)

        def resolve(tensor: Tensor) -> Tensor:
            entry = self.quantizer.stored.get(native.placeholder_name(tensor) or "")
            return tensor if entry is None else entry.relabelled(dtype).read().to(tensor.device)

        return {pattern: list(map(resolve, tensors)) for pattern, tensors in input_dict.items()}


class BlockTensorQuantizer(HfQuantizer):
    state_to_save: dict[str, Tensor] | None = None  # the `state_dict` argument of a `save_pretrained` in progress

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(copy.copy(quantization_config), **kwargs)  # saving updates it, and the caller may reuse theirs
        self.activation_scales: dict[str, Tensor] = {}  # carried from the file that was loaded to those that are saved
        # These are set only while a model loads.
        self.stored: dict[str, Entry] = {}
        self._weights: dict[str, tuple[Weight, Recipe]] = {}
        self._packed_bytes: dict[str, int] = {}  # by parameter
        self._may_offload = False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            choices = self.quantization_config._choices()  # type: ignore[attr-defined]
            chosen = choices.choose(find_weights(model, choices.include))
            self._weights = {name: (weight, recipe) for weight, recipe in chosen for name in weight.names}
            self._packed_bytes = {
                name: recipe.nbytes(weight.parameter.shape) for name, (weight, recipe) in self._weights.items()
            }
            device_map = kwargs.get("device_map") or {}
            self._may_offload = isinstance(device_map, str) or "disk" in device_map.values()
        elif files := kwargs.get("checkpoint_files"):
            with raised_by("from_pretrained"):
                entries, ties = untied(native.read(Pool([Path(file) for file in files])))
                for name in ties.keys() - {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}:
                    raise bad_file(files[0], f"{brief(name)} is tied here but not in the model", "use load_model")
            self.stored = {name: entry for name, entry in entries.items() if entry.layout}
            self._packed_bytes = Counter()
            for name, parameter in internals.parameter_names(model, self.stored).items():
                self._packed_bytes[parameter] += self.stored[name].nbytes
            self.activation_scales = activation_scales(entries, model)
            internals.ignore_on_load(model, native.PART_PATTERN)
            for leaf in set(map(leaf_of, self.activation_scales)):
                internals.ignore_on_load(model, rf"\.{leaf}$")

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """transformers checks the shape of a parameter unless this is true."""
        return param_name in self._weights or getattr(self.quantization_config, "is_one_rank", False)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """transformers plans a device map by this, and reserves GPU memory by it."""
        if param_name in self._packed_bytes and param.numel():
            return self._packed_bytes[param_name] / param.numel()
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def quantize(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._weights:
            return tensor
        weight, recipe = self._weights[name]
        if tensor.shape != weight.parameter.shape:
            raise ValueError(
                f"from_pretrained: {name} has shape {tuple(tensor.shape)}, but the model's config gives "
                f"{tuple(weight.parameter.shape)}; use the checkpoint's own config"
            )
        return recipe.apply(tensor)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if not (self.stored or self._may_offload):
            return weight_conversions
        for step in weight_conversions:
            if isinstance(step, internals.WeightConverter):
                step.operations = [_Resolve(self), *step.operations]
        # transformers offloads a converted weight to a new file. For any other, it points to the original one.
        leaves = set(map(leaf_of, self._packed_bytes))
        return weight_conversions + [internals.WeightConverter(each, each, [_Resolve(self)]) for each in leaves]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        _mark_offloaded(model, self._packed_bytes)
        self.stored, self._weights, self._packed_bytes = {}, {}, {}
        vars(self.quantization_config).pop("is_one_rank", None)
        for parameter in model.parameters():
            if isinstance(parameter, BlockTensor):
                parameter.requires_grad_(False)
        if settings := getattr(self.quantization_config, "activations", None):
            with raised_by("from_pretrained"), blaming(Path(model.name_or_path or "", CONFIG)):
                activation_settings.restore(model, settings)
        if not self.pre_quantized:
            warn_if_all_dense(_OP, model, ["`skip` names every weight, or the model has no linear layers"])
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        whole = _with_offloaded(model, model.state_dict() if self.state_to_save is None else self.state_to_save)
        if internals.saves_only_adapters(model):
            return whole, {}  # from which peft picks the adapters
        entries, ties = untied(entries_of("save_pretrained", whole))
        if not any(entry.layout for entry in entries.values()):
            vars(model.config).pop("quantization_config", None)
            return internals.in_file_form(model, whole), {}
        vars(self.quantization_config).pop("activations", None)
        if settings := activation_settings.describe(model):
            vars(self.quantization_config)["activations"] = settings
        model.config.quantization_config = self.quantization_config
        declared = model.all_tied_weights_keys
        kept = {name: twin for name, twin in ties.items() if declared.get(name) != twin}
        state = {name: entries[twin].read() for name, twin in ({name: name for name in entries} | kept).items()}
        return native.flatten_all("save_pretrained", internals.in_file_form(model, state) | self.activation_scales)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        if offloading.offloaded(model):
            raise ValueError("dequantize: accelerate has offloaded some weights; load the model without offloading")
        stop_rounding(model)
        for weight in find_weights(model, include=["*"]):
            if isinstance(old := weight.parameter, BlockTensor):
                weight.assign(old.dequantize(None if dtype == model.config.dtype else dtype).detach())
                weight.parameter.requires_grad_()
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Without this, `Trainer` refuses to train the dense parameters, such as a new head, unless peft is used."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _mark_offloaded(model: Any, quantized: Container[str]) -> None:
    """Replace the dense stand-ins of offloaded weights by quantized ones, which are frozen and have the right size."""
    places, state = offloading.offloaded(model), model.state_dict(keep_vars=True)
    # A checkpoint may hold two different weights where its config declares a tie.
    ties = {name: twin for name, twin in model.all_tied_weights_keys.items() if state.get(name) is state.get(twin)}
    offloading.share_files(model, ties)
    for weight in find_weights(model, include=["*"]) if places else ():
        name = next((name for name in weight.names if name in places and ties.get(name, name) in quantized), None)
        if name is not None:
            store, key = places[name]
            weight.assign(store[key].to("meta"))


def _with_offloaded(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    places, ties = offloading.offloaded(model), model.all_tied_weights_keys
    state = state | {name: store[key] for name, (store, key) in places.items() if name in state and state[name].is_meta}
    for name in places.keys() & state.keys() & ties.keys():  # each was read separately, which has undone the tie
        twin = state.get(ties[name])
        if twin is not None and type(twin) is type(state[name]) and torch.equal(twin.cpu(), state[name].cpu()):
            state[name] = twin
    return state


def activation_scales(entries: Mapping[str, Entry], model: Any = None) -> dict[str, Tensor]:
    own = model.state_dict() if model is not None else {}
    return {name: entry.read() for name, entry in entries.items() if is_activation_scale(name) and name not in own}


def weights_dtype(entries: Mapping[str, Entry]) -> torch.dtype:
    """The dtype of a model whose config names none."""
    floats = (entry.dtype for entry in entries.values() if entry.dtype in LOGICAL_DTYPES and len(entry.shape) > 1)
    return next(floats, torch.float32)


def attach(model: Any) -> None:
    """Let `save_pretrained` write a model that was quantized after it was loaded."""
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = BlockTensorQuantizer(BlockTensorConfig.from_dict({}))


def register() -> None:
    register_quantization_config(native.NAME)(BlockTensorConfig)
    register_quantizer(native.NAME)(BlockTensorQuantizer)
