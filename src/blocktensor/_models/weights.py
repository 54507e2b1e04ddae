"""Which parameters of a model are matrices to quantize, and which of their dims a matmul contracts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import Tensor, nn

from .._tensor import BlockTensor
from .adapters import adapter_parameters

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
FEWEST_CHANNELS = 16  # Blocks run along the input channels. With fewer of them, the scales would outweigh the codes.
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


@dataclass
class Weight:
    """One parameter, with every name and module attribute that refers to it. Tied weights have several."""

    is_transposed: bool  # stored [..., in, out]
    names: list[str] = field(default_factory=list)
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)
    is_adapter: bool = False  # it stays dense, whatever the patterns say
    is_new: bool = False  # it has yet to be trained, so it stays dense unless an override names it
    dims: tuple[int, ...] | None = None  # of a convolution, in the order [*kernel, out, in]

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(*self.slots[0])

    def assign(self, values: Tensor) -> None:
        """Replace the parameter by a frozen one with these values, wherever it is referred to."""
        parameter = nn.Parameter(values, requires_grad=False)
        for module, name in self.slots:
            setattr(module, name, parameter)

    def matches(self, pattern: str) -> bool:
        return any(matches(name, pattern) for name in self.names)


def is_pretrained_model(model: nn.Module) -> bool:
    """Whether this is a transformers model. It goes by class name, to avoid importing transformers."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is a `BlockTensor`, or a DTensor with such shards."""
    return isinstance(tensor.to_local() if hasattr(tensor, "to_local") else tensor, BlockTensor)


def holds_quantized(model: nn.Module) -> bool:
    return any(map(is_quantized, tensors_of(model)))


def parameter_bytes(model: nn.Module) -> int:
    """The size of the parameters in this process. Of a DTensor, only the local shard counts."""
    parameters = (parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
    return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in parameters)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches the dotted name, or a run of its components."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def find_weights(model: nn.Module, include: Sequence[str] = ()) -> list[Weight]:
    """The weights of convolutions and of `MultiheadAttention` count only if a pattern in `include` matches them."""
    places = [
        (f"{path}.{name}" if path else name, module, name, parameter)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    # While transformers loads a model, the weights that it will tie later are still separate parameters.
    by_name = {place[0]: place[3] for place in places}
    for name, twin in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        if name in by_name and twin in by_name and by_name[name].is_meta:
            by_name[name] = by_name[twin]
    places = [(*place[:3], by_name[place[0]]) for place in places]
    weights: dict[int, Weight] = {}
    adapters = adapter_parameters(model)
    for full_name, module, name, parameter in places:
        if id(parameter) in weights or not _is_wide_float(parameter):
            continue
        is_adapter = id(parameter) in adapters
        if (transposed := _orientation(full_name, module, name, parameter)) is not None:
            weights[id(parameter)] = Weight(transposed, is_adapter=is_adapter)
        elif any(matches(full_name, pattern) for pattern in include):
            if isinstance(module, nn.MultiheadAttention) and name in _ATTENTION_WEIGHTS:
                weights[id(parameter)] = Weight(False, is_adapter=is_adapter)
            elif name == "weight" and (dims := _convolution_dims(module)):
                weights[id(parameter)] = Weight(False, is_adapter=is_adapter, dims=dims)
    for full_name, module, name, parameter in places:
        if weight := weights.get(id(parameter)):
            weight.names.append(full_name)
            weight.slots.append((module, name))
    return list(weights.values())


def _is_wide_float(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.is_floating_point() and parameter.element_size() > 1


def _convolution_dims(module: nn.Module) -> tuple[int, ...] | None:
    if not isinstance(module, CONVOLUTIONS) or module.in_channels // module.groups < FEWEST_CHANNELS:
        return None
    return (*range(2, module.weight.ndim), *((1, 0) if module.transposed else (0, 1)))


def _orientation(full_name: str, module: nn.Module, name: str, parameter: nn.Parameter) -> bool | None:
    """Whether the parameter is stored [in, out], or None if it is not a weight to quantize."""
    if name == "weight" and parameter.ndim == 2:
        # An embedding with max_norm rewrites its rows whenever it reads them.
        if isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and module.max_norm is None):
            return False
        if any(kind.__name__ == "Conv1D" for kind in type(module).__mro__):
            return True
    has_experts = hasattr(module, "num_experts") or re.search(
        "expert|moe", f"{full_name} {type(module).__name__}", re.I
    )
    if parameter.ndim == 3 and has_experts and "bias" not in name and not isinstance(module, CONVOLUTIONS):
        return experts_are_transposed(module)
    return None


def experts_are_transposed(module: nn.Module) -> bool:
    declared = getattr(module, "is_transposed", None)
    if isinstance(declared, bool):
        return declared
    gate_up, down = getattr(module, "gate_up_proj", None), getattr(module, "down_proj", None)
    if not (isinstance(gate_up, nn.Parameter) and isinstance(down, nn.Parameter)):
        return False
    # [E, H, 2I] with [E, I, H], as opposed to [E, 2I, H] with [E, H, I].
    return gate_up.shape[1:] == (down.shape[-1], 2 * down.shape[-2])
