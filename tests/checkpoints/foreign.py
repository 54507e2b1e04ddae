"""Small checkpoints written by each convention's own library, with that library's float32 values of the weights."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from ..tiny_models import save_tiny_model, tiny_model

PROJECTIONS = tuple(f"{name}_proj.weight" for name in ("q", "k", "v", "o", "gate", "up", "down"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def _dense(folder, kind="wide", **options):
    save_tiny_model(folder, kind, **options)
    return load_file(folder / "model.safetensors")


def _replace_weights(folder, tensors, metadata=None):
    (folder / "model.safetensors").unlink()
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", metadata)


def compressed_tensors(folder, preset, kind="wide"):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    save_tiny_model(folder, kind)
    model, scheme = tiny_model(kind, dtype=torch.bfloat16), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    args = scheme.weights
    for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        weight, (rows, columns) = module.weight.data, (1, 1, *module.weight_scale.shape)[-2:]
        blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        outer = None
        if hasattr(module, "weight_global_scale"):
            outer = generate_gparam(weight.min().float(), weight.max().float())
            module.weight_global_scale.data.copy_(outer)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, outer)
        module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
        for name in ("input_global_scale", "input_scale"):
            if hasattr(module, name):
                getattr(module, name).data.fill_(3.0)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _replace_weights(folder, model.state_dict())
    edit_config(folder, dtype="bfloat16")
    compressor.update_config(folder)
    return read_compressed_tensors(folder)


def read_compressed_tensors(folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, dequantize

    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    tensors, values = load_file(folder / "model.safetensors"), {}
    for module in (name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")):
        assert module not in config.ignore
        (scheme,) = (each for each in config.config_groups.values() if {module, "Linear"} & set(each.targets))
        state = {
            name.removeprefix(f"{module}."): each for name, each in tensors.items() if name.startswith(f"{module}.")
        }
        scale = state["weight_scale"]
        state["weight_scale"] = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
        if scheme.weights.type == "float" and scheme.weights.num_bits == 4:  # decompress would give bfloat16
            packed = state["weight_packed"]
            codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
            outer = state.get("weight_global_scale")
            value = dequantize(
                codes, state["weight_scale"], args=scheme.weights, dtype=torch.float32, global_scale=outer
            )
        else:
            state["weight_scale"] = scale if scale.dtype == torch.uint8 else state["weight_scale"]
            name = getattr(scheme.format, "value", scheme.format)
            value = BaseCompressor.get_value_from_registry(name).decompress(state, scheme)["weight"]
        values[f"{module}.weight"] = value.float()
    return values


def torchao(folder, element, is_swizzled=False):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor

    def quantize(weight):
        if element == "nvfp4":
            outer = weight.abs().max() / 2688
            return NVFP4Tensor.to_nvfp4(weight, 16, outer, torch.tensor(0.5), is_swizzled_scales=is_swizzled)
        if element == "float8":
            return Float8Tensor.from_hp(weight)
        return MXTensor.to_mx(weight, element, 32, is_swizzled_scales=is_swizzled)

    tensors = _dense(folder, "qwen2")
    quantized = {name: quantize(weight) for name, weight in tensors.items() if name.endswith(PROJECTIONS)}
    _replace_weights(folder, *flatten_tensor_state_dict(tensors | quantized))
    edit_config(folder, quantization_config={"quant_method": "torchao", "quant_type": {}})
    return {name: each.dequantize(torch.float32) for name, each in quantized.items()}


def modelopt(folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    save_tiny_model(folder, "wide")
    model = tiny_model("wide", dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in (name for name in tensors if f"{name}_scale_2" in tensors):
        shape = torch.Size([len(tensors[name]), 2 * tensors[name].shape[1]])
        values[name] = NVFP4QTensor(shape, torch.float32, tensors[name]).dequantize(
            scale=tensors[f"{name}_scale"], double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16}
        )
    return values


def gpt_oss(folder):
    """Its own writer needs a GPU, so the codes are torchao's."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, values = _dense(folder, "wide_oss"), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        mx = MXTensor.to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        blocks, scales = mx.qdata.unflatten(-1, (-1, 16)), mx.scale.view(torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    _replace_weights(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return values


def block_fp8(folder, kind="qwen3_moe"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config, tensors = FineGrainedFP8Config(), _dense(folder, kind)
    for name in [name for name in tensors if name.endswith(PROJECTIONS)]:
        rows, columns = tensors[name].shape
        padded = F.pad(tensors[name], (0, -columns % 128, 0, -rows % 128))
        tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert({name: [padded]})
        tensors[name] = tensors[name][:rows, :columns]
    _replace_weights(folder, tensors)
    edit_config(folder, quantization_config=config.to_dict())
    return read_block_fp8(folder)


def read_block_fp8(folder):
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    tensors = load_file(folder / "model.safetensors")
    names = [name for name in tensors if f"{name}_scale_inv" in tensors]
    decoded = FP8BlockDequantizer(
        targets=[name.removesuffix(".weight") for name in names], dtype=torch.float32
    ).process(tensors)
    return {name: decoded[name] for name in names}


def mlx(folder, mode, bits, group_size, kind="wide"):
    mx = pytest.importorskip("mlx.core", reason="needs MLX, which runs on Linux and on Apple silicon")

    tensors, values, dense = {}, {}, _dense(folder, kind)
    for name in [name for name in dense if ".experts.0." in name]:
        experts = [
            dense.pop(name.replace(".0.", ".{}.").replace("layers.{}", "layers.0").format(index)) for index in range(3)
        ]
        dense[name.replace("experts.0", "switch_mlp")] = torch.stack(experts)
    settings = {"group_size": group_size, "bits": bits, "mode": mode}
    overrides = {"model.embed_tokens": {"group_size": 32, "bits": 8}}
    for name, weight in dense.items():
        module, weight = name.removesuffix(".weight"), mx.array(weight.numpy()).astype(mx.bfloat16)
        if not (name.endswith(PROJECTIONS) or module in overrides):
            tensors[name] = weight
            continue
        codes, *parts = mx.quantize(weight, **overrides.get(module, settings))
        tensors |= dict(zip((name, f"{module}.scales", f"{module}.biases"), (codes, *parts), strict=False))
        parts = [part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in parts]
        decoded = mx.dequantize(codes, *parts, **overrides.get(module, settings), dtype=mx.float32)
        values[name] = torch.tensor(decoded.tolist())
    (folder / "model.safetensors").unlink()
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    edit_config(folder, quantization=settings | overrides, quantization_config=settings | overrides, dtype="bfloat16")
    return values
