"""Which elements share a scale, and how that changes when data moves. Integer arithmetic only."""

from .axis import Axis, Box, Grid, counts, make_grid, whole_box, whole_grid

__all__ = ["Axis", "Box", "Grid", "counts", "make_grid", "whole_box", "whole_grid"]
