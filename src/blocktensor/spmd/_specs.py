"""How a tensor is distributed over a mesh, and the plan for one op."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

KINDS = ("sum", "avg", "max", "min", "prod", "any", "all")


@dataclass(frozen=True, init=False)
class DistSpec:
    """Describes how a tensor is distributed over a device mesh.

    Attributes:
        shape: The global shape.
        dims_mapping: For each tensor dim, the mesh dim that shards it as `torch.chunk` would, or -1 for none.
        partial: A map from mesh dims to the reduction that the ranks' values still await over them: "sum", "avg",
            "max", "min", "prod", "any" or "all".
    """

    shape: tuple[int, ...]
    dims_mapping: tuple[int, ...]
    partial: Mapping[int, str]

    def __init__(
        self, shape: Sequence[int], dims_mapping: Sequence[int] | None = None, partial: Mapping[int, str] | None = None
    ) -> None:
        try:
            sizes = tuple(map(operator.index, shape))
            mapping = (-1,) * len(sizes) if dims_mapping is None else tuple(map(operator.index, dims_mapping))
            pending = {operator.index(mesh_dim): kind for mesh_dim, kind in sorted(dict(partial or {}).items())}
        except (TypeError, ValueError):
            raise TypeError(
                f"DistSpec: got {shape!r}, {dims_mapping!r}, {partial!r}; pass two lists of integers and a dict"
            ) from None
        used = [mesh_dim for mesh_dim in mapping if mesh_dim != -1] + list(pending)
        if len(mapping) != len(sizes) or min((*sizes, *used), default=0) < 0:
            raise ValueError(
                f"DistSpec: dims_mapping {mapping} does not fit shape {sizes}; give a mesh dim or -1 per dim"
            )
        if len(set(used)) != len(used):
            raise ValueError(f"DistSpec: {mapping} and {pending} use a mesh dim twice; use each at most once")
        if not all(kind in KINDS for kind in pending.values()):
            raise ValueError(f"DistSpec: partial is {pending}; use one of {', '.join(KINDS)}")
        vars(self).update(shape=sizes, dims_mapping=mapping, partial=pending)

    def __hash__(self) -> int:
        return hash((self.shape, self.dims_mapping, tuple(self.partial.items())))

    def __str__(self) -> str:
        return f"shape {list(self.shape)}, mapping {list(self.dims_mapping)}" + f", partial {self.partial}" * bool(
            self.partial
        )

    def dim_cut_by(self, mesh_dim: int) -> int | None:
        """Return the tensor dim that this mesh dim shards, or None."""
        return self.dims_mapping.index(mesh_dim) if mesh_dim in self.dims_mapping else None


@dataclass(frozen=True)
class Plan:
    """How to run one op on a mesh: redistribute the inputs from `given` to `inputs`, and then run it on each rank.

    Attributes:
        op: The name of the op.
        mesh_shape: The size of each mesh dim.
        given: How the inputs are distributed now.
        inputs: How the inputs must be distributed for the op.
        outputs: How the results are then distributed.
        statistics: The mesh dims over which the ranks also exchange a few numbers for each result, as `var` needs.
    """

    op: str
    mesh_shape: tuple[int, ...]
    given: tuple[DistSpec, ...]
    inputs: tuple[DistSpec, ...]
    outputs: tuple[DistSpec, ...]
    statistics: tuple[int, ...] = ()

    @property
    def collectives(self) -> list[str]:
        """A description of each collective that the plan needs. Sharding a replicated tensor needs none."""
        steps = [
            f"{name} of input {index} over mesh dim {mesh_dim}"
            for index, (old, new) in enumerate(zip(self.given, self.inputs, strict=True))
            for mesh_dim, size in enumerate(self.mesh_shape)
            if size > 1 and (name := _collective(old, new, mesh_dim))
        ]
        return steps + [f"all_reduce of statistics over mesh dim {mesh_dim}" for mesh_dim in self.statistics]

    def __str__(self) -> str:
        lines = [f"{self.op} on a mesh of {self.mesh_shape}"]
        for index, (old, new) in enumerate(zip(self.given, self.inputs, strict=True)):
            lines.append(f"input {index}: {old}" + f" -> {str(new).partition('], ')[2]}" * (old != new))
        lines += self.collectives or ["no collectives"]
        return "\n  ".join(lines + [f"output {index}: {spec}" for index, spec in enumerate(self.outputs)])


def _collective(old: DistSpec, new: DistSpec, mesh_dim: int) -> str | None:
    source, target = old.dim_cut_by(mesh_dim), new.dim_cut_by(mesh_dim)
    if mesh_dim in old.partial and old.partial[mesh_dim] != new.partial.get(mesh_dim):
        return f"{'all_reduce' if target is None else 'reduce_scatter'}({old.partial[mesh_dim]})"
    if source is not None and source != target:
        return "all_gather" if target is None else "all_to_all"
    return None
