"""Element types: what number each code stands for, before it is scaled."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Element:
    """A code of 2 to 8 bits.

    `float` and `magnitude` codes are a sign bit, `exponent_bits` of exponent and a mantissa; `magnitude` is the case
    with no exponent. An `int` code stands for `((code ^ flip) - bias) * unit`, and a `table` code for `table[code]`.
    """

    kind: Literal["float", "magnitude", "int", "table"]
    bits: int
    bias: int
    exponent_bits: int = 0
    nonfinite: Literal["none", "nan", "ieee"] = "none"
    flip: int = 0
    unit: float = 1.0
    table: tuple[float, ...] = ()

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of every code, in code order."""
        if self.kind == "table":
            return self.table
        if self.kind == "int":
            return tuple(((code ^ self.flip) - self.bias) * self.unit for code in range(1 << self.bits))
        positive = [self._magnitude(code) for code in range(1 << (self.bits - 1))]
        return (*positive, *(-value for value in positive))

    @cached_property
    def max(self) -> float:
        return max(filter(math.isfinite, self.values))

    @cached_property
    def min(self) -> float:
        return min(filter(math.isfinite, self.values))

    @property
    def largest(self) -> float:
        """The largest finite magnitude."""
        return max(self.max, -self.min)

    @property
    def symmetric_reach(self) -> float:
        """The largest magnitude that both signs reach, or the only sign."""
        return min(self.max, -self.min) if self.min < 0 < self.max else self.largest

    @property
    def emax(self) -> int:
        """The exponent of the largest finite value."""
        return math.frexp(self.max)[1] - 1

    def _magnitude(self, code: int) -> float:
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if self.nonfinite == "nan" and code == (1 << (self.bits - 1)) - 1:
            return math.nan
        if self.nonfinite == "ieee" and exponent == (1 << self.exponent_bits) - 1:
            return math.nan if mantissa else math.inf
        if exponent:
            mantissa += 1 << self.mantissa_bits
        return math.ldexp(mantissa, max(exponent, 1) - self.bias - self.mantissa_bits)


def _table(values: Iterable[float]) -> Element:
    with np.errstate(over="ignore"):
        table = tuple(np.array(list(values), dtype=np.float32).tolist())
    bits = len(table).bit_length() - 1
    if not 2 <= bits <= 8 or len(table) != 1 << bits:
        raise ValueError(f"Format: the table has {len(table)} values; give 4, 8, 16, 32, 64, 128 or 256")
    if not all(map(math.isfinite, table)) or not 2.0**-16 <= max(map(abs, table)) <= 2.0**16:
        raise ValueError(
            f"Format: the table reaches {np.abs(table).max()}; give finite values, the largest from 2^-16 to 2^16"
        )
    return Element("table", bits, bias=0, table=table)


def table_name(values: Iterable[float]) -> str:
    """The element name that spells out a table, in the fewest digits that identify each float32."""
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        raise TypeError(f"Format: element is {values!r}; pass a name such as 'e2m1', or a list of numbers") from None
    return f"table({','.join(str(np.float32(value)) for value in _table(numbers).table)})"


def _mu_law(bits: int, mantissa_bits: int, is_signed: bool) -> Element:
    """Floats from 1 upward, moved down so that they start at zero, or one step above it if there is no sign."""
    steps = 1 << mantissa_bits
    floats = [math.ldexp(1 + code % steps / steps, code // steps) for code in range(1 << (bits - is_signed))]
    if is_signed:
        return _table(sign * (value - 1) for sign in (1, -1) for value in floats)
    return _table(value - 1 + 1 / steps for value in floats)


_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_SPECIAL = {
    "nf4": _table(_NF4),
    "bnb_fp4": _table(value / 12 for value in (0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3)),
    "iq4": _table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    "mu8": _mu_law(8, 4, is_signed=True),
    "mu4": _mu_law(4, 1, is_signed=True),
    "umu8": _mu_law(8, 4, is_signed=False),
    "umu4": _mu_law(4, 1, is_signed=False),
    "e4m3": Element("float", 8, bias=7, exponent_bits=4, nonfinite="nan"),
    "e5m2": Element("float", 8, bias=15, exponent_bits=5, nonfinite="ieee"),
    "int8": Element("int", 8, bias=128, flip=0x80),
    "fixed8": Element("int", 8, bias=128, flip=0x80, unit=1 / 64),
}


@cache
def element_type(name: str) -> Element:
    """Parse an element name such as `e2m1`, `int4`, `uint8`, `sm4`, `nf4` or `table(-1,0,0.5,1)`."""
    if name in _SPECIAL:
        return _SPECIAL[name]
    if (match := re.fullmatch(r"e([1-4])m([1-6])", name)) and (bits := 1 + int(match[1]) + int(match[2])) <= 8:
        return Element("float", bits, bias=(1 << (int(match[1]) - 1)) - 1, exponent_bits=int(match[1]))
    if match := re.fullmatch(r"table\(([-+.,e\d]+)\)", name):
        return _table(map(float, match[1].split(",")))
    if match := re.fullmatch(r"(int|uint|sm)([2-8])", name):
        bits = int(match[2])
        if match[1] == "sm":
            # The largest shared exponent, 2^128, overflows float32. So codes decode to twice their usual value,
            # and scales to half of theirs.
            return Element("magnitude", bits, bias=-1)
        return Element("int", bits, bias=1 << (bits - 1) if match[1] == "int" else 0)
    raise ValueError(
        f"Format: unknown element type {name!r}; use eXmY (X from 1 to 4, Y from 1, at most 8 bits with the sign), "
        "e5m2, fixed8, intN, uintN or smN with N from 2 to 8, nf4, bnb_fp4, iq4, or a list of each code's value"
    )
