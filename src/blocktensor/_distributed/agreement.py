"""Making sure that ranks agree on a call, before they send anything whose size depends on it.

gloo aborts the process when message sizes differ, and a rank that raises alone leaves the others waiting. So each rank
first checks its own arguments and sums them up as facts, and the ranks compare a digest of those, which has a fixed
size. Only if the digests differ do the facts themselves travel, for the error message. All ranks then raise, having
run the same collectives, so the group stays usable.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._packed import Layout
from .._tensor import BlockTensor

# What the ranks must agree on, keyed by the words for it in an error message. Values are compared as text.
Facts = dict[str, object]
# One group, or one for each dim of a mesh. Exchanging over each in turn reaches every rank of the mesh.
Groups = Sequence[dist.ProcessGroup]

FAILED = 0  # the digest of a rank whose own checks have failed


def format_facts(tensor: Tensor, owner: str = "the") -> Facts:
    fmt = tensor.format if isinstance(tensor, BlockTensor) else None
    return {f"{owner} format": fmt.name if fmt else "dense", f"{owner} format's definition": fmt}


def tensor_facts(tensor: Tensor, owner: str = "the") -> Facts:
    return format_facts(tensor, owner) | {f"{owner} dtype": tensor.dtype, f"{owner} shape": tuple(tensor.shape)}


def grid_facts(layout: Layout, owner: str = "the") -> Facts:
    return {
        f"{owner} block size": tuple(axis.block for axis in layout.grid),
        f"{owner} phase": tuple(axis.phase for axis in layout.grid),
        f"{owner} outer grid": [tuple(axis) for axis in layout.outer_grid],
        f"{owner} types of scales": layout.part_dtypes,
    }


def as_text(op: str, facts: Facts) -> dict[str, str]:
    return {"the call": op} | {name: str(value) for name, value in facts.items()}


def digest(op: str, facts: Facts) -> int:
    """A hash of the call, as a positive number that fits an int64."""
    text = ascii(sorted(as_text(op, facts).items()))
    return 1 + int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


@contextmanager
def agreed(op: str, groups: Groups) -> Iterator[Facts]:
    """The body fills in this rank's facts. Every rank raises if they differ, or if the body raises on any rank.

    The body must not communicate, unless no rank can fail before it has done so.
    """
    facts: Facts = {}
    try:
        yield facts
    except Exception as error:
        _is_common(FAILED, groups)
        report_failure(error, groups)
        raise
    if groups and not _is_common(digest(op, facts), groups):
        raise disagreement(op, facts, groups)


def _is_common(value: int, groups: Groups) -> bool:
    highest, lowest = value, value
    for group in groups:
        bounds = torch.tensor([highest, -lowest], dtype=torch.int64, device=_torch.message_device(group))
        group.allreduce(bounds, dist.ReduceOp.MAX).wait()
        highest, negated = bounds.tolist()
        lowest = -negated
    return highest == lowest


def report_failure(error: Exception, groups: Groups) -> None:
    """Send this rank's error to the others. It is the collective that matches their call of `disagreement`."""
    _gather_reports(f"{type(error).__name__}: {error}", groups)


def disagreement(op: str, facts: Facts, groups: Groups) -> ValueError:
    """The error to raise once the digests are known to differ. This is a collective."""
    return explain(op, _gather_reports(as_text(op, facts), groups))


def explain(op: str, reports: dict[int, str | dict[str, str]]) -> ValueError:
    """The error that names the first failure, or else the first difference, in the ranks' reports."""
    described = {}
    for rank, report in sorted(reports.items()):
        if isinstance(report, str):
            return ValueError(f"{op}: the call failed on rank {rank} ({report}); correct it there")
        described[rank] = report
    (first, expected), *others = described.items()
    rank, found = next((rank, found) for rank, found in others if found != expected)
    name = next(name for name in expected | found if found.get(name) != expected.get(name))
    return ValueError(
        f"{op}: {name} is {found.get(name, 'missing')} on rank {rank}, but {expected.get(name, 'missing')} on "
        f"rank {first}; make them agree"
    )


def _gather_reports(report: str | dict[str, str], groups: Groups) -> dict[int, str | dict[str, str]]:
    """Each rank's failure or facts, by its rank in the world."""
    reports = {dist.get_rank(): report}
    for group in groups:
        theirs = [reports] * group.size()
        dist.all_gather_object(theirs, reports, group)
        reports = {rank: each for known in theirs for rank, each in known.items()}
    return reports
