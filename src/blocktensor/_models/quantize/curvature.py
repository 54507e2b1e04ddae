"""How much the model's output changes when one matrix does, to second order.

For a matrix with inputs x, let g be the gradient at its outputs of a random probe of the model's output. An error E in
the matrix then costs the sum over tokens of (gᵀ E x)², which for a language model is twice the KL divergence. That
Hessian is too large to hold, so it is approximated by a Kronecker product, as in K-FAC and YAQA:

    cost(E) = trace(G E A Eᵀ)        A = Σ |g| x xᵀ        G = Σ g gᵀ / |g|

In both factors a token counts by |g|, and not by its square. Otherwise the few tokens with huge gradients, such as
attention sinks, would decide everything. GPTQ is the special case in which all tokens weigh the same and G is the
identity.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from ... import _torch

# The least that is added to the diagonal of a factor, relative to its mean and relative to each entry. It keeps the
# rounding from relying on correlations that only the calibration text has.
INPUT_DAMPING, OUTPUT_DAMPING = (0.01, 0.03), (0.01, 0.3)
_PIECE = 1 << 19  # values
_BAND = 192  # rows


@dataclass
class Curvature:
    inputs: Tensor | None = None  # A. Its trace is the sum of `rows`.
    outputs: Tensor | None = None  # G, at any scale
    rows: Tensor | None = None  # for each row, the cost of an error of one in all its columns
    count: int = 0  # tokens

    def add_product(self, x: Tensor, gradient: Tensor | None, with_outputs: bool) -> None:
        """Add tokens that a matmul has seen, one in each row. Without a gradient, they all weigh the same."""
        self.count += len(x)
        if gradient is None:
            self.inputs = _add_gram(self.inputs, x, None)
            return
        x_size, g_size = _norms(x), _norms(gradient)
        unit = ((g_size * x_size).square().sum() / (g_size * x_size.square()).sum()).nan_to_num(0, 0)
        self.inputs = _add_gram(self.inputs, x, unit * g_size)
        for sizes, piece in zip(in_pieces(x_size, gradient.shape[1]), in_pieces(gradient), strict=True):
            self.rows = _plus(self.rows, sizes.square() @ piece.float().square())
        if with_outputs:
            self.outputs = _add_gram(self.outputs, gradient, g_size.reciprocal().nan_to_num_(0, 0))

    def add_lookup(self, ids: Tensor, gradient: Tensor, rows: int) -> None:
        """An embedding's columns are its outputs, so there the gradients take the place of the inputs."""
        self.count += len(ids)
        self.inputs = _add_gram(self.inputs, gradient, None)
        squares = _norms(gradient).square()
        self.rows = _plus(self.rows, squares.new_zeros(rows).index_put_((ids,), squares, accumulate=True))


def in_pieces(rows: Tensor, width: int | None = None) -> tuple[Tensor, ...]:
    """On a CPU, a large temporary costs more in page faults than the arithmetic on it does."""
    return rows.split(max(_PIECE // max(width or rows.shape[1], 1), 1)) if rows.is_cpu else (rows,)


def _plus(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)


def _norms(rows: Tensor) -> Tensor:
    return torch.cat([torch.linalg.vector_norm(piece.float(), dim=1) for piece in in_pieces(rows)])


def _add_gram(total: Tensor | None, rows: Tensor, weights: Tensor | None) -> Tensor:
    """Add each row's weighted outer product. Damping hides the errors of bfloat16, so it serves where it is fast."""
    width = rows.shape[1]
    total = rows.new_zeros(width, width, dtype=torch.float32) if total is None else total
    rows = rows if weights is None else rows * weights.sqrt()[:, None]
    rows = rows.bfloat16() if not rows.is_cpu or _torch.cpu_has("avx512_bf16") else rows.float()
    columns, band = rows.t().contiguous(), _BAND if rows.is_cpu else max(width, 1)
    for start in range(0, width, band):  # It is symmetric, so only the bands on and above the diagonal are computed.
        product = columns[start : start + band] @ rows[:, start:]
        total[start : start + band, start:] += product
        total[start + band :, start : start + band] += product[:, band:].t()
    return total


def is_usable(factor: Tensor | None) -> TypeGuard[Tensor]:
    """A factor is divided by its mean diagonal, which may be zero, or have left the range of float32."""
    return factor is not None and 0 < float(factor.diagonal().mean()) < torch.inf and bool(factor.isfinite().all())


class Feedback(NamedTuple):
    """How to compensate errors along one dim of a matrix, whose places are rounded one after another."""

    shares: Tensor  # upper triangular, with a unit diagonal. Row i is how much of its error each place takes on.
    costs: Tensor  # of a squared error in each place after that, relative to the mean cost without feedback


def feedback(factor: Tensor, order: Tensor, count: int, damping: tuple[float, float]) -> Feedback:
    """From the Cholesky factor of the damped inverse, with the places in this order."""
    size, backward = len(factor), order.flip(0)
    # Factoring in reverse order gives the factor of the inverse by one triangular solve.
    flipped = factor[backward][:, backward].div_(factor.diagonal().mean())
    # A factor from few tokens is poorly conditioned, so the damping grows as they get fewer.
    of_mean, of_each = (min(each * max(4 * size / count, 1), 1) for each in damping)
    flipped.diagonal().mul_(1 + of_each).add_(of_mean)
    while (factored := torch.linalg.cholesky_ex(flipped)).info:
        flipped.diagonal().add_(of_mean := 10 * of_mean)
    identity = torch.eye(size, dtype=factor.dtype, device=factor.device)
    upper = torch.linalg.solve_triangular(factored.L.flip(0, 1), identity, upper=True).contiguous()
    pivots = upper.diagonal().clone()
    return Feedback(upper.div_(pivots[:, None]), pivots.square().reciprocal())
