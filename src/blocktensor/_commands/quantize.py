"""`blocktensor quantize`: quantize a model's checkpoint."""

from .._checkpoint.reader import open_model
from .._checkpoint.writer import named_for
from .._models.files.quantize import quantize_files
from .arguments import QuantizeOptions
from .output import Output, Written, written


def quantize(model: str, output: Output, format: str, options: QuantizeOptions) -> Written:
    choices = options.choices(format)
    destination, text = output.destination(model, options.calibration), options.calibration_text()
    source = named_for(open_model(model), destination)
    return written(destination, quantize_files(source, destination, choices, text))
