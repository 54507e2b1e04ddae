"""The format record, and which scale rules go with which element and scale types."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .elements import Element, element_type

E8M0 = torch.float8_e8m0fnu
SEARCH = "search"  # a rule for every format, which starts from the format's own
PUBLISHED = "published"  # stands for the format's own
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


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


_FLOAT_ELEMENT = r"e\dm\d"
_RULES = {
    "floor": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "ceil": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "rceil": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "even": _Rule(rf"{_FLOAT_ELEMENT}|fixed8|int\d", (E8M0,)),
    "two_level": _Rule(_FLOAT_ELEMENT, (torch.float8_e4m3fn,), "outer_scale"),
    "absmax": _Rule(_FLOAT_ELEMENT, _FLOATS),
    "symmetric": _Rule(r"int\d", _FLOATS),
    "asymmetric": _Rule(r"u?int\d", _FLOATS, "zero_point"),
    "offset": _Rule(r"uint\d", _FLOATS, "offset"),
    "ggml_absmax": _Rule(r"int\d", _FLOATS),
    "ggml_signed": _Rule(r"int\d", _FLOATS),
    "max_exponent": _Rule(r"sm\d", (torch.uint8,)),
}


@dataclass(frozen=True)
class Format:
    """A block-quantized number format. docs/formats.md lists the element types and scale rules.

    Attributes:
        name: The name under which the format is registered and saved.
        element: The type of each code, such as "e2m1" or "int4".
        block_size: The default block. A short tuple counts from the last dim, and -1 is a whole dim. None is one block
            for the whole tensor.
        scale_dtype: The default dtype of the block scales.
        scale_rule: The published rule that chooses a block's scale, such as "floor" or "absmax".
    """

    name: str
    element: str
    block_size: tuple[int, ...] | None
    scale_dtype: torch.dtype
    scale_rule: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", self.name, re.ASCII):
            raise ValueError(f"Format: bad name {self.name!r}; start with a letter and use letters, digits and _ . -")
        element_type(self.element)
        if self.block_size is not None:
            sizes = tuple(self.block_size) if isinstance(self.block_size, (tuple, list)) else (self.block_size,)
            if not all(type(size) is int and (size > 0 or size == -1) for size in sizes):
                raise ValueError(f"Format: bad block_size {self.block_size!r}; use positive integers or -1")
            object.__setattr__(self, "block_size", sizes)
        fitting = _fitting_rules(self.element, self.scale_dtype)
        if self.scale_rule not in fitting:
            way_out = f"use one of {', '.join(fitting)}" if fitting else "no rule does, so choose another scale_dtype"
            raise ValueError(
                f"Format: scale rule {self.scale_rule!r} does not fit {self.element} elements with "
                f"{self.scale_dtype} scales; {way_out}"
            )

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
        own = _RULES[self.scale_rule].scale_dtypes
        return (*own, E8M0) if self.scale_rule == "absmax" else own


def _fitting_rules(element: str, scale_dtype: torch.dtype) -> list[str]:
    return [
        name
        for name, rule in _RULES.items()
        if re.fullmatch(rule.elements, element) and scale_dtype in rule.scale_dtypes
    ]


def rule_for(fmt: Format, scale_dtype: torch.dtype) -> str:
    """The rule that encodes `fmt` with scales of this type."""
    return "rceil" if scale_dtype == E8M0 and fmt.scale_dtype != E8M0 else fmt.scale_rule


def check_rule(op: str, fmt: Format, scale_dtype: torch.dtype, rule: str | None) -> str:
    """Return `rule`, or the format's own if it is None."""
    if rule is None or rule == PUBLISHED:
        return rule_for(fmt, scale_dtype)
    known = [name for name in _fitting_rules(fmt.element, scale_dtype) if _RULES[name].extra_part == fmt._extra_part]
    known += [SEARCH, PUBLISHED]
    if rule not in known:
        raise ValueError(f"{op}: {fmt.name} has no scale rule {rule!r}; use one of {', '.join(known)}")
    return rule
