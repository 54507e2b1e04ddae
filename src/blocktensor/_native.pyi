import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

_Buffer: TypeAlias = Any  # a DLPack capsule
_Grid: TypeAlias = Sequence[tuple[int, int, int]]
_Scoring: TypeAlias = tuple[Any, ...]  # the fields of `Scoring`, with 0 for no softcap and no window

class Number(enum.Enum):
    float32 = ...
    bfloat16 = ...
    float16 = ...
    e8m0 = ...
    e4m3 = ...
    exponent = ...
    int8 = ...
    uint8 = ...
    low_nibble = ...

class Rule(enum.Enum):
    power_of_two = ...
    two_level = ...
    absmax = ...
    symmetric = ...
    asymmetric = ...
    offset = ...
    ggml_absmax = ...
    ggml_signed = ...
    max_exponent = ...
    ggml_offset = ...
    fit = ...
    fit_offset = ...
    cover = ...

class Element:
    def __init__(
        self,
        kind: str,
        bits: int,
        exponent_bits: int,
        bias: int,
        flip: int,
        unit: float,
        has_nan_code: bool,
        values: Sequence[float],
        /,
    ) -> None: ...

class Operand:
    def __init__(
        self, element: Element, scale_type: Number, grid: _Grid, outer_grid: _Grid, start: int, *buffers: _Buffer
    ) -> None: ...

class Plan:
    def __init__(self, operand: Operand, buffers: Sequence[int], addresses: Sequence[int], /) -> None: ...
    def bind(self, addresses: Sequence[int], /) -> Operand: ...

class CacheLayer:
    def bind(
        self,
        quantized_keys: Operand | None,
        keys: _Buffer | None,
        quantized_values: Operand | None,
        values: _Buffer | None,
        rotation: tuple[Any, ...] | None,
        origin: int,
        owner: object,
    ) -> None: ...
    def set_rule(
        self, is_keys: bool, rule: Rule, constant: int, moves: Sequence[tuple[float, float, bool, float]], /
    ) -> None: ...

class Kernels:
    def __init__(self, instruction_set: str, parallel_for: int, /) -> None: ...
    def amax(self, values: _Buffer, threads: int, /) -> float: ...
    def quantize(
        self,
        values: _Buffer,
        out: Operand,
        rule: Rule,
        constant: int,
        moves: Sequence[tuple[float, float, bool, float]],
        importance: _Buffer | None,
        noise: tuple[int, int, Sequence[int]] | None,
        threads: int,
        /,
    ) -> None: ...
    def dequantize(self, operand: Operand, out: _Buffer, threads: int, /) -> None: ...
    def adamw(
        self,
        tensors: Sequence[tuple[Number, int, int, int, int, int, Sequence[int]]],
        factors: Sequence[float],
        bits: int,
        measures: bool,
        threads: int,
        /,
    ) -> None: ...
    def copy_codes(self, source: Operand, out: Operand, threads: int, /) -> None: ...
    def take_columns(self, part: _Buffer, index: _Buffer, out: _Buffer, threads: int, /) -> None: ...
    def write_tiles(self, rows: _Buffer, tiles: _Buffer, threads: int, /) -> None: ...
    def move_records(
        self, records: _Buffer, scales: _Buffer, codes: _Buffer, half: int, to_records: bool, threads: int, /
    ) -> None: ...
    def move_bits(
        self,
        records: _Buffer,
        stream: _Buffer,
        bits: int,
        runs: Sequence[Sequence[int]],
        to_records: bool,
        threads: int,
        /,
    ) -> None: ...
    def gather(self, operand: Operand, index: _Buffer, out: _Buffer, threads: int, /) -> None: ...
    def matmul(
        self,
        x: _Buffer,
        weight: Operand,
        transposed: bool,
        out: _Buffer,
        bias: _Buffer | None,
        alpha: float,
        beta: float,
        threads: int,
    ) -> None: ...
    def matmul_quantized(
        self,
        x: Operand,
        weight: Operand,
        transposed: bool,
        out: _Buffer,
        bias: _Buffer | None,
        alpha: float,
        beta: float,
        threads: int,
    ) -> None: ...
    def attention(
        self,
        query: _Buffer,
        quantized_keys: Operand | None,
        keys: _Buffer | None,
        quantized_values: Operand | None,
        values: _Buffer | None,
        out: _Buffer,
        log_sum: _Buffer | None,
        scoring: _Scoring,
        threads: int,
    ) -> None: ...
    def append(self, layer: CacheLayer, position: int, keys: _Buffer, values: _Buffer, threads: int, /) -> None: ...
    def attend_cached(
        self,
        layer: CacheLayer,
        position: int,
        count: int,
        query: _Buffer,
        out: _Buffer,
        scoring: _Scoring,
        threads: int,
        /,
    ) -> None: ...
    def linear(
        self,
        weight: Plan,
        addresses: Sequence[int],
        transposed: bool,
        type: Number,
        rows: int,
        x: int,
        quantized_x: Operand | None,
        out: int,
        bias: int,
        threads: int,
    ) -> None: ...

class Program:
    def __init__(self, instruction_set: str, parallel_for: int, rows: int, /) -> None: ...
    def add(self, x: _Buffer, y: _Buffer | None, out: _Buffer, factor: float) -> None: ...
    def gather(self, table: Plan, addresses: Sequence[int], ids: _Buffer, out: _Buffer, /) -> None: ...
    def norm(self, x: _Buffer, weight: _Buffer, out: _Buffer, epsilon: float, /) -> None: ...
    def rotate(self, x: _Buffer, angles: _Buffer, out: _Buffer, heads: int, head_size: int, /) -> None: ...
    def gate(
        self, x: _Buffer, y: _Buffer, out: _Buffer, factor: float, cubic: float, shift: float, limit: float, /
    ) -> None: ...
    def quantize(self, x: _Buffer, out: Plan, addresses: Sequence[int], rule: Rule, constant: int, /) -> None: ...
    def linear(
        self,
        x: _Buffer,
        quantized: Plan | None,
        quantized_addresses: Sequence[int],
        weight: Plan,
        addresses: Sequence[int],
        transposed: bool,
        bias: _Buffer | None,
        out: _Buffer,
    ) -> None: ...
    def attend(
        self,
        cache: CacheLayer,
        query: _Buffer,
        key: _Buffer,
        value: _Buffer,
        out: _Buffer,
        heads: int,
        scale: float,
        softcap: float,
        window: int,
        sinks: _Buffer | None,
    ) -> None: ...
    def experts(
        self,
        x: _Buffer,
        logits: _Buffer,
        top_k: int,
        among_chosen: bool,
        programs: Sequence[Program],
        expert_x: _Buffer,
        expert_out: _Buffer,
        out: _Buffer,
        /,
    ) -> None: ...
    def run(self, first: int, count: int, position: int, threads: int, /) -> None: ...

def instruction_sets() -> list[str]: ...
def _take_path_counts() -> dict[str, int]: ...
