"""`blocktensor convert`: write a checkpoint in another convention."""

from .._checkpoint.reader import open_checkpoint, translated
from .._checkpoint.writer import named_for, write_checkpoint
from .._formats import get_format
from .._models.files.whole import check_whole
from .arguments import dtype_or_none
from .output import Output, Written, written


def convert(source: str, output: Output, *, requantize: str | None = None, dtype: str | None = None) -> Written:
    """`requantize` is the format for tensors that the convention cannot hold, and `dtype` that of the dense ones."""
    fmt = None if requantize is None else get_format("--requantize", requantize)
    destination, new_dtype = output.destination(source), dtype_or_none(dtype)
    checkpoint = open_checkpoint(source)
    if checkpoint.convention != destination.convention or new_dtype:
        check_whole(model := translated(checkpoint))
        checkpoint = named_for(model, destination)
    if new_dtype:
        checkpoint = checkpoint.with_dtype(new_dtype)
    return written(destination, write_checkpoint(checkpoint, destination, requantize=fmt))
