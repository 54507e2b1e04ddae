"""The forward pass of the Llama-like families for one sequence, as programs that the C++ extension runs.

`scope.suits` says for which models the result is that of transformers. The residual stream and attention are in
float32, whatever the model's dtype.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._formats import dtype_name
from ..._kernels import cpu
from ..._kernels.program import Program
from ..cache.store import Store
from ..hf.cache import KVCache
from ..hf.defaults import standard_defaults
from .runner import Runner
from .scope import window_of
from .steps import Steps


class _Angles:
    """RoPE's cosines and sines for the rows of a run. The model's own module computes them, well ahead of their use."""

    def __init__(self, rotary: Any, kind: str | None, rows: int, short_length: int | None) -> None:
        self._rotary, self._kind, self._short_length = rotary, kind, short_length
        self._start, self._is_long, self._rows = 0, False, rows
        self._table = self._computed(0, False)
        self.buffer = torch.empty(rows, self._table.shape[1], dtype=torch.float32, device="cpu")
        self._array = self.buffer.numpy()

    @standard_defaults()
    def _computed(self, start: int, is_long: bool) -> np.ndarray:
        positions = torch.arange(start, start + self._rows + 1, dtype=torch.int64, device="cpu")
        if self._short_length is not None:  # LongRoPE goes by the largest position
            positions[-1] = self._short_length
            positions = positions if is_long else positions.clamp(max=self._short_length - 1)
        like = torch.empty(0, dtype=torch.float32, device="cpu")  # gives the angles their dtype and device
        both = self._rotary(like, positions[None], *([self._kind] if self._kind else []))
        count = len(getattr(self._rotary, f"{self._kind}_inv_freq" if self._kind else "inv_freq"))
        return torch.cat([each[0, :-1, :count] for each in both], 1).numpy()

    def move_to(self, start: int, count: int, is_long: bool) -> None:
        if not self._start <= start <= self._start + self._rows - count or is_long != self._is_long:
            self._table, self._start, self._is_long = self._computed(start, is_long), start, is_long
        self._array[:count] = self._table[start - self._start : start - self._start + count]


class Decoder(Runner):
    """`_body` runs all layers up to the last attention. Only tokens whose logits are wanted need `_tail`, the rest."""

    def __init__(self, model: Any, instruction_set: str, cache: str | None) -> None:
        super().__init__(model)
        self._model, config, layers = model, model.config, model.model.layers
        self._instruction_set, self._rows = instruction_set, self.chunk
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._stores = KVCache(config, cache or dtype_name(model.dtype))._stores()
        for layer, store in zip(layers, self._stores, strict=True):
            size = layer.self_attn.head_dim
            store.allocate(1, config.num_key_value_heads, size, size, model.dtype, "cpu")
        rotary = model.model.rotary_emb
        # Gemma 3 has other angles for layers with a sliding window.
        self._kinds = config.layer_types if isinstance(rotary.rope_type, dict) else [None] * len(layers)
        self._angles = {kind: _Angles(rotary, kind, self._rows, self.short_length) for kind in set(self._kinds)}
        self._ids = np.zeros(self._rows, np.int64)
        self._build()

    @property
    def _attention_softcap(self) -> float | None:
        config = self._model.config  # Gemma 3 has the setting too, and ignores it
        return config.attn_logit_softcapping if config.model_type == "gemma2" else None

    def _build(self) -> None:
        model = self._model
        steps = self._steps = Steps(model, self._instruction_set, self._rows)
        self._residual = steps.buffer("residual", model.config.hidden_size, torch.float32)
        self._normed = steps.buffer("normed", model.config.hidden_size)
        self._body, self._tail, self._head = steps.program(), steps.program(), steps.program()
        self._add_layers(self._body, self._tail)
        steps.norm(self._tail, model.model.norm, self._residual, self._normed)
        # The head runs on one row at a time, so all rows share their memory.
        self._logits = torch.empty(1, len(model.lm_head.weight), dtype=torch.float32, device="cpu")
        steps.linear(self._head, [model.lm_head], self._normed, self._logits.expand(self._rows, -1))
        self._large_body = self._body
        if steps.dtype == torch.bfloat16 and self._rows >= cpu.TILE_ROWS:  # torch has the kernels for matrix units
            steps.prefers_torch, self._large_body = True, steps.program()
            self._add_layers(self._large_body, steps.program())

    def _add_layers(self, body: Program, tail: Program) -> None:
        steps, residual, normed, layers = self._steps, self._residual, self._normed, self._model.model.layers
        steps.embed(body, self._model.model.embed_tokens, torch.from_numpy(self._ids), residual)
        for layer, store, kind in zip(layers, self._stores, self._kinds, strict=True):
            steps.norm(body, layer.input_layernorm, residual, normed)
            mixed = self._add_attention(body, layer.self_attn, store, self._angles[kind])
            program = tail if layer is layers[-1] else body
            # Gemma also norms the result of each branch, and gives the usual name to another norm.
            if hasattr(layer, "pre_feedforward_layernorm"):
                after_attention, before_mlp = layer.post_attention_layernorm, layer.pre_feedforward_layernorm
            else:
                after_attention, before_mlp = None, layer.post_attention_layernorm
            steps.add(
                program, steps.linear(program, [layer.self_attn.o_proj], mixed, "branch"), after_attention, residual
            )
            steps.norm(program, before_mlp, residual, normed)
            steps.add_mlp(program, layer.mlp, normed, getattr(layer, "post_feedforward_layernorm", None), residual)

    def _add_attention(self, program: Program, attention: Any, store: Store, angles: _Angles) -> Tensor:
        steps, config, size = self._steps, self._model.config, attention.head_dim
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        names = ["qkv_proj"] if hasattr(attention, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        states = steps.linear(program, [getattr(attention, name) for name in names], self._normed, "states")
        sizes = [heads * size, groups * size, groups * size]
        if hasattr(attention, "q_norm"):
            for norm, part in zip((attention.q_norm, attention.k_norm), states.split(sizes, 1), strict=False):
                steps.norm(program, norm, part, part)
        turned, mixed = (
            steps.buffer("states", sum(sizes), torch.float32),
            steps.buffer("mixed", sizes[0], torch.float32),
        )
        program.rotate(states, angles.buffer, heads + groups, size, turned)
        scoring = attention.scaling, self._attention_softcap, window_of(attention), getattr(attention, "sinks", None)
        program.attend(store.native, turned.split(sizes, 1), mixed, heads, *scoring)
        if steps.dtype == torch.float32:
            return mixed
        program.add(mixed, None, converted := steps.buffer("mixed", sizes[0]))
        return converted

    def follow_weights(self) -> None:
        if any(program.has_moved() for program in (self._body, self._tail, self._head)):
            self._build()

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._stores)

    def _clear(self) -> None:
        for store in self._stores:
            store.reset()

    def _crop(self, count: int) -> bool:
        if can_crop := all(store.can_crop(count) for store in self._stores):
            for store in self._stores:
                store.crop(count)
        return can_crop

    def _forward(self, tokens: Sequence[int], end: int, wanted: int) -> Tensor | None:
        model, start, count = self._model, self.length, end - self.length
        self._ids[:count] = tokens[start:end]
        for angles in self._angles.values():
            angles.move_to(start, count, self.is_long)
        for store in self._stores:
            store.extend(count)
        (self._body if count < cpu.TILE_ROWS else self._large_body).run(0, count, start)
        if not wanted:
            return None
        self._tail.run(count - wanted, wanted, end - wanted)
        if wanted == 1:
            self._head.run(count - 1, 1, end - 1)
        logits = self._logits if wanted == 1 else model.lm_head(self._normed[:count].to(model.dtype)).float()
        return logits if self._softcap is None else logits.div_(self._softcap).tanh_().mul_(self._softcap)
