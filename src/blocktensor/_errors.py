"""Errors for torch calls. torch raises RuntimeError for bad arguments, so these are caught as either type."""


class ArgumentValueError(RuntimeError, ValueError):
    pass


class ArgumentTypeError(RuntimeError, TypeError):
    pass


class GridWarning(UserWarning):
    """Values were kept exact at the price of more scales."""
