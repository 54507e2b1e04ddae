"""What a model's modules say about its tensors, which the names in a file cannot.

Only transformers knows the modules, and this layer does not import it. `install` sets the function that asks it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .entries import Checkpoint


class Structure(NamedTuple):
    """The keys and the sets are names of the file's tensors. The default knows nothing."""

    modules: Mapping[str, Sequence[str]] = {}  # the modules that a matrix is loaded into
    replaceable: Sequence[str] = ()  # the linear layers and the experts, which a loader quantizes unless told not to
    not_linear: frozenset[str] = frozenset()  # embeddings, and what is tied to one, routers, and the like
    outlying: frozenset[str] = frozenset()  # linear layers outside the stack of layers, or in a vision or audio tower
    separable: frozenset[str] = frozenset()  # stacks of experts that may also be stored as a matrix for each
    in_float32: frozenset[str] = frozenset()  # what transformers keeps in float32, and so never runs in FP8
    of_subclasses: frozenset[str] = frozenset()  # linear layers of a class that transformers has no FP8 form of
    base_prefix: str = ""  # what a model with a head puts before the names of the bare model
    needs_plain_weights: bool = False  # the model fails to load unless its linear layers have a `weight`


describe_model: Callable[[Checkpoint], Structure] = lambda checkpoint: Structure()  # noqa: E731
