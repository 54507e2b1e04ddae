"""The library's way to format sizes and tables, so that the command's output looks like a printed `Summary`."""

from .._models.quantize.summary import format_size, table

__all__ = ["format_size", "table"]
