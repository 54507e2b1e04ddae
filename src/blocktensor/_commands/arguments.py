"""Arguments that several commands take, and how they become the library's own types."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from .._formats import dtype_named
from .._models.corpus.text import read_text
from .._models.quantize.choices import Choices
from .._models.quantize.samples import asks_for_own


class QuantizeOptions(NamedTuple):
    """How to quantize a model, apart from the format."""

    block_size: tuple[int, ...] | None = None
    scale_rule: str | None = None
    skip: Sequence[str] = ()
    calibration: str | None = None  # the path of a text file, or "self"

    def choices(self, format: str | None, bits: float | None = None) -> Choices:
        """Raises if the options do not fit the format."""
        return Choices("the options", format, self.block_size, self.scale_rule, self.skip, bits=bits)

    def calibration_text(self) -> str | None:
        """None if there is no calibration, or the model is to write its own samples."""
        if self.calibration is None:
            return None
        hide_loading_bars()
        return None if asks_for_own(self.calibration) else read_text("--calibration", self.calibration)


def dtype_or_none(name: str | None) -> torch.dtype | None:
    return None if name is None else dtype_named(name)


def given_paths(*paths: str | None) -> tuple[Path, ...]:
    return tuple(Path(path).expanduser() for path in paths if path)


def hide_loading_bars() -> None:
    """Turn off the progress bars of transformers. This imports it."""
    import transformers

    transformers.logging.disable_progress_bar()
