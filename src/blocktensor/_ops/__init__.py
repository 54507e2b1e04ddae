"""torch's ops on quantized tensors. Importing this package connects them to the class."""

from .._tensor import BlockTensor
from . import assignments, copies, joins, lookups, pads, products, reductions, scatters, takes, views
from .custom import define_op
from .dispatch import call_op
from .functions import call_function

__all__ = [
    "assignments",
    "copies",
    "define_op",
    "joins",
    "lookups",
    "pads",
    "products",
    "reductions",
    "scatters",
    "takes",
    "views",
]

BlockTensor._call_op = staticmethod(call_op)
BlockTensor._call_function = staticmethod(call_function)
