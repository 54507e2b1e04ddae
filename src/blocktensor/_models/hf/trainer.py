"""Letting `Trainer` read back the checkpoints that it has saved.

To resume, or to load the best model, it passes a file's tensors straight to `load_state_dict`. Those are placeholders
and parts, so a hook on that call replaces them by the quantized tensors.
"""

from collections import Counter
from functools import cache
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..._checkpoint.conventions import native
from ..._checkpoint.entries import Entry
from ..._checkpoint.errors import raised_by
from ..._checkpoint.reader import open_checkpoint
from ..hooks.wrapping import Stock, wrap
from ..weights import holds_quantized, is_pretrained_model
from . import internals


def _reading(stock: Stock, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    model = trainer.model
    if not (is_pretrained_model(model) and holds_quantized(model)) or internals.saves_only_adapters(model):
        return stock(*args, **kwargs)
    folder = args[0] if args else kwargs.get("resume_from_checkpoint", trainer.state.best_model_checkpoint)

    @cache
    def stored() -> tuple[dict[str, Entry], dict[str, str]]:
        with raised_by("Trainer"):
            entries = open_checkpoint(folder).entries
        return entries, _one_to_one(model, entries)

    def assemble(module: nn.Module, state: dict[str, Tensor], *ignored: object) -> None:
        if any(native.is_part(name) or native.placeholder_name(each) == name for name, each in state.items()):
            entries, names = stored()
            whole = {names.get(name, name): entries[name].read() for name in state if name in entries}
            state.clear()
            state.update(whole)

    with model.register_load_state_dict_pre_hook(assemble):
        return stock(*args, **kwargs)


def _one_to_one(model: Any, entries: dict[str, Entry]) -> dict[str, str]:
    """The parameters that `save_pretrained` has only renamed, by their names in the file."""
    names, state = internals.parameter_names(model, entries), model.state_dict()
    count = Counter(names.values())
    return {old: new for old, new in names.items() if count[new] == 1 and entries[old].shape == state[new].shape}


def install(module: ModuleType) -> None:
    wrap(module.Trainer, dict.fromkeys(internals.TRAINER_READS, _reading))
