"""torch's ops on quantized tensors. Importing this package connects them to the class."""

from .._tensor import BlockTensor
from .compute import lookups, products, reductions
from .custom import define_op
from .dispatch import call_op
from .functions import call_function
from .inplace import assignments, scatters
from .structural import copies, joins, pads, takes, views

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
