"""Which weights of a model are sharded for tensor parallelism, and how. Planning needs no process group."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from ..._distributed.placements import chunk_span
from ..weights import experts_are_transposed

# transformers' names for the styles, with the dim of a weight that each cuts.
LINEAR_STYLES = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
EMBEDDING, REPLICATED, EXPERTS = "embedding_rowwise", "replicated_with_grad_allreduce", "experts"
# Our own style, for a row-parallel layer with an act-order weight. A range of its columns holds a part of every group,
# so the weight is cut by outputs instead, and the layer gathers both its input and its output.
GATHERED = "gather_input_and_output"
_FOR_ACT_ORDER = {"rowwise": GATHERED, "rowwise_split_input": "colwise_gather_output"}


class ParameterCut(NamedTuple):
    """How a parameter is sharded along `dim`.

    If that dim holds both gate and up, `pairs` is its unflattened shape: (2, -1) for gate then up, (-1, 2) for
    interleaved.
    """

    dim: int
    pairs: tuple[int, int] | None = None

    def spans(self, size: int, ranks: int, rank: int) -> list[tuple[int, int]]:
        """The start and size of each piece that a rank holds."""
        if self.pairs is None:
            return [chunk_span(size, ranks, rank)]
        start, length = chunk_span(size // 2, ranks, rank)
        return [(start, length), (size // 2 + start, length)] if self.pairs == (2, -1) else [(2 * start, 2 * length)]


def module_styles(model: nn.Module, ranks: int, plan: Mapping[str, str] | None) -> dict[str, str]:
    """The style of each module that is to be changed, by name."""
    plan = (getattr(model, "tp_plan", None) or {}) if plan is None else plan
    if not isinstance(plan, Mapping):
        raise TypeError(f"parallelize: plan is a {type(plan).__name__}; pass a dict from patterns of names to styles")
    modules = dict(model.named_modules())
    # A row-parallel layer consumes the shards of its column-parallel siblings, so all are sharded or none is.
    families: dict[str, dict[str, str]] = defaultdict(dict)
    styles = {name: EXPERTS for name, module in modules.items() if _has_gated_experts(module)}
    for name in modules:
        style = next((style for pattern, style in plan.items() if _matches(name, pattern)), None)
        if style is not None and name not in styles:
            is_alone = style in (EMBEDDING, "colwise_gather_output", "rowwise_split_input")
            families[name if is_alone else name.rpartition(".")[0]][name] = style
    for parent, family in families.items():
        head_size = getattr(modules[parent], "head_dim", None)
        if all(_can_shard(modules[name], style, ranks, head_size) for name, style in family.items()):
            styles.update(family)
    if not styles and not families:
        raise ValueError(
            f"parallelize: {type(model).__name__} has no tensor-parallel plan; pass one, such as "
            "plan={'*.up': 'colwise', '*.down': 'rowwise'}"
        )
    return _with_ties(modules, styles)


def with_act_order(styles: Mapping[str, str], parameters: Collection[str]) -> dict[str, str]:
    """The styles for a model in which the parameters of these names are in act-order."""
    paths = {name.rpartition(".")[0] for name in parameters}
    for path in sorted(path for path in paths if styles.get(path) == EXPERTS):
        raise ValueError(
            f"the experts of {path} are in act-order, so their inputs cannot be sharded; run the model on one rank, "
            "or quantize it again"
        )
    return {path: _FOR_ACT_ORDER.get(style, style) if path in paths else style for path, style in styles.items()}


def _matches(name: str, pattern: str) -> bool:
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def _has_gated_experts(module: nn.Module) -> bool:
    weights = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    is_plain = not getattr(module, "has_post_expert_norm", False) and hasattr(module, "is_concatenated")
    return is_plain and all(isinstance(weight, nn.Parameter) and weight.ndim == 3 for weight in weights)


def _can_shard(module: nn.Module, style: str, ranks: int, head_size: int | None) -> bool:
    if style == EMBEDDING:
        return isinstance(module, nn.Embedding) and type(module).forward is nn.Embedding.forward and not module.max_norm
    if style not in LINEAR_STYLES:
        return style == REPLICATED
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
        return False
    # A shard must hold whole attention heads.
    return head_size is None or module.weight.shape[LINEAR_STYLES[style]] % (head_size * ranks) == 0


def _with_ties(modules: Mapping[str, nn.Module], styles: dict[str, str]) -> dict[str, str]:
    """A tied embedding and head are both cut by rows, or else both stay whole."""
    owners = defaultdict(list)
    for name, module in modules.items():
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter):
            owners[id(weight)].append(name)
    for names in owners.values():
        if len(names) > 1 and any(name in styles for name in names):
            tied = {
                name: EMBEDDING if isinstance(modules[name], nn.Embedding) else "colwise_gather_output"
                for name in names
            }
            if all(styles.get(name, style) == style for name, style in tied.items()):
                can_shard = all(_can_shard(modules[name], style, 1, None) for name, style in tied.items())
                styles = styles | tied if can_shard else {name: styles[name] for name in styles if name not in tied}
            elif len({styles.get(name) for name in names}) > 1:
                raise ValueError(
                    f"parallelize: {' and '.join(names)} share a weight but not a style; give them the same"
                )
    return styles


def parameter_cuts(model: nn.Module, styles: Mapping[str, str]) -> dict[str, ParameterCut]:
    """How each sharded parameter is cut, by name."""
    cuts: dict[str, ParameterCut] = {}
    for path, style in styles.items():
        module = model.get_submodule(path)
        if style == EXPERTS:
            own = expert_cuts(module)
        elif style == REPLICATED:
            own = {}
        else:
            dim = LINEAR_STYLES.get(style, 0)
            own = {"weight": ParameterCut(dim)}
            if dim == 0 and getattr(module, "bias", None) is not None:
                own["bias"] = ParameterCut(0)
        cuts |= {f"{path}.{name}" if path else name: cut for name, cut in own.items()}
    return cuts


def expert_cuts(module: nn.Module) -> dict[str, ParameterCut]:
    """The cuts of stacked experts: each parameter that has the intermediate dim is sharded along it."""
    pairs = (2, -1) if module.is_concatenated else (-1, 2)
    inner, outer = (1, 2) if experts_are_transposed(module) else (2, 1)
    cuts = {"gate_up_proj": (outer, pairs), "gate_up_proj_bias": (1, pairs), "down_proj": (inner, None)}
    return {name: ParameterCut(*cut) for name, cut in cuts.items() if getattr(module, name, None) is not None}
