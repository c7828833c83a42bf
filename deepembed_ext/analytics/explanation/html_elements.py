"""The elements of a self-contained HTML page. All text is escaped here."""

import io
import warnings
from collections.abc import Callable, Iterable
from html import escape
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .plotting import format_value

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 62rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.7rem; margin-bottom: 0 }
h2 { font-size: 1.25rem; margin: 2.5rem 0 0; padding-top: 1rem; border-top: 1px solid #ddd }
p { color: #555; max-width: 48rem; margin-top: .3rem }
.row { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem; align-items: flex-start }
.table { overflow: auto; max-width: 100%; max-height: 32rem; margin: .5rem 0 }
figure { margin: 0; max-width: 100% }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600 }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #e5e5e5; text-align: left }
th { position: sticky; top: 0; background: #f4f4f4 }
.number { text-align: right }
summary { cursor: pointer; color: #2f6db3 }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# Text is not converted to paths, so it is searchable. The fixed salt makes the SVG ids repeatable.
_RC_PARAMS: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "deepembed",
    "svg.image_inline": True,
    "text.usetex": False,
    "font.size": 9,
}


def render_page(title: str, elements: Iterable[str]) -> str:
    head = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>",
    ]
    return "\n".join([*head, *elements, "</html>\n"])


def render_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def render_section(title: str, description: str, *elements: str) -> str:
    return "\n".join([f"<h2>{escape(title)}</h2>", render_paragraph(description), *elements])


def render_row(elements: Iterable[str]) -> str:
    return f'<div class="row">{"".join(elements)}</div>'


def render_details(summary: str, element: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{element}</details>"


def render_table(frame: pd.DataFrame, caption: str = "") -> str:
    """Renders `frame`, with its index as the first column."""
    attributes = ["", *(' class="number"' if dtype.kind in "fi" else "" for dtype in frame.dtypes)]

    def render_table_row(tag: str, texts: Iterable[str]) -> str:
        cells = (
            f"<{tag}{attribute}>{escape(text)}</{tag}>"
            for attribute, text in zip(attributes, texts, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    elements = [f"<caption>{escape(caption)}</caption>"] if caption else []
    elements.append(render_table_row("th", [frame.index.name or "", *frame.columns]))
    for label, *values in frame.itertuples():
        elements.append(render_table_row("td", [format_value(label), *map(_format_cell, values)]))
    return f'<div class="table"><table>{"".join(elements)}</table></div>'


def render_figure(
    plot: Callable[[Axes], object], description: str, width: float, height: float
) -> str:
    """Renders `plot` as inline SVG, on a figure that is not registered with pyplot."""
    buffer = io.StringIO()
    with rc_context(_RC_PARAMS), warnings.catch_warnings():
        # The browser renders the text, so glyphs missing from matplotlib's fonts do not matter.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        plot(figure.subplots())
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", metadata=metadata)
    svg = buffer.getvalue()
    return f'<figure aria-label="{escape(description)}">{svg[svg.index("<svg") :]}</figure>'


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _format_cell(value: float | list[object]) -> str:
    return ", ".join(map(format_value, value)) if isinstance(value, list) else format_number(value)
