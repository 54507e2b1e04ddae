"""Picking one option from each of several lists, for the least total cost within a number of bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FULL = 0.99  # A result this close to the budget is preferred to a smaller one.
# Sizes are rounded up to cells. With this many for each list, that wastes at most half a percent of the budget.
_CELLS_PER_LIST, _LEAST_CELLS = 200, 1 << 14


class Option(NamedTuple):
    nbytes: int
    cost: float


def cheapest(lists: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """The index of the option from each list, by dynamic programming. The smallest options must fit together."""
    floors = [min(option.nbytes for option in options) for options in lists]
    spare = budget - sum(floors)
    assert spare >= 0
    cell = max(-(-spare // max(_CELLS_PER_LIST * len(lists), _LEAST_CELLS)), 1)
    widths = [[-(-(each.nbytes - floor) // cell) for each in own] for own, floor in zip(lists, floors, strict=True)]
    # For each number of cells: the least cost of filling exactly that many, and the true size of that choice.
    count = spare // cell + 1
    costs, sizes, picks = np.full(count, np.inf), np.zeros(count, np.int64), np.zeros((len(lists), count), np.uint8)
    costs[0] = 0
    for options, own_widths, picked in zip(lists, widths, picks, strict=True):
        old_costs, old_sizes, costs, sizes = costs, sizes, np.full(count, np.inf), sizes.copy()
        for index, (option, width) in enumerate(zip(options, own_widths, strict=True)):
            if width < count:
                tried = old_costs[: count - width] + option.cost
                is_better = tried < costs[width:]
                np.copyto(costs[width:], tried, where=is_better)
                np.copyto(sizes[width:], old_sizes[: count - width] + option.nbytes, where=is_better)
                picked[width:][is_better] = index
    is_full = np.isfinite(costs) & (sizes >= FULL * budget)
    place, chosen = int(np.where(is_full | ~is_full.any(), costs, np.inf).argmin()), []
    for own_widths, picked in zip(reversed(widths), picks[::-1], strict=True):
        chosen.append(int(picked[place]))
        place -= own_widths[chosen[-1]]
    return chosen[::-1]
