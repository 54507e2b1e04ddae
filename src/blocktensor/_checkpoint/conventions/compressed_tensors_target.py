"""Writing compressed-tensors that vLLM and transformers run as they are."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._formats import E8M0
from ..._packed import Layout, bits
from ..._tensor import BlockTensor
from ..entries import CACHE_SCALES, Checkpoint, Entry, leaf_of, module_of
from ..errors import refusal
from ..safetensors.settings import model_dtype
from ..safetensors.stored import E4M3, FLOATS, as_bytes
from ..target import Notes, describe, first_fitting, float_scales, is_ragged, is_uniform, on_grid, outer_parts
from . import block_fp8
from .compressed_tensors import NAME, Scheme
from .serving import Serving, experts_of, fused_with, has_cache_zero_points

_NVFP4, _MXFP4, _MXFP8 = "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"
_FP8, _PACKED, _INT8 = "float-quantized", "pack-quantized", "int-quantized"
_SCALE_DTYPES = {_NVFP4: "torch.float8_e4m3fn", _MXFP4: "torch.uint8", _MXFP8: "torch.uint8"}
_STATIC = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
_BY_TOKEN = {"strategy": "token"}
_MULTIPLIERS = ("input_scale", "activation_scale")  # the second is from transformers' static FP8
_TENSOR, _CHANNEL, _TILE = (-1, -1), (1, -1), (128, 128)


class _Form(NamedTuple):
    format: str
    scheme: Scheme


def _form(layout: Layout) -> _Form | None:
    """The compressed-tensors form that holds a matrix with its codes and scales unchanged."""
    fmt, (rows, columns) = layout.format, layout.grid
    is_mx = layout.scale_dtype == E8M0 and fmt.scale_dtype == E8M0
    if fmt.element == "e2m1" and (is_mx or layout.has_outer):
        name, sizes = (_MXFP4, [(1, 32)]) if is_mx else (_NVFP4, [(1, 16)])
    elif fmt.element == "e4m3" and is_mx:
        name, sizes = _MXFP8, [(1, 32)]
    elif fmt.element == "e4m3" and not layout.has_outer:
        own = (
            _TILE
            if (rows.block, columns.block) == fmt.block_size == _TILE
            else _CHANNEL
            if rows.block == 1
            else _TENSOR
        )
        name, sizes = _FP8, [own, _CHANNEL, _TILE]
    elif re.fullmatch(r"u?int[2348]", fmt.element) and not (layout.has_offset or layout.has_outer):
        is_whole = columns.block == columns.size and fmt.block_size not in ((32,), (128,))
        name, sizes = _PACKED, [_CHANNEL] * is_whole + [(1, columns.block), _CHANNEL]
    else:
        return None
    if (block_size := first_fitting(layout, sizes)) is None:
        return None
    return _Form(
        name,
        Scheme("int" if name == _PACKED else "float", fmt.bits, block_size, name != _PACKED or not fmt._extra_part),
    )


def _arguments(form: _Form) -> dict[str, Any]:
    kind, count, block_size, is_symmetric = form.scheme
    arguments: dict[str, Any] = {"num_bits": count, "type": kind, "symmetric": is_symmetric, "dynamic": False}
    if block_size == _TILE:
        return arguments | {"strategy": "block", "block_structure": list(_TILE)}
    if block_size[1] == -1:
        return arguments | {"strategy": "tensor" if block_size == _TENSOR else "channel"}
    arguments |= {"strategy": "tensor_group" if form.format == _NVFP4 else "group", "group_size": block_size[1]}
    return arguments | ({"scale_dtype": _SCALE_DTYPES[form.format]} if form.format in _SCALE_DTYPES else {})


def _words(rows: Tensor) -> Tensor:
    """Reinterpret each row of bytes as int32 words."""
    if rows.shape[1] % 4 or rows.data_ptr() % 4 or rows.storage_offset() % 4:
        rows = F.pad(rows, (0, -rows.shape[1] % 4))
    return as_bytes(rows).view(torch.int32).view(len(rows), -1)


def _global_scale(tensor: BlockTensor) -> Tensor:
    multiplier, divisor = outer_parts(tensor._packed)
    return (divisor / multiplier).flatten()


def _input_scales(form: _Form) -> tuple[str, ...]:
    return (*_MULTIPLIERS, "input_global_scale") if form.format == _NVFP4 else _MULTIPLIERS


def _has_input_scale(name: str, form: _Form, entries: Mapping[str, Entry]) -> bool:
    """Whether the weight has a static input scale that vLLM can run it with."""
    module, scheme = module_of(name), form.scheme
    scales = [entries[key] for leaf in _input_scales(form) if (key := f"{module}.{leaf}") in entries]
    if [scale.numel for scale in scales] != [1] or f"{module}.input_zero_point" in entries:
        return False
    if form.format == _NVFP4:
        return True
    if experts_of(name):
        return form.format == _FP8 and scheme.block_size == _TENSOR
    return scheme.bits == 8 and scheme.is_symmetric and scheme.block_size[1] == -1


def _misread_in_experts(form: _Form) -> str | None:
    """What transformers does wrong when it decodes experts of this form in order to stack them."""
    if form.format == _NVFP4:
        return "transformers ignores the outer scales of NVFP4 experts and gives wrong results"
    if form.format == _MXFP8 or form.scheme.block_size == _TILE or not form.scheme.is_symmetric:
        return "transformers cannot load experts in MXFP8, in FP8 tiles or with zero points"
    return None


class CompressedTensors(Serving):
    name = NAME

    def __init__(self, source: Checkpoint, notes: Notes) -> None:
        super().__init__(source, notes)
        self._dtype = model_dtype(self.source.config)
        self._forms: dict[str, _Form] = {}  # by weight
        self._static: set[str] = set()  # the weights that keep their input scale
        self._is_dynamic = False  # whether the other FP8 weights have their inputs quantized at run time
        self._cache_strategy: str | None = None

    def objection(self, entry: Entry) -> str | None:
        layout = entry.layout
        assert layout is not None
        if len(entry.shape) != 2:
            return f"it has {len(entry.shape)} dims, and {NAME} holds matrices"
        if entry.sorted_layout is not None:
            return f"its groups are in act-order, and the loaders of {NAME} no longer read a weight_g_idx"
        if _form(layout) is None:
            return (
                f"it is {describe(layout)}, and {NAME} holds nvfp4, mxfp4, mxfp8, fp8, fp8_block and integers of 2, 3, "
                "4 or 8 bits, in their usual blocks"
            )
        if any(axis.blocks > 1 for axis in layout.outer_grid) and not is_uniform(_global_scale(entry.read())):
            return f"it has several outer scales, and {NAME} holds one"
        return None

    def dense_reason(self, name: str, entry: Entry, is_fresh: bool) -> str | None:
        assert entry.layout is not None
        reason = super().dense_reason(name, entry, is_fresh)
        if reason is None and len(entry.shape) == 2 and (form := _form(entry.layout)):
            rows, columns = form.scheme.block_size
            # vLLM accepts a partial last row of tiles, unless it fuses the weight with another.
            if is_ragged(entry.shape, (rows if fused_with(name) else 1, columns)) or not entry.numel:
                return "vLLM takes no partial groups"
        return reason

    def scheme(self, entry: Entry) -> object:
        return entry.layout and len(entry.shape) == 2 and _form(entry.layout)

    def outer_scale(self, entry: Entry) -> float | None:
        return float(_global_scale(entry.read())[0]) if entry.layout and entry.layout.has_outer else None

    def own_form(self, layout: Layout) -> Layout:
        if layout.has_outer:
            return layout._replace(has_divisor=True)
        # Loaders cast float scales to the model's dtype.
        is_cast = layout.scale_dtype in FLOATS and self._dtype in FLOATS
        return layout._replace(scale_dtype=self._dtype) if is_cast and self._dtype else layout

    def prepare(self, entries: Mapping[str, Entry]) -> None:
        forms = {name: form for name, entry in entries.items() if entry.layout and (form := _form(entry.layout))}
        self._static = {name for name, form in forms.items() if _has_input_scale(name, form, entries)}
        for group in self.groups(entries):
            if not self._static.issuperset(group.names):
                self._static.difference_update(group.names)
        self._is_dynamic = self.source.convention == block_fp8.NAME
        for name, form in forms.items():
            if name in self._static and form.format == _PACKED:
                form = form._replace(format=_INT8)
            elif name not in self._static and form.format == _FP8 and experts_of(name):
                # vLLM has no weight-only FP8 for experts, and takes inputs by token only with a scale for each row.
                self._is_dynamic = True
                if form.scheme.block_size == _TENSOR:
                    form = form._replace(scheme=form.scheme._replace(block_size=_CHANNEL))
            self._forms[name] = form
        shapes = [entry.shape for name, entry in entries.items() if leaf_of(name) in CACHE_SCALES]
        if shapes and not has_cache_zero_points(entries):
            if all(math.prod(shape) == 1 for shape in shapes):
                self._cache_strategy = "tensor"
            elif all(shape[1:] == (1, 1) for shape in shapes):
                self._cache_strategy = "attn_head"
        self._note_limits_of_transformers()

    def _note_limits_of_transformers(self) -> None:
        way_out = "so use vLLM or bt.load_model"
        experts = {n: form for n, form in self._forms.items() if experts_of(n) and n in self.structure.modules}
        for name, form in experts.items():
            if fault := _misread_in_experts(form):
                self.notes.add(f"{fault}, {way_out}", name)
        if len(set(experts.values())) > 1:
            self.notes.add(f"transformers needs one format for the experts of all layers, {way_out}")
        if self.structure.needs_plain_weights and {_NVFP4, _MXFP4, _PACKED} & {f.format for f in self._forms.values()}:
            self.notes.add("transformers loads this model only with CompressedTensorsConfig(dequantize=True)")

    def keeps(self, scale_name: str, weight: Entry | None) -> bool:
        if leaf_of(scale_name) in CACHE_SCALES:
            return self._cache_strategy is not None
        name = f"{module_of(scale_name)}.weight"
        return name in self._static and leaf_of(scale_name) in _input_scales(self._forms[name])

    def flatten(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        module, leaf = module_of(name), leaf_of(name)
        if isinstance(tensor, BlockTensor):
            return {name + suffix: part for suffix, part in self._parts(name, tensor).items()}
        if leaf in CACHE_SCALES:
            name = re.sub(r"\.[qkv]_proj(?=\.[qkv]_scale$)", "", name)
            return {name: tensor.reshape(-1) if self._cache_strategy == "tensor" else tensor}
        if leaf not in _MULTIPLIERS:
            return {name: tensor}
        if self._forms[f"{module}.weight"].format == _NVFP4:
            self.notes.add(f"{NAME} divides by an input scale, so it was inverted", name)
            return {f"{module}.input_global_scale": tensor.float().reciprocal().reshape(-1)}
        return {f"{module}.input_scale": tensor.reshape(-1)}

    def _parts(self, name: str, tensor: BlockTensor) -> dict[str, Tensor]:
        form = self._forms[name]
        codes, block_size = tensor.codes, form.scheme.block_size
        if form.format == _NVFP4:
            if not bool((outer_parts(tensor._packed)[0] == 1).all()):
                self.notes.add(f"{NAME} divides by the outer scale, so it was inverted, which can move last bits", name)
            scale = on_grid(tensor, "scale", block_size).view(E4M3)
            return {"_packed": codes, "_scale": scale, "_global_scale": _global_scale(tensor)[:1]}
        if form.format in (_MXFP4, _MXFP8):
            key, codes = ("_packed", codes) if form.format == _MXFP4 else ("", codes.view(E4M3))
            return {key: codes, "_scale": on_grid(tensor, "scale", block_size)}
        scale = float_scales(tensor, block_size)
        if self._dtype and not torch.equal(scale.to(self._dtype).to(scale.dtype), scale):
            self.notes.add("loaders may round these scales to the model's dtype", name)
        if form.format != _PACKED:
            return {
                "": codes.view(E4M3 if form.format == _FP8 else torch.int8),
                "_scale": scale.squeeze(0) if block_size == _TENSOR else scale,
            }
        element = tensor.format._element
        if element.bits < 4:
            self.notes.add(f"transformers loads weights of {element.bits} bits, but vLLM may not", name)
        parts = {
            "_packed": _words(codes ^ element.flip if element.flip else codes),
            "_scale": scale,
            "_shape": torch.tensor(tensor.shape, dtype=torch.int64, device=codes.device),
        }
        if not form.scheme.is_symmetric:
            zero_points = on_grid(tensor, "zero_point", block_size).view(torch.uint8) + element.bias
            if int(zero_points.max()) >> element.bits:
                raise refusal(name, NAME, f"its zero points do not fit in {element.bits} bits")
            parts["_zero_point"] = _words(bits.pack(zero_points.t(), element.bits)).t()
        return parts

    def _inputs(self, form: _Form, is_static: bool) -> dict[str, Any] | None:
        if is_static and form.format == _NVFP4:
            return _arguments(form) | {"dynamic": "local"}
        if is_static:
            return _STATIC | {"type": form.scheme.type}
        if form.format != _FP8 or not self._is_dynamic:
            return None
        is_tiled = form.scheme.block_size == _TILE
        return _STATIC | {"dynamic": True} | ({"strategy": "group", "group_size": _TILE[1]} if is_tiled else _BY_TOKEN)

    def settings(self, entries: Mapping[str, Entry]) -> dict[str, Any] | None:
        weights = defaultdict(list)
        # transformers decodes all experts by the first group.
        for name in sorted(self._forms, key=lambda name: experts_of(name) is None):
            weights[self._forms[name], name in self._static].append(name)
        groups = {
            f"group_{index}": {
                # Some releases of vLLM match a class name before the names of fused layers, so "Linear" would override
                # another group's names.
                "targets": ["Linear"] if len(weights) == 1 else self.module_names(names),
                "format": form.format,
                "weights": _arguments(form),
                "input_activations": self._inputs(form, is_static),
                "output_activations": None,
            }
            for index, ((form, is_static), names) in enumerate(weights.items())
        }
        if not groups and self._cache_strategy is None:
            return None
        formats = {form.format for form in self._forms.values()} or {"dense"}
        every_expert = [rf"re:{re.escape(stack)}\.\d+\." for stack in self.dense_stacks(entries)]
        return {
            "quant_method": NAME,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": self.dense_modules(entries) + every_expert,
            "kv_cache_scheme": self._cache_strategy and _STATIC | {"strategy": self._cache_strategy},
        }
