"""The modules under which pickles from released versions name our classes.

`torch.save(model)` stores a quantized model's hooks and its transformers quantizer by module and class name, and users
pickle specs and summaries. When such a class moves, its old module goes into this table.
"""

import importlib
import sys
from functools import partial
from types import ModuleType

_MAPPERS = (
    "Mapper",
    "ReplicateMapper",
    "ShardMapper",
    "Shard2dMapper",
    "Composer",
    "ConcatComposer",
    "Concat2dComposer",
)
_MOVED = {
    "_kernels.packed": ("_packed.layout", ("Layout",)),
    "_tensor.host": ("_interop.host", ("TensorSpec",)),
    "distributed._mappers": ("_distributed.mappers", _MAPPERS),
    "_models.activations": ("_models.quantize.activations", ("InputRounder", "_ExpertRounder")),
    "_models.summary": ("_models.quantize.summary", ("Summary", "WeightSummary")),
    "_models.hf_quantizer": (
        "_models.hf.quantizer",
        ("BlockTensorConfig", "BlockTensorQuantizer", "_Quantize", "_Resolve"),
    ),
}


def _find(module: str, names: tuple[str, ...], name: str) -> object:
    if name not in names:  # tools probe every loaded module, which must not import transformers
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def add_old_modules() -> None:
    for old, (new, names) in _MOVED.items():
        module = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        vars(module)["__getattr__"] = partial(_find, new, names)
