"""`general.file_type`, the label by which llama.cpp and model hubs name a file's quantization."""

from collections.abc import Mapping

from gguf import QK_K, GGMLQuantizationType, LlamaFileType

from ..._weights.mixes import FALLBACKS, MIXES, Matrix, formats_for
from ..entries import Entry

# Types that have no label of their own name. Of llama.cpp's mixes, those with the suffix S are closest to one type.
_LABELS = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE", **{f"Q{bits}_K": f"MOSTLY_Q{bits}_K_S" for bits in "345"}}


def _fitted(name: str | None, width: int) -> GGMLQuantizationType | None:
    """The type that a fresh weight in this format gets."""
    if name is None:
        return None
    if name in FALLBACKS and width % QK_K:
        name = FALLBACKS[name]
    return GGMLQuantizationType[name.upper()]


def file_type(entries: Mapping[str, Entry], types: Mapping[str, GGMLQuantizationType | None]) -> LlamaFileType:
    """The single type or the mix that accounts for the most weights of a model under GGUF's names.

    It follows from the tensors alone, so a model keeps its label on the way through other conventions.
    """
    matrices = {name: entry for name, entry in entries.items() if len(entry.shape) > 1 and name.endswith(".weight")}
    counted = {name: entry for name, entry in matrices.items() if entry.layout} or matrices
    candidates: dict[str, list[str | None]] = {
        kind.name: [kind.name.lower()] * len(matrices) for name in counted if (kind := types[name]) is not None
    }
    for mix in MIXES.values():
        candidates[mix.name.upper()] = formats_for(mix, [Matrix([name], each.shape) for name, each in matrices.items()])

    def weights_explained(label: str) -> int:
        chosen = zip(matrices.items(), candidates[label], strict=True)
        return sum(e.numel for (name, e), fmt in chosen if name in counted and types[name] == _fitted(fmt, e.shape[-1]))

    best = max(candidates, key=weights_explained)  # of equals the first, and so a single type before a mix
    return LlamaFileType.__members__.get(_LABELS.get(best, f"MOSTLY_{best}"), LlamaFileType.ALL_F32)
