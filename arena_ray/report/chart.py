"""A figure as plain data. `drawing.py` makes its PNG and PDF, and the page makes one that can be explored."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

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
"""A method has one colour everywhere, from palettes made for colour-blind readers."""
OTHER = "#44AA99"
MARKERS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x")
LINES = ("solid", "dash", "dashdot", "dot")


@dataclass(frozen=True)
class Pen:
    label: str = ""
    """A pen that has one is in the legend."""
    colour: str = "#000000"
    marker: str | None = "circle"
    line: str | None = "solid"
    size: float = 4
    width: float = 1.3
    fill: Literal["marker", "none", "area"] = "marker"
    """`none` leaves its markers hollow, and `area` shades what its line encloses."""


@dataclass(frozen=True)
class Series:
    x: Sequence[float]
    y: Sequence[float]
    pen: Pen
    points: Sequence[int] = ()
    """For marks that are points of the sweep: each one's place among the pooled rows."""
    notes: Sequence[str] = ()
    """Written beside the marks."""
    on_right: bool = False


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    limits: tuple[float, float] | None = None
    whole: bool = False
    """Its ticks are whole numbers."""
    names: Sequence[str] = ()
    """Of the ticks at 0, 1 and so on."""


@dataclass(frozen=True)
class Panel:
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    title: str = ""
    right: Axis | None = None


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    shows: str
    conclusion: str
    """What a reader may take from it in this sweep, or that there is too little to take anything."""
    panels: Sequence[Panel]
    inches: tuple[float, float] = (3.7, 3.1)
    """Of a panel, in the files."""
    columns: int = 3


def pens(trials: Iterable[tuple[str, str, str]]) -> dict[str, Pen]:
    """For each (key, method, label): the method's colour, with a marker and a line that tell its trials apart."""
    seen, found = Counter[str](), dict[str, Pen]()
    for key, method, label in trials:
        if key not in found:
            marker, line = MARKERS[seen[method] % len(MARKERS)], LINES[seen[method] % len(LINES)]
            found[key] = Pen(label, COLOURS.get(method, OTHER), marker, line)
            seen[method] += 1
    return found


def band(x: Sequence[float], low: Sequence[float], high: Sequence[float], colour: str, label: str = "") -> Series:
    return Series([*x, *x[::-1]], [*low, *high[::-1]], Pen(label, colour, marker=None, line=None, fill="area"))
