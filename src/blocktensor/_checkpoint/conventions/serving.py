"""What the conventions for inference servers share: which weights vLLM quantizes and fuses, and how configs name them.

A config must serve two loaders. transformers matches the names of its modules, which often differ from those in the
file. vLLM translates the file's names, and looks up a layer's experts by the projections of the first one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..._weights.fusion import VLLM_FUSED_GROUPS
from .. import structure
from ..entries import CACHE_ZERO_POINTS, Checkpoint, Entry, leaf_of, module_of
from ..target import Group, Notes, Target

# Matrices that servers do not run through their quantized linear layers, even where transformers has an `nn.Linear`.
_NOT_LINEAR = re.compile(
    r"(.*\.)?(\w*embed(ding)?s?|embed_\w+|token_embd|wte|wpe|shared|relative_attention_bias|lm_head|output"
    r"|gate|router(\.\w+)?|shared_expert_gate)"
)
_EXPERT = re.compile(r"((?:.*\.)?experts)\.\d+\.\w+\.weight")
_EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_FUSED = {member: group for group in VLLM_FUSED_GROUPS for member in group}
_MADE_FOR_SERVERS = ("compressed-tensors", "fp8", "modelopt")


def fused_with(name: str) -> tuple[str, ...]:
    """The layers, in order, of the group that vLLM fuses this weight into."""
    return _FUSED.get(leaf_of(module_of(name)), ()) if leaf_of(name) == "weight" else ()


def experts_of(name: str) -> str | None:
    """The module of all the layer's experts, if this is the weight of a single one."""
    match = _EXPERT.fullmatch(name)
    return match[1] if match else None


def has_cache_zero_points(entries: Mapping[str, Entry]) -> bool:
    """Whether the KV cache's scales need zero points, which vLLM does not apply. Some files store them as zeros."""
    points = (entry for name, entry in entries.items() if leaf_of(name) in CACHE_ZERO_POINTS)
    return any(bool(entry.read().float().any()) for entry in points)


class Serving(Target):
    needs_config = True
    budget_formats = ("int4_sym", "int4", "mxfp4", "nvfp4", "int8", "fp8_block")

    def __init__(self, source: Checkpoint, notes: Notes) -> None:
        super().__init__(source, notes)
        self.structure = structure.describe_model(source)

    def dense_reason(self, name: str, entry: Entry, is_fresh: bool) -> str | None:
        assert entry.layout is not None
        if len(entry.shape) > 2:
            # Unless it is fresh, `objection` refuses it: dequantized experts would be most of the model.
            return f"{self.name} cannot hold this model's stacked experts" if is_fresh else None
        if self.source.config is not None and len(entry.shape) == 2 and entry.layout.dim == 0:
            return f"{self.name} holds no weights of shape [in, out], such as those of Conv1D"
        is_linear = len(entry.shape) == 2 and leaf_of(name) == "weight" and not _NOT_LINEAR.fullmatch(module_of(name))
        if not is_linear or name in self.structure.not_linear:
            return f"{self.name} quantizes no embeddings, heads, routers or other layers that are not linear"
        if name in self.structure.outlying and self.may_choose(is_fresh):
            return "vLLM runs many heads, projectors and vision or audio towers only unquantized"
        return None

    def may_choose(self, is_fresh: bool) -> bool:
        """Whether caution may keep a weight dense. Whoever quantized a checkpoint for a server has already chosen."""
        return is_fresh or self.source.convention not in _MADE_FOR_SERVERS

    def groups(self, entries: Mapping[str, Entry]) -> list[Group]:
        experts, fused = defaultdict(list), defaultdict(list)
        for name in entries:
            if layer := experts_of(name):
                experts[layer].append(name)
            if members := fused_with(name):
                fused[module_of(module_of(name)), members].append(name)
        return [
            *(Group(names, "a layer's experts", shares_outer_scale=False) for names in experts.values()),
            *(
                Group(names, " and ".join(leaf_of(module_of(name)) for name in names), shares_outer_scale=True)
                for names in fused.values()
                if len(names) > 1
            ),
        ]

    def module_names(self, weights: Iterable[str]) -> list[str]:
        """The names that either loader has for the modules of these tensors."""
        modules = self.structure.modules
        return list(dict.fromkeys(each for name in weights for each in (module_of(name), *modules.get(name, ()))))

    def dense_modules(self, entries: Mapping[str, Entry]) -> list[str]:
        """The modules that a config lists as not quantized, under each name that a loader may ask for."""
        quantized = set(self.module_names(name for name, entry in entries.items() if entry.layout))
        dense = {name: entry.shape for name, entry in entries.items() if entry.layout is None}
        # Only a `weight` stands for its module. transformers would skip all the layers below the owner of an `A_log`.
        names = [module_of(name) for name, shape in dense.items() if len(shape) == 2 and leaf_of(name) == "weight"]
        own = [module for module in self.structure.replaceable if module not in quantized]
        names += [*own, *self._in_other_classes(own, quantized), "lm_head"]  # a tied head has no tensor
        for stack in self.dense_stacks(entries):
            names += [stack, *(f"{stack}.0.{projection}" for projection in _EXPERT_PROJECTIONS)]
        return list(dict.fromkeys(names))

    def dense_stacks(self, entries: Mapping[str, Entry]) -> list[str]:
        """The modules of experts that have no tensors of their own."""
        stacks = (name for name, entry in entries.items() if entry.layout is None and len(entry.shape) == 3)
        return [module for module in self.module_names(stacks) if leaf_of(module) == "experts"]

    def _in_other_classes(self, modules: list[str], quantized: set[str]) -> list[str]:
        """The names in the bare model if the checkpoint's model has a head, and the other way round."""
        if not self.structure.base_prefix:
            return []
        prefix = f"{self.structure.base_prefix}."
        if not any(module.startswith(prefix) for module in self.structure.replaceable):
            return [prefix + module for module in modules]
        bare = (module.removeprefix(prefix) for module in modules if module.startswith(prefix))
        # For FP8, transformers skips every module whose name ends in a listed one.
        ends = {module[start:] for module in quantized if not experts_of(f"{module}.weight") for start in _dots(module)}
        return [module for module in bare if module not in ends]


def _dots(name: str) -> list[int]:
    return [match.end() for match in re.finditer(r"\.", name)]
