"""Finding the parameters of a model that are meant to learn, and so must not be rounded and frozen."""

from operator import attrgetter

from torch import nn


def adapter_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters that belong to peft's adapters, or that are trained along with them.

    peft's layers name the attributes that hold their adapters, so this needs no import and no list of methods.
    """
    found: set[int] = set()
    for module in model.modules():
        names = (*getattr(module, "adapter_layer_names", ()), *getattr(module, "other_param_names", ()))
        parts = [_attribute(module, name) for name in names]
        if "peft_config" in dir(module):
            parts.append(getattr(module, "prompt_encoder", None))
        found.update(id(each) for part in parts if isinstance(part, nn.Module) for each in part.parameters())
    for module in model.modules() if found else ():
        # peft froze the base model, so what is trainable now has been chosen for training.
        if "peft_config" in dir(module) and any(id(each) in found for each in module.parameters()):
            found.update(id(each) for each in module.parameters() if each.requires_grad)
    return found


def _attribute(module: nn.Module, dotted_name: str) -> object:
    try:
        return attrgetter(dotted_name)(module)
    except AttributeError:  # a layer lists the attributes of all its variants
        return None
