"""`blocktensor inspect`: list a checkpoint's tensors, from its headers alone."""

from .._checkpoint.inventory import Inventory, inventory
from .._checkpoint.reader import open_headers

__all__ = ["Inventory", "inspect"]


def inspect(path: str) -> Inventory:
    with open_headers(path) as checkpoint:
        return inventory(checkpoint)
