"""The inference that all rules share: propagating shardings through the letters of an einsum equation."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._specs import KINDS, DistSpec, Plan

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """Describes in einsum notation how an op may be sharded.

    Attributes:
        equation: Such as "mk,kn->mn". Dims with the same letter are sharded alike, and `_` is a dim that cannot be.
        reduce: The kind of Partial result that a sharded letter gives if the outputs lack it. With "statistics", the
            ranks exchange what they need, and the outputs are complete.
        linear: Groups of inputs in which the op is linear: `[[0, 1]]` for `add`, `[[0], [1]]` for `mul`. Partial inputs
            pass through if they make up a whole group, and are reduced first otherwise.
        passes: The kinds of Partial for which `linear` holds.
        addends: Inputs that are added to the result, such as a bias. They must be Partial wherever the result is.
        shapes: The shapes of the outputs, if their letters do not determine them.
        divisible: A map from letters to numbers. Only a mesh dim whose size divides the number may shard that letter.
    """

    equation: str
    reduce: str = "sum"
    linear: Sequence[Sequence[int]] = ()
    passes: Sequence[str] = ("sum", "avg")
    addends: Sequence[int] = ()
    shapes: Sequence[Sequence[int]] | None = None
    divisible: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.equation, str) or not re.fullmatch(r"[a-zA-Z_,]*->[a-zA-Z_,]*", self.equation):
            raise ValueError(f"Rule: bad equation {self.equation!r}; write it as 'mk,kn->mn'")
        if self.reduce not in (*KINDS, "statistics") or not set(self.passes) <= set(KINDS):
            raise ValueError(f"Rule: bad reduce {self.reduce!r} or passes {self.passes!r}; use {', '.join(KINDS)}")
        count = self.equation.partition("->")[0].count(",") + 1
        if not all(
            isinstance(group, Sequence) and set(group) <= set(range(count)) for group in (*self.linear, self.addends)
        ):
            raise ValueError(
                f"Rule: bad linear {self.linear!r} or addends {self.addends!r}; list inputs below {count}, as [[0]]"
            )


_RULES: dict[str, Callable[..., Rule]] = {}


def register_rule(op: str, rule: Rule | Callable[..., Rule]) -> None:
    """Add the rule for an op that has none yet.

    Args:
        op: The op's name. Inside `blocktensor.distributed.rules()`, the rule applies to the torch function so named.
        rule: A `Rule`, or a function `rule(*input_shapes, **attributes)` that returns one.
    """
    if not isinstance(op, str) or not (isinstance(rule, Rule) or callable(rule)):
        raise TypeError(f"register_rule: got {op!r} and {rule!r}; pass a name, and a Rule or a function")
    if op in _RULES:
        raise ValueError(f"register_rule: {op!r} already has a rule; choose another name")
    _RULES[op] = (lambda *shapes, **attributes: rule) if isinstance(rule, Rule) else rule


def rule_for(*ops: str) -> Callable[[Callable[..., Rule]], Callable[..., Rule]]:
    def register(function: Callable[..., Rule]) -> Callable[..., Rule]:
        for op in ops:
            register_rule(op, function)
        return function

    return register


def has_rule(op: str) -> bool:
    return op in _RULES


class _Problem:
    """A rule applied to given shapes on a given mesh."""

    def __init__(
        self, op: str, given: Sequence[DistSpec], mesh_shape: Sequence[int], attributes: dict[str, Any]
    ) -> None:
        if op not in _RULES:
            raise ValueError(
                f"spmd: no rule for {op!r}; add one with register_rule, or use one of {', '.join(sorted(_RULES))}"
            )
        self.op, self.mesh = op, tuple(mesh_shape)
        if not all(isinstance(size, int) and size > 0 for size in self.mesh):
            raise ValueError(f"{op}: mesh_shape is {mesh_shape!r}; give positive sizes")
        self.given = self.checked(given)
        shapes = [spec.shape for spec in self.given]
        try:
            self.rule = _RULES[op](*shapes, **attributes)
        except (TypeError, ValueError, IndexError) as error:
            usage = f"; the rule takes {inspect.signature(_RULES[op])}" * isinstance(error, TypeError)
            raise type(error)(f"{op}: {error}{usage}") from error
        self.inputs, self.outputs = (side.split(",") for side in self.rule.equation.split("->"))
        if list(map(len, self.inputs)) != list(map(len, shapes)):
            raise ValueError(
                f"{op}: shapes {shapes} do not fit {self.rule.equation!r}; pass one letter's worth of dims each"
            )
        self.sizes: dict[str, int] = {}
        for letters, shape in zip(self.inputs, shapes, strict=True):
            for letter, size in zip(letters, shape, strict=True):
                if letter != "_" and self.sizes.setdefault(letter, size) != size:
                    raise ValueError(
                        f"{op}: shapes {shapes} do not fit {self.rule.equation!r}; equal letters need equal sizes"
                    )
        if self.rule.shapes is None and not set("".join(self.outputs)) <= self.sizes.keys():
            raise ValueError(f"{op}: {self.rule.equation!r} does not tell the outputs' sizes; give the Rule its shapes")
        self.shapes = self.rule.shapes or [[self.sizes[letter] for letter in letters] for letters in self.outputs]

    def checked(self, specs: Sequence[DistSpec]) -> tuple[DistSpec, ...]:
        if isinstance(specs, DistSpec) or not all(isinstance(spec, DistSpec) for spec in specs):
            raise TypeError(f"{self.op}: got {specs!r}; pass a list of DistSpecs")
        for spec in specs:
            if max((*spec.dims_mapping, *spec.partial), default=-1) >= len(self.mesh):
                raise ValueError(
                    f"{self.op}: {spec} names a dim that mesh {self.mesh} lacks; use mesh dims below {len(self.mesh)}"
                )
        return tuple(specs)

    def collect(self, operands: Iterable[tuple[str, DistSpec]]) -> dict[str, int]:
        """Assign a mesh dim to each sharded letter. In a conflict the largest tensor wins, so that less data moves."""
        sharding: dict[str, int] = {}
        for letters, spec in sorted(operands, key=lambda operand: -math.prod(operand[1].shape)):
            for letter, mesh_dim in zip(letters, spec.dims_mapping, strict=True):
                is_free = mesh_dim != -1 and letter not in sharding and mesh_dim not in sharding.values()
                if is_free and self._can_shard(letter, self.mesh[mesh_dim]):
                    sharding[letter] = mesh_dim
        return sharding

    def _can_shard(self, letter: str, parts: int) -> bool:
        is_repeated = any(letters.count(letter) > 1 for letters in self.inputs + self.outputs)
        return letter in self.sizes and not is_repeated and self.rule.divisible.get(letter, 0) % parts == 0

    def passing(self, mesh_dim: int) -> Sequence[int]:
        """The inputs that may stay Partial over a mesh dim that shards no letter, because the op is linear in them."""
        for group in self.rule.linear:
            kinds = {self.given[index].partial.get(mesh_dim) for index in group}
            if len(kinds) == 1 and kinds <= set(self.rule.passes):
                return group
        return ()

    def plan(self, sharding: dict[str, int], passes: bool) -> Plan:
        contracted = {letter: mesh_dim for letter, mesh_dim in sharding.items() if letter not in "".join(self.outputs)}
        kind = self.rule.reduce
        if kind == "avg" and any(self.sizes[letter] % self.mesh[mesh_dim] for letter, mesh_dim in contracted.items()):
            kind = "sum"  # with uneven shards a mean of means is wrong, so ranks divide their sums by the global count
        statistics = tuple(sorted(contracted.values())) if kind == "statistics" else ()
        pending = {} if statistics else dict.fromkeys(contracted.values(), kind)
        kept: list[dict[int, str]] = [{} for _ in self.given]
        for mesh_dim in range(len(self.mesh)):
            for index in self.passing(mesh_dim) if passes and mesh_dim not in sharding.values() else ():
                pending[mesh_dim] = kept[index][mesh_dim] = self.given[index].partial[mesh_dim]
        for index in self.rule.addends:
            kept[index] = pending

        def spec(letters: str, shape: Sequence[int], partial: dict[int, str]) -> DistSpec:
            return DistSpec(shape, [sharding.get(letter, -1) for letter in letters], partial)

        inputs = tuple(map(spec, self.inputs, [each.shape for each in self.given], kept))
        outputs = tuple(spec(letters, shape, pending) for letters, shape in zip(self.outputs, self.shapes, strict=True))
        return Plan(self.op, self.mesh, self.given, inputs, outputs, statistics)


def infer(op: str, inputs: Sequence[DistSpec], mesh_shape: Sequence[int], **attributes: Any) -> Plan:
    """Plan an op, given how its inputs are distributed. The names of the op and its attributes are torch's."""
    problem = _Problem(op, inputs, mesh_shape, attributes)
    return problem.plan(problem.collect(zip(problem.inputs, problem.given, strict=True)), passes=True)


def infer_reverse(
    op: str, inputs: Sequence[DistSpec], outputs: Sequence[DistSpec], mesh_shape: Sequence[int], **attributes: Any
) -> Plan:
    """Plan an op so that its outputs are distributed as asked, as far as the op allows. Nothing is left Partial."""
    problem = _Problem(op, inputs, mesh_shape, attributes)
    wanted, shapes = problem.checked(outputs), [tuple(shape) for shape in problem.shapes]
    if [spec.shape for spec in wanted] != shapes:
        raise ValueError(
            f"{op}: the outputs have shapes {[spec.shape for spec in wanted]}; give specs of shapes {shapes}"
        )
    return problem.plan(problem.collect(zip(problem.outputs, wanted, strict=True)), passes=False)
