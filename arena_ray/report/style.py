"""How figures look. A method has one colour everywhere, from palettes made for colour-blind readers."""

import io
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from textwrap import fill
from typing import Any

from matplotlib.figure import Figure

COLOURS = {
    "base": "#000000",
    "full": "#555555",
    "oft": "#0072B2",
    "lora": "#D55E00",
    "adalora": "#E69F00",
    "dora": "#CC79A7",
    "pissa": "#882255",
    "milora": "#332288",
    "miss": "#009E73",
    "vera": "#56B4E9",
    "ia3": "#999933",
    "keeplora": "#117733",
}
OTHER = "#44AA99"
_MARKERS, _LINES = "osD^vPX", ("-", "--", "-.", ":")
MAX_LEGEND = 24


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    figure: Figure


def text(words: object) -> str:
    """Matplotlib reads what lies between dollar signs as mathematics."""
    return str(words).replace("$", r"\$")


def pens(trials: Iterable[tuple[str, str, str]]) -> dict[str, dict[str, Any]]:
    """For each (key, method, label): the method's colour, with a marker and a line that tell its trials apart."""
    seen: Counter[str] = Counter()
    found: dict[str, dict[str, Any]] = {}
    for key, method, label in trials:
        if key not in found:
            shape = {"marker": _MARKERS[seen[method] % len(_MARKERS)], "linestyle": _LINES[seen[method] % len(_LINES)]}
            found[key] = shape | {
                "color": COLOURS.get(method, OTHER),
                "label": text(label),
                "markersize": 4,
                "linewidth": 1.3,
            }
            seen[method] += 1
    return found


def panels(count: int, columns: int = 3, size: tuple[float, float] = (3.7, 3.1)) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((max(6.4, size[0] * columns), size[1] * rows + 0.9), layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for one in axes:
        one.grid(alpha=0.25, linewidth=0.6)
        one.spines[["top", "right"]].set_visible(False)
        one.tick_params(which="both", labelsize=8)
    return figure, axes


def finish(figure: Figure, source: str, beside: bool = False) -> Figure:
    """One legend for all panels, and a line that names the tasks."""
    entries = {k: v for axes in figure.axes for v, k in zip(*axes.get_legend_handles_labels(), strict=True)}
    entries = dict(list(entries.items())[:MAX_LEGEND])
    if entries:
        columns = 1 if beside else max(1, int(figure.get_figwidth() * 13 // (max(map(len, entries)) + 8)))
        place: Any = "outside right center" if beside else "outside lower center"
        figure.legend(entries.values(), entries, loc=place, ncols=columns, frameon=False, fontsize=8)
    if source:
        figure.suptitle(fill(text(source), int(figure.get_figwidth() * 15)), fontsize=8, color="#444444")
    return figure


def render(picture: Picture) -> dict[str, bytes]:
    png, pdf = io.BytesIO(), io.BytesIO()
    picture.figure.savefig(png, format="png", dpi=130)
    picture.figure.set_layout_engine("none")  # the layout is the slow part, and is now done
    picture.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}
