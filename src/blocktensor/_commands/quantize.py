"""`blocktensor quantize`: quantize a model's checkpoint."""

import warnings

from .._checkpoint.reader import open_model
from .._checkpoint.writer import named_for
from .._models.files.quantize import quantize_files
from .._models.files.whole import check_whole
from .._models.generate.preparing import checked_device
from .arguments import QuantizeOptions, hide_loading_bars
from .output import Output, Written, written


def quantize(
    model: str,
    output: Output,
    format: str | None,
    options: QuantizeOptions,
    bits: float | None = None,
    device: str | None = None,
) -> Written:
    choices, place = options.choices(format, bits), None if device is None else checked_device("--device", device)
    if bits is not None:
        hide_loading_bars()
    destination, text = output.destination(model, options.calibration), options.calibration_text()
    check_whole(source := open_model(model))
    source = named_for(source, destination)
    calibrates = options.calibration is not None or bits is not None
    if place is not None and not calibrates:
        warnings.warn("--device has no effect without --calibration or --bits", stacklevel=1)
    return written(destination, quantize_files(source, destination, choices, calibrates, text, place))
