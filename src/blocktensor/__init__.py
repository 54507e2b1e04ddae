"""A block-quantized tensor that behaves like a tensor."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._checkpoint import load, save
from ._errors import GridWarning
from ._formats import Format, formats, register_format
from ._install import install as _install_all
from ._interop.host import TensorSpec, from_buffer, from_vector, to_buffer, to_vector
from ._interop.torchao import from_torchao, to_torchao
from ._kernels import backend, backend_info
from ._models.api import load_model, load_tokenizer, parallelize, quantize_model
from ._models.lora import merge_lora
from ._ops.custom import define_op
from ._ops.quantization import quantize
from ._tensor import BlockTensor, from_parts

if _TYPE_CHECKING:
    from ._models.generate.engine import Generator as Generator
    from ._models.hf.cache import KVCache as KVCache
    from ._models.hf.quantizer import BlockTensorConfig as BlockTensorConfig

_install_all()

__version__ = "0.1.0"  # Written out, so that a checkout imports without being installed.

__all__ = [
    "BlockTensor",
    "Format",
    "GridWarning",
    "TensorSpec",
    "backend",
    "backend_info",
    "define_op",
    "formats",
    "from_buffer",
    "from_parts",
    "from_torchao",
    "from_vector",
    "load",
    "load_model",
    "load_tokenizer",
    "merge_lora",
    "parallelize",
    "quantize",
    "quantize_model",
    "register_format",
    "save",
    "to_buffer",
    "to_torchao",
    "to_vector",
]

# These need transformers, so each is imported from its module on first use, and `import *` leaves them out.
_LAZY = {
    "Generator": "._models.generate.engine",
    "BlockTensorConfig": "._models.hf.quantizer",
    "KVCache": "._models.hf.cache",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(_LAZY[name], __name__), name)
