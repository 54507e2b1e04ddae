"""Plain safetensors."""

from ..entries import Entry, module_of
from ..errors import bad_file, brief
from ..safetensors.settings import Settings
from ..safetensors.stored import Pool
from ..target import Target

NAME = "dense"
# Unsupported conventions, recognized by the names of their tensors.
_OTHERS = {
    "HQQ": (".W_q",),
    "EXL2 or EXL3": (".q_invperm", ".trellis"),
}
WAY_OUT = "start from the model's unquantized checkpoint"


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    for convention, marks in _OTHERS.items():
        for stored in pool.ending(*marks):
            raise bad_file(stored.path, f"{brief(stored.name)} is of {convention}, which is not supported", WAY_OUT)
    for stored in pool.ending(".weight"):
        scales = (f"{module_of(stored.name)}.{leaf}" for leaf in ("weight_scale", "scales", "scale"))
        if stored.dtype.itemsize == 1 or not stored.dtype.is_floating_point:
            if any(name in pool for name in scales):
                raise stored.fault("is quantized, but nothing says how", "put the model's config.json beside it")
            if settings.path.exists():
                raise stored.fault("holds codes, but neither its scale nor the convention is given")
    for stored in pool.ending(".weight_packed", "_weight_qdata", ":codes", ".qweight", ".qzeros", ".g_idx"):
        raise stored.fault("is quantized, but nothing says how", "use the original files, with their config.json")
    return {}


class Dense(Target):
    name = NAME

    def dense_reason(self, name: str, entry: Entry, is_fresh: bool) -> str:
        return "the target is dense"

    def keeps(self, scale_name: str, weight: Entry | None) -> bool:
        return not self.source.is_quantized
