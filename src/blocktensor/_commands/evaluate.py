"""`blocktensor eval`: measure what each format costs a language model."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from .._checkpoint.files.output import check_output, check_writable, staged
from .._checkpoint.files.progress import Bar
from .._checkpoint.reader import open_model
from .._models.cache.store import parse_formats
from .._models.corpus import text
from .._models.generate.preparing import check_generates_text, checked_device
from .arguments import QuantizeOptions, given_paths, hide_loading_bars

if TYPE_CHECKING:
    from .._models.evaluate.evaluation import Score


class ReportFile(NamedTuple):
    """A checked place for the HTML report. It is written in a separate step, so that the scores can print first."""

    path: Path
    overwrite: bool
    inputs: Sequence[Path]

    def write(self, title: str, method: str, scores: "Sequence[Score]") -> None:
        from .._models.evaluate import report

        page = report.page(title, method, scores)
        with staged(self.path, True, self.overwrite, self.inputs) as draft:
            draft.write_text(page, "utf-8")


class Evaluation(NamedTuple):
    scores: "list[Score]"  # the original model's first
    rows: list[tuple[str, ...]]  # the scores as the cells of a table, under a header
    windows: int
    window_size: int
    report: ReportFile | None


def evaluate(
    model: str,
    formats: Sequence[str],
    text_path: str,
    options: QuantizeOptions,
    *,
    against: Sequence[str] = (),
    cache: str | None = None,
    device: str | None = None,
    max_windows: int,
    window_size: int,
    report_path: str | None = None,
    overwrite: bool = False,
) -> Evaluation:
    for name in formats:
        options.choices(name)
    if cache is not None:
        parse_formats("--cache", cache)
    target = checked_device("--device", device or "cpu")
    measured, calibration = text.read_text("--text", text_path), options.calibration_text()
    checkpoint, report_file = open_model(model), None
    others = {name: open_model(name) for name in against}
    if report_path:
        inputs = [path for each in (checkpoint, *others.values()) for path in each.inputs]
        inputs += given_paths(text_path, options.calibration)
        report_file = ReportFile(check_output(report_path, True, overwrite, inputs), overwrite, inputs)
        check_writable(report_file.path)

    from .._models.evaluate import evaluation, report  # these import transformers, which takes seconds
    from .._models.evaluate.others import check_comparable
    from .._models.hf import loading

    hide_loading_bars()
    tokenizer, outline = loading.tokenizer_from(checkpoint), loading.skeleton(checkpoint)
    check_generates_text(model, outline)
    if outline.config.is_encoder_decoder:
        raise ValueError(f"{model}: {type(outline).__name__} does not continue text; use a causal language model")
    windows = text.windows("--text", text.tokenize(tokenizer, measured), outline.config, max_windows, window_size)
    for other in others.values():
        check_comparable(other, outline, tokenizer)
    samples: list[Tensor] | None = None if options.calibration is None else []
    if calibration is not None:
        samples = text.calibration_windows("--calibration", text.tokenize(tokenizer, calibration), outline.config)
    steps = evaluation.evaluate(
        checkpoint,
        tokenizer,
        windows,
        formats,
        others,
        cache,
        target,
        samples,
        block_size=options.block_size,
        scale_rule=options.scale_rule,
        skip=options.skip,
    )
    scores = list(Bar(steps, desc="evaluating", total=max(len(formats) + len(others), 1) + 1, unit="model"))
    rows = [report.HEADER, *map(report.cells, scores)]
    return Evaluation(scores, rows, len(windows), windows[0].shape[1], report_file)
