"""Formats as records: element types, scale rules and the registry."""

from .elements import Element, element_type
from .record import (
    COVER,
    E8M0,
    FITTED,
    INT6,
    INTEGER_SCALES,
    NIBBLES,
    PUBLISHED,
    SEARCH,
    Format,
    check_rule,
    dtype_name,
    dtype_named,
    first_guess,
    rule_for,
    rule_for_part,
)
from .registry import formats, get_format, register_format

__all__ = [
    "COVER",
    "E8M0",
    "FITTED",
    "INT6",
    "INTEGER_SCALES",
    "NIBBLES",
    "PUBLISHED",
    "SEARCH",
    "Element",
    "Format",
    "check_rule",
    "dtype_name",
    "dtype_named",
    "element_type",
    "first_guess",
    "formats",
    "get_format",
    "register_format",
    "rule_for",
    "rule_for_part",
]
