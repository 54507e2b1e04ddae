"""Small GPTQ, AWQ and bitsandbytes checkpoints with random codes, and the values that they hold.

The libraries that write these are too heavy for the dev extra, so the packing is done here, in another way than the
readers undo it. Slow tests compare it with that of GPTQModel, auto-round and bitsandbytes if they are installed.
"""

import json
import math

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ..tiny_models import save_tiny_model
from .foreign import PROJECTIONS, edit_config

CONV1D = ("c_attn.weight", "c_proj.weight", "c_fc.weight")

NF4 = [
    *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334),
    *(-0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
]
FP4 = [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


def words(rows, bits, dtype=torch.int32):
    """Each row as one number, with its first code in the lowest bits, cut into words."""
    size = -(-rows.shape[1] * bits // (8 * dtype.itemsize)) * dtype.itemsize
    digits = [f"{code:0{bits}b}" for code in range(1 << bits)]
    numbers = (int("".join(map(digits.__getitem__, reversed(row))), 2) for row in rows.tolist())
    data = bytearray().join(number.to_bytes(size, "little") for number in numbers)
    return torch.frombuffer(data, dtype=dtype).view(len(rows), -1)


class Layer:
    """The integers of one weight of shape [out, in]. Layers with one `seed` have the same act-order."""

    def __init__(self, shape, bits=4, group_size=32, sym=True, desc_act=False, seed=0):
        (rows, columns), self.bits = shape, bits
        self.g_idx = torch.arange(columns) // (columns if group_size == -1 else group_size)
        if desc_act:
            self.g_idx = self.g_idx[np.random.default_rng(seed).permutation(columns)]
        groups = (rows, int(self.g_idx.max()) + 1)
        self.codes = torch.randint(1 << bits, shape)
        self.zeros = torch.full(groups, 1 << (bits - 1)) if sym else torch.randint(1 << bits, groups)
        self.scales = ((torch.rand(groups) + 1) / (4 << bits)).half()

    @property
    def values(self):
        return self.scales.float()[:, self.g_idx] * (self.codes - self.zeros[:, self.g_idx])

    def gptq(self, version=1, dtype=torch.int32):
        if version == 1 and 8 % self.bits == 0:  # GPTQModel subtracts from whole words
            zeros = words(self.zeros.T, self.bits, dtype) - words(torch.ones_like(self.zeros.T), self.bits, dtype)
        else:
            zeros = words((self.zeros.T - int(version == 1)) % (1 << self.bits), self.bits, dtype)
        codes = words(self.codes, self.bits, dtype).T
        return {"qweight": codes, "qzeros": zeros, "scales": self.scales.T, "g_idx": self.g_idx.int()}

    def awq(self):
        def pack(integers):
            return words(integers.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

        return {"qweight": pack(self.codes), "qzeros": pack(self.zeros), "scales": self.scales.T}


def four_bits(shape, kind="nf4", block=64, is_nested=False, storage=torch.uint8, dtype="float32"):
    """The tensors of one module of bitsandbytes, and its float32 values."""
    count, table = math.prod(shape), torch.tensor(NF4 if kind == "nf4" else FP4)
    codes, blocks = torch.randint(16, (count + count % 2,)), -(-count // block)
    state = {"quant_type": kind, "blocksize": block, "dtype": dtype, "shape": list(shape)}
    parts = {"absmax": (absmax := torch.rand(blocks) / 2), "quant_map": table}
    if is_nested:
        small, levels, outer = torch.randint(256, (blocks,)), torch.rand(256) * 2 - 1, torch.rand(-(-blocks // 256)) / 4
        parts |= {"absmax": small.byte(), "nested_absmax": outer, "nested_quant_map": levels}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": float(torch.tensor(0.3))}
        absmax = levels[small] * outer[torch.arange(blocks) // 256] + torch.tensor(0.3)
    parts[f"quant_state.bitsandbytes__{kind}"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    tensors = {"weight": (16 * codes[0::2] + codes[1::2]).byte().view(storage)[:, None]}
    values = table[codes[:count]] * absmax[torch.arange(count) // block]
    return tensors | {f"weight.{name}": each for name, each in parts.items()}, values.view(shape)


def eight_bits(shape):
    codes, absmax = torch.randint(-127, 128, shape).char(), torch.rand(shape[0]) / 2
    tensors = {"weight": codes, "SCB": absmax, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, codes * absmax[:, None] * (1 / 127)


def write(folder, modules, settings, dense=None):
    """`modules` has the tensors of each module, by its name."""
    tensors = {f"{module}.{name}": each for module, own in modules.items() for name, each in own.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    everything = tensors | (dense or {})
    save_file({name: each.contiguous().clone() for name, each in everything.items()}, folder / "model.safetensors")
    if settings is not None:
        edit_config(folder, quantization_config=settings)


def model(folder, method="gptq", kind="wide", **scheme):
    """Returns the float32 values of the quantized weights."""
    save_tiny_model(folder, kind)
    dense, modules, values, seeds = load_file(folder / "model.safetensors"), {}, {}, {}
    for name in [name for name in dense if name.endswith((*PROJECTIONS, *CONV1D))]:
        module, weight, is_conv1d = name.removesuffix(".weight"), dense.pop(name), name.endswith(CONV1D)
        # Layers that have the same input have the same Hessian, and so the same order.
        seed = seeds.setdefault((module.rpartition(".")[0], module.endswith(("o_proj", "down_proj"))), len(seeds))
        layer = Layer((weight.T if is_conv1d else weight).shape, **scheme, seed=seed)
        modules[module], values[name] = getattr(layer, method)(), layer.values.T if is_conv1d else layer.values
    write(folder, modules, {"quant_method": method, "bits": 4, "group_size": 32, "sym": True} | scheme, dense)
    return values
