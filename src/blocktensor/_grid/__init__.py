"""Which elements share a scale, and how that changes when data moves. Integer arithmetic only."""

from .axis import Axis, Grid, counts, make_grid, whole_grid

__all__ = ["Axis", "Grid", "counts", "make_grid", "whole_grid"]
