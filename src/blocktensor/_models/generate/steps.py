"""The steps of a `Program` that stand for a model's modules: norms, linear layers, MLPs and mixtures of experts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from ..._formats import Format
from ..._kernels.program import Gate, Program, can_quantize
from ..._ops.quantization import quantize
from ..._packed import Packed
from ..._tensor import BlockTensor
from ..._tensor.layouts import layout_for
from ..quantize.activations import rounder_of
from .joining import runs_of

_SILU, _GELU = Gate(), Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_GATES = {nn.SiLU: _SILU, activations.SiLUActivation: _SILU, activations.GELUTanh: _GELU}


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    input_format: Format | None


def _input_format(module: nn.Module) -> Format | None:
    return rounder.format if (rounder := rounder_of(module)) else None


def _linears(*layers: nn.Linear) -> list[_Linear]:
    return [_Linear(*run, _input_format(layer)) for layer, run in runs_of(*layers)]


class Steps:
    """Appends steps to programs. All layers share the buffers, so a result lasts until the next one of its name."""

    def __init__(self, model: Any, instruction_set: str, rows: int) -> None:
        self._instruction_set, self._rows, self._model_dtype = instruction_set, rows, model.dtype
        # The dtype of a matmul's input and output selects its kernel. Quantizing the input makes that moot.
        self.dtype = torch.float32 if any(map(rounder_of, model.modules())) else model.dtype
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}
        self._quantized: dict[tuple[Format, int], Packed | None] = {}
        self.prefers_torch = False  # whether linear layers are steps in Python even if they need not be

    def program(self) -> Program:
        return Program(self._instruction_set, self._rows)

    def buffer(self, name: str, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        if (key := (name, columns, dtype or self.dtype)) not in self._buffers:
            self._buffers[key] = torch.empty(self._rows, columns, dtype=key[2], device="cpu")
        return self._buffers[key]

    def _quantized_buffer(self, fmt: Format, columns: int) -> Packed | None:
        if (fmt, columns) not in self._quantized:
            layout = layout_for("Generator", fmt, (self._rows, columns), None)
            self._quantized[fmt, columns] = Packed.empty(layout, torch.device("cpu")) if can_quantize(layout) else None
        return self._quantized[fmt, columns]

    def embed(self, program: Program, module: Any, ids: Tensor, out: Tensor) -> None:
        weight = module.weight
        if type(weight) is not BlockTensor or weight._layout.dim == 0 or module.max_norm is not None:
            return program.call(lambda rows: out[rows].copy_(module(ids[rows])))
        program.gather(weight._packed, ids, out)
        if hasattr(module, "embed_scale"):  # Gemma's, which the model rounds to its dtype
            program.add(out, out, out, float(module.embed_scale.to(weight.dtype)) - 1)

    def norm(self, program: Program, module: Any, x: Tensor, out: Tensor) -> Tensor:
        if hasattr(module, "variance_epsilon"):
            program.norm(x, module.weight, module.variance_epsilon, out)
        else:  # Gemma's
            program.norm(x, module.weight.float() + 1, module.eps, out)
        return out

    def linear(self, program: Program, layers: Sequence[nn.Linear], x: Tensor, out: str | Tensor) -> Tensor:
        """The outputs of layers that share an input, side by side. `out` may be the name of a buffer."""
        return self._products(program, _linears(*layers), x, out, self.prefers_torch)

    def _products(
        self, program: Program, linears: Sequence[_Linear], x: Tensor, out: str | Tensor, in_torch: bool
    ) -> Tensor:
        sizes = [len(each.weight) for each in linears]
        out = self.buffer(out, sum(sizes)) if isinstance(out, str) else out
        is_quantized = set()
        for linear, share in zip(linears, out.split(sizes, 1), strict=True):
            weight, bias, fmt = linear
            quantized = self._quantized_buffer(fmt, x.shape[1]) if fmt else None
            if in_torch or type(weight) is not BlockTensor or (fmt and not quantized):
                self._product_in_torch(program, linear, x, share)
                continue
            if quantized and fmt not in is_quantized:
                program.quantize(x, quantized)
                is_quantized.add(fmt)
            program.linear(x, quantized, weight._packed, bias, share)
        return out

    @staticmethod
    def _product_in_torch(program: Program, linear: _Linear, x: Tensor, out: Tensor) -> None:
        weight, bias, fmt = linear

        def multiply(rows: slice) -> None:
            values = x[rows].to(weight.dtype)
            out[rows] = F.linear(quantize(values, fmt) if fmt else values, weight, bias)

        program.call(multiply)

    def add_mlp(self, program: Program, mlp: Any, x: Tensor, norm: Any, residual: Tensor) -> None:
        """`residual += norm(mlp(x))`, where there need be no norm."""
        if hasattr(mlp, "experts"):
            return self._add_mixture(program, mlp, x, residual)
        is_fused = hasattr(mlp, "gate_up_proj")
        wide = self.linear(program, [mlp.gate_up_proj] if is_fused else [mlp.gate_proj, mlp.up_proj], x, "wide")
        inner = self._gated(program, mlp.activation_fn if is_fused else mlp.act_fn, *wide.chunk(2, 1))
        self.add(program, self.linear(program, [mlp.down_proj], inner, "branch"), norm, residual)

    def add(self, program: Program, branch: Tensor, norm: Any, residual: Tensor) -> None:
        program.add(residual, branch if norm is None else self.norm(program, norm, branch, branch), residual)

    def _gated(self, program: Program, activation: nn.Module | Gate, gate: Tensor, up: Tensor) -> Tensor:
        out = gate if gate.stride(1) == 1 else self.buffer("inner", gate.shape[1])
        if isinstance(activation, Gate):
            program.gate(gate, up, activation, out)
        elif type(activation) in _GATES:
            program.gate(gate, up, _GATES[type(activation)], out)
        else:
            program.call(lambda rows: torch.mul(activation(gate[rows]), up[rows], out=out[rows]))
        return out

    def _expert(self, experts: Any, index: int, x: Tensor, out: Tensor) -> Program:
        is_gpt_oss = hasattr(experts, "gate_up_proj_bias")

        def linear(name: str) -> list[_Linear]:
            weight, bias = getattr(experts, name)[index], getattr(experts, f"{name}_bias", None)
            weight, bias = (weight.t(), bias[index]) if bias is not None else (weight, None)
            return [_Linear(weight, bias, _input_format(experts))]

        program = self.program()
        wide = self._products(program, linear("gate_up_proj"), x, "wide", in_torch=False)
        if is_gpt_oss:
            inner = self._gated(program, Gate(experts.alpha, 0, 1, experts.limit), wide[:, ::2], wide[:, 1::2])
        else:
            inner = self._gated(program, experts.act_fn, *wide.chunk(2, 1))
        self._products(program, linear("down_proj"), inner, out, in_torch=False)
        return program

    def _add_mixture(self, program: Program, mlp: Any, x: Tensor, residual: Tensor) -> None:
        router, dtype = mlp.router if hasattr(mlp, "router") else mlp.gate, self._model_dtype
        gathered, results = self.buffer("gathered", x.shape[1]), self.buffer("branch", x.shape[1])
        experts = [self._expert(mlp.experts, index, gathered, results) for index in range(router.num_experts)]
        if not all(expert.is_native for expert in experts):

            def mix(rows: slice) -> None:
                result = mlp(x[None, rows].to(dtype))
                residual[rows] += (result[0] if isinstance(result, tuple) else result)[0]

            return program.call(mix)
        # Rounding the router's logits to 16 bits would make ties between experts.
        bias = getattr(router, "bias", None)
        scoring = _Linear(router.weight.float(), None if bias is None else bias.float(), None)
        logits = self._products(program, [scoring], x, self.buffer("logits", len(experts), torch.float32), False)
        among_chosen = getattr(router, "norm_topk_prob", True)
        program.experts(x, logits, router.top_k, among_chosen, experts, gathered, results, residual)
