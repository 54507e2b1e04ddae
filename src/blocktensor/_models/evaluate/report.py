"""The scores of `eval` as a table, and as one HTML page that needs no other file."""

import html
import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

from ..quantize.summary import format_size
from .evaluation import Score

HEADER = ("format", "bits", "size", "KL", "± s.e.", "perplexity", "top-1", "tokens/s")
_LONGEST = 40  # characters of a name in a legend
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
h1, p { overflow-wrap: anywhere; }
div { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
svg { width: 100%; height: auto; }
"""


def cells(score: Score) -> tuple[str, ...]:
    rate = "" if score.tokens_per_second is None else f"{score.tokens_per_second:.1f}"
    numbers = (
        f"{score.kl:.4f}",
        f"{score.kl_standard_error:.4f}",
        f"{score.perplexity:.2f}",
        f"{score.top1_agreement:.1%}",
    )
    return (score.format, f"{score.bits_per_weight:.2f}", format_size(score.bytes), *numbers, rate)


def _axes() -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 4.2), layout="constrained").subplots()
    axes.grid(alpha=0.3)
    return axes


def _look(index: int) -> dict[str, str]:
    return {"color": f"C{index % 10}", "marker": "os^Dv"[index // 10 % 5]}


def _svg(axes: Any, scores: Sequence[Score], values: Sequence[float], label: str) -> str:
    from matplotlib import rc_context
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    if any(value > 0 for value in values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, place: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    # A name may be a user's path. matplotlib would read a $ in it as a formula, and hide it for a leading underscore.
    settings = {"svg.fonttype": "none", "svg.hashsalt": label, "text.parse_math": False}
    with rc_context(settings), io.StringIO() as text, warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        names = [each.format if len(each.format) <= _LONGEST else f"…{each.format[1 - _LONGEST :]}" for each in scores]
        axes.figure.legend(axes.containers or axes.lines, names, loc="outside right upper", frameon=False)
        axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return re.sub(r"(?s).*?<svg", f'<svg role="img" aria-label="{label}"', text.getvalue(), count=1)


def _quality_plot(scores: Sequence[Score]) -> str:
    axes = _axes()
    for index, score in enumerate(scores):
        axes.errorbar(
            score.bytes / 1e6,
            score.kl,
            score.kl_standard_error,
            capsize=3,
            linestyle="",
            **_look(index),
        )
    axes.set(xlabel="size of the model, MB", ylabel="KL divergence, nats per token")
    return _svg(axes, scores, [score.kl for score in scores], "KL divergence against size")


def _layer_plot(scores: Sequence[Score]) -> str:
    axes = _axes()
    for index, score in enumerate(scores):
        axes.plot([100 * error for error in score.layer_errors.values()], markersize=3, **_look(index))
    axes.set(xlabel="layer", ylabel="relative error of the weights, %")
    axes.xaxis.get_major_locator().set_params(integer=True)
    return _svg(axes, scores, [error for score in scores for error in score.layer_errors.values()], "Error by layer")


def page(title: str, method: str, scores: Sequence[Score]) -> str:
    """The first score is the original's."""

    def row(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>\n"

    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{html.escape(title)}</title>
<style>{_STYLE}</style>
<h1>{html.escape(title)}</h1>
<p>{html.escape(method)}</p>
<div><table>
{row("th", HEADER)}{"".join(row("td", cells(score)) for score in scores)}</table></div>
<p>KL is the divergence of the model's predictions from the original's, so lower is better. Top-1 is how often both
favour the same token. Bits are per quantized weight, scales included.</p>
<h2>Quality against size</h2>
{_quality_plot(scores[1:])}
<h2>Error by layer</h2>
{_layer_plot(scores[1:])}
</html>
"""
