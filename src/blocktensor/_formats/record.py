"""The format record, and which scale rules go with which element and scale types."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .elements import Element, element_type, table_name

E8M0 = torch.float8_e8m0fnu
SEARCH = "search"  # a rule for every format, which starts from the format's own
PUBLISHED = "published"  # stands for the format's own
COVER = "cover"  # a rule for every format that clips no value, which stochastic rounding uses by default
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# Block scales that are small integers under a float16 outer scale, as in ggml's K-quants, with the range of each.
# Each is stored in a byte. With `NIBBLES`, the block's offset shares that byte and takes its high four bits.
NIBBLES, UINT6, INT6 = (vars(torch)[name] for name in ("uint4", "uint6", "int6"))  # torch's stubs lack some
INTEGER_SCALES: dict[torch.dtype, tuple[int, int]] = {
    NIBBLES: (0, 15),
    UINT6: (0, 63),
    INT6: (-32, 31),
    torch.int8: (-128, 127),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return dtype


class _Rule(NamedTuple):
    """What a scale rule applies to, and the part that it stores beside the scale."""

    elements: str
    scale_dtypes: tuple[torch.dtype, ...]
    extra_part: str | None = None
    version: int = 1  # of the stored formats that first had it


_FLOAT_ELEMENT = r"e\dm\d"
_TABLE = r"nf4|bnb_fp4|iq4|u?mu[48]|table\(.*\)"
_RULES = {
    "floor": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "ceil": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "rceil": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "even": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "two_level": _Rule(_FLOAT_ELEMENT, (torch.float8_e4m3fn,)),
    "absmax": _Rule(rf"{_FLOAT_ELEMENT}|{_TABLE}", _FLOATS),
    "symmetric": _Rule(r"int\d", _FLOATS),
    "asymmetric": _Rule(r"u?int\d", _FLOATS, "zero_point"),
    "offset": _Rule(r"uint\d", _FLOATS, "offset"),
    "ggml_absmax": _Rule(r"int\d", _FLOATS),
    "ggml_signed": _Rule(r"int\d", _FLOATS),
    "max_exponent": _Rule(r"sm\d", (torch.uint8,)),
    "ggml_offset": _Rule(r"uint\d", _FLOATS, "offset", version=2),
    "fit": _Rule(rf"int\d|{_TABLE}", (*_FLOATS, INT6, torch.int8), version=2),
    "fit_offset": _Rule(r"uint\d", (NIBBLES, UINT6), "offset", version=2),
}
# These have no closed form: they name a first guess, from which `quantize` always searches.
FITTED = ("fit", "fit_offset")


def _block(name: str, size: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if size is None:
        return None
    sizes = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    if not all(type(each) is int and (each > 0 or each == -1) for each in sizes):
        raise ValueError(f"Format: bad {name} {size!r}; use positive integers or -1")
    return sizes


@dataclass(frozen=True, init=False)
class Format:
    """A block-quantized number format. docs/formats.md lists the element types and scale rules.

    Attributes:
        name: The name under which the format is registered and saved.
        element: The type of each code, such as "e2m1", "int4" or "nf4". A list of 4 to 256 numbers makes a table, in
            which code `i` stands for number `i`. It is kept as a name that spells out the numbers.
        block_size: The default block. A short tuple counts from the last dim, and -1 is a whole dim. None is one block
            for the whole tensor.
        scale_dtype: The default dtype of the block scales.
        scale_rule: The published rule that chooses a block's scale, such as "floor" or "absmax".
        outer_block_size: The default block of the outer scale, if the format has one. None is the whole tensor.
    """

    name: str
    element: str
    block_size: tuple[int, ...] | None
    scale_dtype: torch.dtype
    scale_rule: str
    outer_block_size: tuple[int, ...] | None = None

    def __init__(
        self,
        name: str,
        element: str | Sequence[float],
        block_size: int | Sequence[int] | None,
        scale_dtype: torch.dtype,
        scale_rule: str,
        outer_block_size: int | Sequence[int] | None = None,
    ) -> None:
        vars(self).update(
            name=name,
            element=element if isinstance(element, str) else table_name(element),
            block_size=_block("block_size", block_size),
            scale_dtype=scale_dtype,
            scale_rule=scale_rule,
            outer_block_size=_block("outer_block_size", outer_block_size),
        )
        self._check()

    def _check(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", self.name, re.ASCII):
            raise ValueError(f"Format: bad name {self.name!r}; start with a letter and use letters, digits and _ . -")
        element_type(self.element)
        fitting = _fitting_rules(self.element, self.scale_dtype)
        if self.scale_rule not in fitting:
            way_out = f"use one of {', '.join(fitting)}" if fitting else "no rule does, so choose another scale_dtype"
            raise ValueError(
                f"Format: scale rule {self.scale_rule!r} does not fit {self.element} elements with "
                f"{self.scale_dtype} scales; {way_out}"
            )
        if self.outer_block_size is not None and not self._has_outer:
            raise ValueError(f"Format: {self.name} has no outer scale; drop outer_block_size")

    def __hash__(self) -> int:
        return hash(self.name)  # every lookup of a plan hashes a format

    def __deepcopy__(self, memo: object) -> "Format":
        return self  # so the guards of a compiled function can compare formats by identity

    @property
    def bits(self) -> int:
        """The number of bits in one code, not counting the scales."""
        return element_type(self.element).bits

    @property
    def _element(self) -> Element:
        return element_type(self.element)

    @property
    def _extra_part(self) -> str | None:
        return _RULES[self.scale_rule].extra_part

    @property
    def _scale_dtypes(self) -> tuple[torch.dtype, ...]:
        """The scale types that a tensor of this format may have: files differ in them."""
        if self.scale_dtype not in _FLOATS:
            return (self.scale_dtype,)
        return (*_FLOATS, E8M0) if self.scale_rule == "absmax" and self._element.kind == "float" else _FLOATS

    @property
    def _has_outer(self) -> bool:
        return self.scale_rule == "two_level" or self.scale_dtype in INTEGER_SCALES

    @property
    def _version(self) -> int:
        """The oldest version of our files and pickles that can hold this format."""
        is_new = self._element.kind == "table" or self.outer_block_size is not None
        return max(_RULES[self.scale_rule].version, 1 + is_new)


def _fitting_rules(element: str, scale_dtype: torch.dtype) -> list[str]:
    return [
        name
        for name, rule in _RULES.items()
        if re.fullmatch(rule.elements, element) and scale_dtype in rule.scale_dtypes
    ]


def first_guess(fmt: Format, scale_dtype: torch.dtype) -> str:
    """The closed-form rule from which a search starts."""
    return "rceil" if scale_dtype == E8M0 and fmt.scale_dtype != E8M0 else fmt.scale_rule


def rule_for(fmt: Format, scale_dtype: torch.dtype) -> str:
    """The rule that encodes `fmt` with scales of this type."""
    return SEARCH if fmt.scale_rule in FITTED else first_guess(fmt, scale_dtype)


def rule_for_part(fmt: Format, rule: str) -> str:
    """The rule for blocks of which only some values are given. It depends on nothing but their extremes and zero."""
    if rule == COVER:
        return rule
    return fmt.scale_rule if fmt.scale_rule in FITTED else "offset" if rule == "ggml_offset" else rule


def check_rule(op: str, fmt: Format, scale_dtype: torch.dtype, rule: str | None) -> str:
    """Return `rule`, or the format's own if it is None."""
    if rule is None or rule == PUBLISHED:
        return rule_for(fmt, scale_dtype)
    known = [name for name in _fitting_rules(fmt.element, scale_dtype) if _RULES[name].extra_part == fmt._extra_part]
    known = [name for name in known if name not in FITTED or name == fmt.scale_rule] + [SEARCH, PUBLISHED]
    if rule not in known:
        raise ValueError(f"{op}: {fmt.name} has no scale rule {rule!r}; use one of {', '.join(known)}")
    return SEARCH if rule in FITTED else rule
