"""Formats as records: element types, scale rules and the registry."""

from .elements import Element, element_type
from .record import E8M0, PUBLISHED, SEARCH, Format, check_rule, dtype_name, dtype_named, rule_for
from .registry import formats, get_format, register_format

__all__ = [
    "E8M0",
    "PUBLISHED",
    "SEARCH",
    "Element",
    "Format",
    "check_rule",
    "dtype_name",
    "dtype_named",
    "element_type",
    "formats",
    "get_format",
    "register_format",
    "rule_for",
]
