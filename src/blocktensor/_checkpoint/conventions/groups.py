"""What GPTQ and AWQ share: their settings, and the tensors `scales` and `qzeros`, which have a row for each group.

Their configs override the settings of single modules by regular expressions, and one from a file could backtrack
without end. So none is run. A weight gets the bits and the group size, among those in the config, that fit its tensors.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._packed import Layout
from ..entries import module_of
from ..errors import bad_file, blaming, brief
from ..files.fields import field, read_json
from ..files.locate import GPTQ_CONFIGS
from ..safetensors.settings import Settings
from ..safetensors.stored import FLOATS, Pool, Stored, layout_of
from .dense import WAY_OUT
from .integers import Reader, integer_format

MARK = ".qweight"
_MAX_SCHEMES = 64
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}
# auto-round's `packing_format`, as the method and the checkpoint format that have the same layout.
_AUTO_ROUND = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), ("gptq", "gptq")),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), ("gptq", "gptq_v2")),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), ("awq", "gemm")),
}
_ROTATIONS = ("rotation", "rotation_config", "spinquant_config", "hadamard_config")


def completed(settings: Settings, pool: Pool) -> Settings:
    """Add what quantize_config.json says, and replace auto-round by the method whose layout it has written."""
    if settings.method in (None, "mlx", "gptq", "awq") and pool.ending(MARK):
        path = next((path for name in GPTQ_CONFIGS if (path := settings.path.with_name(name)).exists()), None)
        values = (read_json(path) if path else {}) | settings.values
        values = {_SYNONYMS[key]: value for key, value in values.items() if key in _SYNONYMS} | values
        if values:
            settings = settings._replace(path=settings.path if settings.values or not path else path, values=values)
            with blaming(settings.path):
                method = field(values, "quant_method", str, "awq" if "zero_point" in values else "gptq")
            settings = settings._replace(method=method.lower())
    if settings.method not in ("auto-round", "intel/auto-round"):
        return settings
    with blaming(settings.path):
        backend = field(settings.values, "backend", str, "auto")  # the name of the key in early releases
        packing = field(settings.values, "packing_format", str, backend)
    if packing not in _AUTO_ROUND:
        cause = f"auto-round's packing format {brief(packing)} is not supported"
        raise bad_file(settings.path, cause, "export the model as auto_gptq, auto_awq or llm_compressor")
    method, layout = _AUTO_ROUND[packing]
    return settings._replace(method=method, values=settings.values | {"checkpoint_format": layout})


def layout_name(settings: Settings, default: str) -> str:
    """The name of the tensors' layout, which each library keeps under another key."""
    with blaming(settings.path):
        names = [field(settings.values, key, str, None) for key in ("checkpoint_format", "format", "version")]
    # AutoGPTQ's descendants use "version" for their own release, as in "0.9.1".
    return next((name.lower() for name in names if name and not name[0].isdigit()), default)


class Scheme(NamedTuple):
    bits: int
    group_size: int  # -1 for a whole row
    is_symmetric: bool


class Schemes:
    """The model's scheme and those of its overrides."""

    def __init__(self, settings: Settings, default: Scheme) -> None:
        self._path, values = settings.path, settings.values
        for key in filter(values.get, _ROTATIONS):
            raise bad_file(self._path, f"it has a {key}, and rotated weights are not supported", WAY_OUT)
        if values.get("adapter"):
            raise bad_file(self._path, "it needs an adapter, which is not supported", "remove that key to do without")
        with blaming(self._path, way_out=WAY_OUT):
            self._default = _scheme(values, default)
            self._named: dict[str, Scheme] = {}
            for overrides in (field(values, key, dict, {}) for key in ("dynamic", "extra_config")):
                for key in (key for key in overrides if not key.startswith("-:")):
                    if field(own := field(overrides, key, dict, {}), "bits", int, 0) < 16:  # 16 leaves it dense
                        self._named[key.removeprefix("+:").replace("\\.", ".").strip("^$")] = _scheme(
                            own, self._default
                        )
            self._all = {self._default, *self._named.values()}
            if len(self._all) > _MAX_SCHEMES:
                raise ValueError(f"it has {len(self._all)} schemes, more than the limit of {_MAX_SCHEMES}")

    def __iter__(self) -> Iterator[Scheme]:
        return iter(self._all)

    def choose(self, owner: Stored, geometry: Callable[[Scheme], tuple[int, int] | None]) -> tuple[Scheme, bool]:
        """The scheme of a weight, and whether all that fit agree on symmetry. If they do not, it is a symmetric one.

        `geometry` gives the number of columns and the group size under a scheme, or None if the tensors do not fit it.
        """
        fitting = {scheme: found for scheme in self._all if (found := geometry(scheme)) is not None}
        if (named := self._named.get(module_of(owner.name))) in fitting:
            fitting = {named: fitting[named]}
        if not fitting:
            raise owner.fault(f"and its scales fit no bits and group size that {self._path.name} gives")
        if len({(scheme.bits, found) for scheme, found in fitting.items()}) > 1:
            cause = f"several of its overrides fit {brief(owner.name)}"
            raise bad_file(self._path, cause, "add an override with that module's exact name")
        return max(fitting, key=lambda scheme: scheme.is_symmetric), len({each.is_symmetric for each in fitting}) == 1


def _scheme(values: dict[str, Any], default: Scheme) -> Scheme:
    count, size = field(values, "bits", int, default.bits), field(values, "group_size", int, default.group_size)
    if not 2 <= count <= 8 or not (size == -1 or 0 < size < 1 << 32):
        raise ValueError(f"{brief(count)} bits in groups of {brief(size)} are not supported")
    if not field(values, "data_type", str, "int").startswith(("int", "rtn_int", "opt_rtn_int")):
        raise ValueError(f"the data_type {brief(values['data_type'])} is not supported")
    if field(values, "act_bits", int, 16) < 16:
        raise ValueError("auto-round's quantized activations are not supported")
    has_zero_point = field(values, "zero_point", bool, not default.is_symmetric)
    return Scheme(count, size, field(values, "sym", bool, not has_zero_point))


def group_size_of(scheme: Scheme, columns: int, groups: int) -> int | None:
    """The size of a group, if the scheme gives a row of this length that many."""
    size = columns if scheme.group_size == -1 else min(scheme.group_size, columns)
    return size if size and -(-columns // size) == groups else None


class Groups(NamedTuple):
    """The `scales` and `qzeros` of one weight."""

    scales: Stored  # [groups, out]
    zeros: Stored

    @classmethod
    def take(cls, pool: Pool, owner: Stored) -> "Groups":
        scales = pool.take(f"{module_of(owner.name)}.scales", owner, FLOATS)
        zeros = pool.take(f"{module_of(owner.name)}.qzeros", owner, [owner.dtype])
        for stored in (owner, scales, zeros):
            if len(stored.shape) != 2 or 0 in stored.shape:
                raise stored.fault(f"has shape {list(stored.shape)}, but a matrix with elements is needed")
        if zeros.shape[0] != scales.shape[0]:
            raise zeros.fault(f"has {zeros.shape[0]} groups, but the scales have {scales.shape[0]}")
        return cls(scales, zeros)

    def describe(
        self, scheme: Scheme, is_certain: bool, columns: int, group_size: int, unpack: Callable[[Tensor], Tensor]
    ) -> tuple[Layout, dict[str, Reader]]:
        """The weight's layout, and readers of its parts. `unpack` turns rows of `qzeros` into a byte for each output.

        The files store zero points even if the weight is symmetric. We drop them then, which lets the weight go to
        conventions that have none. If the config is certain of that, only the first group is checked before reading.
        """
        middle = 1 << (scheme.bits - 1)
        is_symmetric = scheme.is_symmetric and bool(
            (unpack(self.zeros.read()[: 1 if is_certain else None]) == middle).all()
        )
        fmt, shape = integer_format(scheme.bits, is_symmetric), (self.scales.shape[1], columns)
        layout = layout_of(self.scales, fmt, shape, (1, group_size), self.scales.dtype)
        if is_symmetric:
            return layout, {"scale": partial(self._symmetric_scales, unpack, middle)}
        return layout, {"scale": self._scales, "zero_point": partial(self._zero_points, unpack, middle)}

    def _scales(self) -> Tensor:
        return self.scales.read().t().contiguous()

    def _symmetric_scales(self, unpack: Callable[[Tensor], Tensor], middle: int) -> Tensor:
        if not bool((unpack(self.zeros.read()) == middle).all()):
            raise self.zeros.fault(f"is not all {middle}, but the config says so", 'set "sym" to false in the config')
        return self._scales()

    def _zero_points(self, unpack: Callable[[Tensor], Tensor], middle: int) -> Tensor:
        return (unpack(self.zeros.read()) - middle).view(torch.int8).t().contiguous()


def refuse_leftovers(pool: Pool) -> None:
    for stored in pool.ending(".act.scales", ".gelu_impl.scales", ".activation_fn.scales"):
        raise stored.fault("divides the output of an activation, which the plain model does not do", WAY_OUT)
    pool.refuse_leftovers([".scales", ".qzeros", ".g_idx", ".weight_packed", ".weight_scale"])


def weight_name(pool: Pool, owner: Stored) -> str:
    name = f"{module_of(owner.name)}.weight"
    if name in pool:
        raise owner.fault(f"stands beside {brief(name)}")
    return name
