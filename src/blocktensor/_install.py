"""Everything that `import blocktensor` registers: with its own tensor class, with torch, and with other libraries.

No other module changes anything outside itself when it is imported.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType

import torch
import wrapt
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _moved, _torch
from ._checkpoint import structure
from ._distributed import wrappers
from ._distributed.hooks import act_order as act_order_in_fsdp
from ._distributed.hooks import (
    collectives,
    dtensor_calls,
    fsdp,
    gathered,
    padding,
    plain,
    replicas,
    resharding,
    state_dict,
)
from ._distributed.wire import api as wire
from ._models.files.structure import describe_model
from ._models.hooks import offloading, safetensors_torch
from ._models.tuning import optimizers, peft_hooks
from ._ops import act_order, dispatch, functions, library, outputs, quantization
from ._ops.compute import attention, linear, lookups, products, reductions
from ._ops.inplace import assignments, scatters
from ._ops.structural import copies, joins, pads, takes, views
from ._ops.table import INSTALLED
from ._ops.writes import apply
from ._tensor import BlockTensor, pickling
from ._tensor.act_order import ActOrderTensor, load_tensor
from ._train import layers as training_layers
from ._train import products as training_products

# Where several have a shortcut for one torch function, they are tried in this order.
_WITH_TABLES = (
    *(outputs, quantization, apply, linear, act_order, functions),
    *(views, copies, joins, pads, takes, products, attention, reductions, lookups, assignments, scatters),
    *(collectives, plain, resharding, dtensor_calls, gathered, act_order_in_fsdp, padding, wrappers),
)


def install() -> None:
    for module in _WITH_TABLES:
        INSTALLED.include(module.TABLE)
    BlockTensor._call_function = staticmethod(functions.call_function)
    BlockTensor._call_op = staticmethod(dispatch.call_op)
    BlockTensor._dequantize_into = staticmethod(outputs.dequantize_into)
    ActOrderTensor._call_op = staticmethod(act_order.call_op)
    library.define_ops()
    wire.define_op()
    training_products.define_ops()

    pickling.add_methods()
    torch.serialization.add_safe_globals([pickling.load_holder, pickling.load_tensor, load_tensor])
    _moved.add_old_modules()
    structure.describe_model = describe_model
    register_optimizer_step_pre_hook(optimizers.warn_of_quantized_parameters)

    fsdp.add_methods()
    wrapt.register_post_import_hook(partial(_torch.extend_fsdp_gathers, _find_gatherer), _torch.FSDP_PARAMETERS)
    state_dict.wrap_broadcast()
    replicas.wrap_broadcast()
    resharding.wrap_steps()
    wrapt.register_post_import_hook(
        partial(_torch.key_dtensor_caches_by_shards, BlockTensor), "torch.distributed.tensor"
    )
    _torch.stage_by_pickling(BlockTensor)

    # Importing transformers or peft takes seconds, so these wait until someone does.
    wrapt.register_post_import_hook(_register_with_transformers, "transformers.quantizers.auto")
    wrapt.register_post_import_hook(_wrap_pretrained_model, "transformers.modeling_utils")
    wrapt.register_post_import_hook(_wrap_trainer, "transformers.trainer")
    wrapt.register_post_import_hook(offloading.install, "accelerate.utils.modeling")
    wrapt.register_post_import_hook(safetensors_torch.install, "safetensors.torch")
    wrapt.register_post_import_hook(peft_hooks.install, "peft")


def _find_gatherer(module: torch.nn.Module, name: str, shape: Sequence[int]) -> object:
    if not isinstance(module, training_layers.Converted):
        return None
    from ._train.gathering import gatherer_for  # it imports DTensor

    return gatherer_for(module, name, shape)


def _register_with_transformers(module: object) -> None:
    with suppress(ImportError):  # a transformers that is too old must still import
        from ._models.hf.quantizer import register

        register()


def _wrap_pretrained_model(module: ModuleType) -> None:
    with suppress(ImportError):
        from ._models.hf import cache, methods

        methods.install(module)
        cache.register(module)


def _wrap_trainer(module: ModuleType) -> None:
    with suppress(ImportError):
        from ._models.hf import trainer

        trainer.install(module)
