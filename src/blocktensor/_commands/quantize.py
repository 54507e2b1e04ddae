"""`blocktensor quantize`: quantize a model's checkpoint."""

from .._checkpoint.reader import open_model
from .._checkpoint.writer import named_for
from .._models.files.quantize import quantize_files
from .._models.files.whole import check_whole
from .arguments import QuantizeOptions
from .output import Output, Written, written


def quantize(model: str, output: Output, format: str, options: QuantizeOptions) -> Written:
    choices = options.choices(format)
    destination, text = output.destination(model, options.calibration), options.calibration_text()
    check_whole(source := open_model(model))
    source = named_for(source, destination)
    return written(destination, quantize_files(source, destination, choices, text))
