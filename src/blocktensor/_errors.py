"""Errors for torch calls. torch raises RuntimeError for bad arguments, so these are caught as either type."""


class ArgumentValueError(RuntimeError, ValueError):
    pass


class ArgumentTypeError(RuntimeError, TypeError):
    pass


class GridWarning(UserWarning):
    """Warns that an op kept every value exact by moving to smaller blocks, which take more scales.

    A write gives it whenever it refines the grid, and a copy when its result is larger than a dense tensor would be.
    `quantize` returns such a tensor to a regular grid.
    """
