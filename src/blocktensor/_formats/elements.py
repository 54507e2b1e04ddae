"""Element types: what number each code stands for, before it is scaled."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal


@dataclass(frozen=True)
class Element:
    """A code of 2 to 8 bits.

    `float` and `magnitude` codes are a sign bit, `exponent_bits` of exponent and a mantissa; `magnitude` is the case
    with no exponent. An `int` code stands for `((code ^ flip) - bias) * unit`.
    """

    kind: Literal["float", "magnitude", "int"]
    bits: int
    bias: int
    exponent_bits: int = 0
    nonfinite: Literal["none", "nan", "ieee"] = "none"
    flip: int = 0
    unit: float = 1.0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of every code, in code order."""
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


_SPECIAL = {
    "e4m3": Element("float", 8, bias=7, exponent_bits=4, nonfinite="nan"),
    "e5m2": Element("float", 8, bias=15, exponent_bits=5, nonfinite="ieee"),
    "int8": Element("int", 8, bias=128, flip=0x80),
    "fixed8": Element("int", 8, bias=128, flip=0x80, unit=1 / 64),
}


@cache
def element_type(name: str) -> Element:
    """Parse an element name such as `e2m1`, `int4`, `uint8` or `sm4`."""
    if name in _SPECIAL:
        return _SPECIAL[name]
    if (match := re.fullmatch(r"e([1-4])m([1-6])", name)) and (bits := 1 + int(match[1]) + int(match[2])) <= 8:
        return Element("float", bits, bias=(1 << (int(match[1]) - 1)) - 1, exponent_bits=int(match[1]))
    if match := re.fullmatch(r"(int|uint|sm)([2-8])", name):
        bits = int(match[2])
        if match[1] == "sm":
            # The largest shared exponent, 2^128, overflows float32. So codes decode to twice their usual value,
            # and scales to half of theirs.
            return Element("magnitude", bits, bias=-1)
        return Element("int", bits, bias=1 << (bits - 1) if match[1] == "int" else 0)
    raise ValueError(
        f"Format: unknown element type {name!r}; use eXmY (X from 1 to 4, Y from 1, at most 8 bits with the sign), "
        "e5m2, fixed8, or intN, uintN or smN with N from 2 to 8"
    )
