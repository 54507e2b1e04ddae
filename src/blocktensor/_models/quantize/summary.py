"""What quantizing did to a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

SKIPPED = "`skip` names it"


class LeftDense(NamedTuple):
    name: str
    reason: str


class WeightSummary(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: str | None  # None if skipped
    bytes_before: int
    bytes_after: int
    error: float | None  # relative L2; None if skipped or on the meta device


@dataclass(frozen=True)
class Summary:
    """A row per weight, and the size of all the model's parameters. Prints as a table."""

    weights: tuple[WeightSummary, ...]
    bytes_before: int
    bytes_after: int
    left_dense: tuple[LeftDense, ...] = ()  # the parameters of two or more dims that are not quantized

    def __str__(self) -> str:
        rows = [("weight", "shape", "format", "before", "after", "error")]
        for weight in self.weights:
            sizes = map(format_size, (weight.bytes_before, weight.bytes_after))
            error = "" if weight.error is None else f"{weight.error:.2%}"
            rows.append((weight.name, "x".join(map(str, weight.shape)), weight.format or "skipped", *sizes, error))  # type: ignore[arg-type]
        rows.append(("all parameters", "", "", format_size(self.bytes_before), format_size(self.bytes_after), ""))
        notes = grouped([each for each in self.left_dense if each.reason != SKIPPED])
        return "\n".join([table(rows, "<<<>>>"), *(f"left dense: {note}" for note in notes)])

    __repr__ = __str__


def grouped(rows: Sequence[LeftDense]) -> list[str]:
    """A phrase for each reason, which names the first parameter that it applies to."""
    names: dict[str, list[str]] = {}
    for name, reason in rows:
        names.setdefault(reason, []).append(name)
    return [
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}" for reason, (first, *others) in names.items()
    ]


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    widths = [min(max(map(len, column)), 120) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    )


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95 or unit == "GB":
            break
        size /= 1000
    return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
