"""Writing compressed-tensors that vLLM and transformers run as they are."""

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
from ..entries import CACHE_SCALES, Entry, leaf_of, module_of
from ..errors import refusal
from ..safetensors.settings import model_dtype
from ..safetensors.stored import E4M3, FLOATS, as_bytes
from ..target import (
    LinearOnly,
    dense_modules,
    describe,
    first_fitting,
    float_scales,
    is_fused,
    is_ragged,
    is_uniform,
    on_grid,
    outer_parts,
)
from .compressed_tensors import NAME, Scheme

_NVFP4, _MXFP4, _MXFP8 = "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"
_FP8, _PACKED, _INT8 = "float-quantized", "pack-quantized", "int-quantized"
_SCALE_DTYPES = {_NVFP4: "torch.float8_e4m3fn", _MXFP4: "torch.uint8", _MXFP8: "torch.uint8"}
_STATIC = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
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


class CompressedTensors(LinearOnly):
    name = NAME

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._dtype = model_dtype(self.source.config)
        self._forms: dict[str, _Form] = {}  # by module
        self._with_input_scale: set[str] = set()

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
            if is_ragged(entry.shape, (rows if is_fused(name) else 1, columns)) or not entry.numel:
                return "vLLM takes no partial groups"
        return reason

    def scheme(self, entry: Entry) -> object:
        if entry.layout is None:
            return None
        return _form(entry.layout), entry.layout.has_outer and float(_global_scale(entry.read())[0])

    def own_form(self, layout: Layout) -> Layout:
        if layout.has_outer:
            return layout._replace(has_divisor=True)
        # Loaders cast float scales to the model's dtype.
        is_cast = layout.scale_dtype in FLOATS and self._dtype in FLOATS
        return layout._replace(scale_dtype=self._dtype) if is_cast and self._dtype else layout

    def keeps(self, scale_name: str, weight: Entry | None) -> bool:
        leaf = leaf_of(scale_name)
        if leaf in CACHE_SCALES:
            return True
        form = _form(weight.layout) if weight and weight.layout else None
        is_int8 = form is not None and form.scheme[:2] == ("int", 8) and form.scheme.is_symmetric
        is_static = form is not None and (form.format == _FP8 or is_int8) and form.scheme.block_size[1] == -1
        has_zero_point = f"{module_of(scale_name)}.input_zero_point" in self.source.entries
        if form is None or has_zero_point or not (form.format == _NVFP4 or (is_static and leaf == "input_scale")):
            return False
        self._with_input_scale.add(module_of(scale_name))
        self._forms[module_of(scale_name)] = form
        return True

    def flatten(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        module, leaf = module_of(name), leaf_of(name)
        if isinstance(tensor, BlockTensor):
            return {name + suffix: part for suffix, part in self._parts(name, tensor).items()}
        if leaf in CACHE_SCALES:
            return {re.sub(r"\.[kv]_proj(?=\.[kv]_scale$)", "", name): tensor.reshape(-1)}
        if leaf == "input_scale" and self._forms[module].format == _NVFP4:
            self.notes.add(f"{NAME} divides by an input scale, so it was inverted", name)
            return {f"{module}.input_global_scale": tensor.float().reciprocal().reshape(-1)}
        return {name: tensor.reshape(-1) if leaf == "input_scale" else tensor}

    def _parts(self, name: str, tensor: BlockTensor) -> dict[str, Tensor]:
        form = _form(tensor._layout)
        assert form is not None
        if form.format == _PACKED and module_of(name) in self._with_input_scale:
            form = form._replace(format=_INT8)
        self._forms[module_of(name)] = form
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

    def settings(self, entries: Mapping[str, Entry]) -> dict[str, Any] | None:
        modules = defaultdict(list)
        for module, form in self._forms.items():
            modules[form, module in self._with_input_scale].append(module)
        groups: dict[str, Any] = {}
        for (form, has_input_scale), targets in modules.items():
            inputs = _STATIC | {"type": form.scheme.type}
            if form.format == _NVFP4:
                inputs = _arguments(form) | {"dynamic": "local"}
            groups[f"group_{len(groups)}"] = {
                # vLLM matches a class name before the names of fused layers, so "Linear" would override another group's
                # names.
                "targets": ["Linear"] if len(modules) == 1 else targets,
                "format": form.format,
                "weights": _arguments(form),
                "input_activations": inputs if has_input_scale else None,
                "output_activations": None,
            }
        if not groups:
            return None
        names = {form.format for form in self._forms.values()}
        return {
            "quant_method": NAME,
            "format": names.pop() if len(names) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": dense_modules(entries),
            "kv_cache_scheme": _STATIC if any(leaf_of(name) in CACHE_SCALES for name in entries) else None,
        }
