"""Wrapping another library's functions while it is being imported."""

from collections.abc import Callable, Mapping
from typing import Any

import wrapt

# A wrapper gets the stock function, the object that it is bound to or None, and the call's args and kwargs.
Stock = Callable[..., Any]


def wrap(owner: object, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """A name that this release of the library lacks is passed over, since an error would break its import."""
    for name, wrapper in wrappers.items():
        if hasattr(owner, name):
            wrapt.wrap_function_wrapper(owner, name, wrapper)
