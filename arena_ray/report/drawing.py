"""A chart as PNG and PDF files."""

import io
import math
from textwrap import fill
from typing import Any

from matplotlib.figure import Figure

from arena_ray.errors import printable
from arena_ray.report.chart import LINES, MARKERS, Chart, Panel, Series

MAX_LEGEND = 24
MOST_VECTOR_MARKS = 300
_MARKERS = dict(zip((*MARKERS, "star", None), (*"osD^vPX*", ""), strict=True))
_LINES = dict(zip((*LINES, None), ("-", "--", "-.", ":", ""), strict=True))


def chart_files(chart: Chart, source: str = "") -> dict[str, bytes]:
    """By suffix. `source` is a line that names the model and the tasks."""
    columns = min(chart.columns, len(chart.panels))
    (width, height) = chart.inches
    rows = math.ceil(len(chart.panels) / columns)
    figure = Figure((max(6.4, width * columns), height * rows + 0.9), layout="constrained")
    for number, panel in enumerate(chart.panels):
        _draw_panel(figure.add_subplot(rows, columns, number + 1), panel)
    _add_legend(figure, beside=len(chart.panels) == 1 and width > 6)
    if source:
        figure.suptitle(fill(_text(source), int(figure.get_figwidth() * 15)), fontsize=8, color="#444444")
    png = io.BytesIO()
    pdf = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    figure.set_layout_engine("none")  # the layout is the slow part, and is now done
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def _text(words: str) -> str:
    """Matplotlib reads what lies between dollar signs as mathematics."""
    return printable(words).replace("$", r"\$")


def _draw_panel(axes: Any, panel: Panel) -> None:
    axes.grid(alpha=0.25, linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(_text(panel.title), fontsize=9)
    right = axes.twinx() if panel.right else axes
    for series in panel.series:
        _draw_series(right if series.on_right else axes, series)
    for holder, name, scale in zip((axes, axes, right), "xyy", panel.scales(), strict=True):
        holder.set(**{f"{name}label": _text(scale.axis.label), f"{name}scale": "log" if scale.axis.log else "linear"})
        labels = [fill(_text(label), 28) for label in scale.ticks.values()]
        getattr(holder, f"set_{name}ticks")(list(scale.ticks), labels, fontsize=8)
        holder.set(**{f"{name}lim": (scale.low, scale.high)})
        holder.minorticks_off()


def _draw_series(axes: Any, series: Series) -> None:
    pen = series.pen
    if pen.fill == "area":
        axes.fill(series.x, series.y, color=pen.colour, alpha=0.12, linewidth=0, label=_text(pen.label))
        return
    axes.plot(
        series.x,
        series.y,
        label=_text(pen.label),
        color=pen.colour,
        marker=_MARKERS[pen.marker],
        markersize=pen.size,
        fillstyle="none" if pen.fill == "none" else "full",
        linestyle=_LINES[pen.line],
        linewidth=pen.width,
        solid_capstyle="butt",
        rasterized=bool(pen.marker) and len(series.x) > MOST_VECTOR_MARKS,
    )
    for x, y, note in zip(series.x, series.y, series.notes, strict=False):
        axes.annotate(_text(note), (x, y), (4, 4), textcoords="offset points", fontsize=7, color=pen.colour)


def _add_legend(figure: Figure, beside: bool) -> None:
    """One for all panels."""
    entries = {k: v for axes in figure.axes for v, k in zip(*axes.get_legend_handles_labels(), strict=True)}
    if entries := dict(list(entries.items())[:MAX_LEGEND]):
        columns = 1 if beside else max(1, int(figure.get_figwidth() * 13 // (max(map(len, entries)) + 8)))
        place: Any = "outside right center" if beside else "outside lower center"
        figure.legend(entries.values(), entries, loc=place, ncols=columns, frameon=False, fontsize=8)
