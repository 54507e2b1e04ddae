"""How a module says which torch calls it serves. Nothing takes effect until `blocktensor._install` reads its table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from .._torch import OpOverload
from .declare import Op, Result

Kind = Literal["view", "lossless copy", "kernel", "in pieces", "write", "dense"]
Function = TypeVar("Function", bound=Callable[..., Any])


class Handler(NamedTuple):
    """`function(func, *args, **kwargs)` returns the result, a `Call`, or NotImplemented for the dense fallback."""

    kind: Kind
    function: Callable[..., Any]


@dataclass
class Table:
    # Declared ops, by the key under which a traced graph names them.
    ops: dict[str, Op] = field(default_factory=dict)
    # The code for functional aten ops. Their `out=` and in-place forms follow from it.
    handlers: dict[OpOverload, Handler] = field(default_factory=dict)
    # For ops outside aten, which may not be defined until the package that has them is imported.
    namespaces: dict[str, Callable[[OpOverload], Handler | None]] = field(default_factory=dict)
    # For whole torch calls, before torch takes them apart. Each is tried in turn with the call's own arguments, until
    # one returns something other than NotImplemented.
    shortcuts: dict[Callable[..., Any], list[Callable[..., Any]]] = field(default_factory=dict)
    # How `quantize` treats other tensor subclasses, by class name, since importing the classes is slow.
    quantizers: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def op(
        self,
        name: str,
        meta: Callable[..., Result],
        kernel: Callable[..., None],
        trace: Callable[..., Any] | None = None,
    ) -> Op:
        self.ops[name] = Op(name, meta, kernel, trace)
        return self.ops[name]

    def handles(self, kind: Kind, *ops: OpOverload) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            self.handlers.update(dict.fromkeys(ops, Handler(kind, function)))
            return function

        return add

    def shortcut(self, func: Callable[..., Any], function: Callable[..., Any]) -> None:
        self.shortcuts.setdefault(func, []).append(function)

    def include(self, other: "Table") -> None:
        if twice := (self.ops.keys() & other.ops.keys()) | (self.handlers.keys() & other.handlers.keys()):
            raise AssertionError(f"{twice} are in two tables")
        self.ops |= other.ops
        self.handlers |= other.handlers
        self.namespaces |= other.namespaces
        self.quantizers |= other.quantizers
        for func, functions in other.shortcuts.items():
            self.shortcuts.setdefault(func, []).extend(functions)


# The union of all tables, which dispatch reads.
INSTALLED = Table()
