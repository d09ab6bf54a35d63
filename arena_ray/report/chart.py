"""A figure as plain data. `drawing.py` makes its PNG and PDF, and `assets/figures.html` the page's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Literal

from matplotlib import colormaps, colors, ticker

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
"""Each method's hue, from palettes made for colour-blind readers."""
LIGHTEST = 0.6
"""How far towards white the shades of one method go."""
SPARE = [*map(colors.to_hex, colormaps["tab20b"](range(0, 20, 2)))]
MARKERS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x")
LINES = ("solid", "dash", "dashdot", "dot")


@dataclass(frozen=True)
class Pen:
    """How a series is drawn."""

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
    """The points of one line, or of one set of marks."""

    x: Sequence[float]
    y: Sequence[float]
    pen: Pen
    points: Sequence[int] = ()
    """For marks that are points of the sweep: each one's place among the pooled rows."""
    notes: Sequence[str] = ()
    """Written beside the marks."""
    on_right: bool = False

    def places(self, across: "Scale", up: "Scale") -> list[tuple[float, float]]:
        """In percent of a panel, from its top left."""
        pairs = (pair for pair in zip(self.x, self.y, strict=True) if self.points or all(map(math.isfinite, pair)))
        return [(across.percent(x), round(100 - up.percent(y), 2)) for x, y in pairs]


@dataclass(frozen=True)
class Axis:
    """An axis's label, and how it is scaled."""

    label: str
    log: bool = False
    limits: tuple[float, float] | None = None
    whole: bool = False
    """Its ticks are whole numbers."""
    names: Sequence[str] = ()
    """Of the ticks at 0, 1 and so on."""


@dataclass(frozen=True)
class Scale:
    """An axis with the ends and the ticks that its values call for."""

    axis: Axis
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def of(cls, axis: Axis, values: Iterable[float]) -> "Scale":
        spots = [math.log10(x) if axis.log else x for x in values if math.isfinite(x) and (x > 0 or not axis.log)] or [
            0
        ]
        margin = 0.06 * (max(spots) - min(spots)) or 0.5 * abs(spots[0]) or 1
        low, high = axis.limits or (10**x if axis.log else x for x in (min(spots) - margin, max(spots) + margin))
        locator: ticker.Locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=axis.whole)
        if axis.log:
            locator = ticker.LogLocator(subs=(1, 3) if high / low < 1000 else (1,), numticks=8)
        ticks = {x: f"{round(x, 15):z.6g}" for x in locator.tick_values(low, high) if low <= x <= high}
        return cls(axis, low, high, dict(enumerate(axis.names)) or ticks)

    def percent(self, value: float) -> float:
        """Of the way from its low end to its high one."""
        spot, low, high = (math.log(max(x, self.low)) if self.axis.log else x for x in (value, self.low, self.high))
        return round(100 * (spot - low) / (high - low), 2)


@dataclass(frozen=True)
class Panel:
    """One plot of a chart: its axes and its series."""

    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    title: str = ""
    right: Axis | None = None

    def scales(self) -> tuple[Scale, Scale, Scale]:
        """Across, on the left and on the right."""
        across = Scale.of(self.x, (x for series in self.series for x in series.x))
        left = Scale.of(self.y, (y for series in self.series if not series.on_right for y in series.y))
        return (
            across,
            left,
            Scale.of(self.right, (y for x in self.series if x.on_right for y in x.y)) if self.right else left,
        )


@dataclass(frozen=True)
class Chart:
    """A figure of one or more panels, with a caption that says what it shows."""

    name: str
    title: str
    shows: str
    panels: Sequence[Panel]
    inches: tuple[float, float] = (3.7, 3.1)
    """Of a panel, in the files."""
    columns: int = 3
    is_on_the_page: bool = True
    """Some of the paper's figures repeat another in a different form. Those are written only as files."""

    def legend(self) -> list[Pen]:
        return list({x.pen.label: x.pen for panel in self.panels for x in panel.series if x.pen.label}.values())


def pens(rows: Iterable[tuple[str, str, str, str]]) -> dict[str, Pen]:
    """Takes each trial's key, method, algorithm and label.

    A method has one hue, and its trials differ in shade and in marker. GRPO's lines are dashed.
    """
    by_method: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for key, method, algorithm, label in rows:
        by_method[method][key] = algorithm, label
    spare = cycle(SPARE)
    by_trial = {}
    for method, trials in by_method.items():
        hue = COLOURS.get(method) or next(spare)
        for place, (key, (algorithm, label)) in enumerate(trials.items()):
            colour = _lightened(hue, LIGHTEST * place / len(trials))
            by_trial[key] = Pen(
                label, colour, MARKERS[place % len(MARKERS)], "dash" if algorithm == "grpo" else "solid"
            )
    return by_trial


def _lightened(colour: str, share: float) -> str:
    red, green, blue = (part + share * (1 - part) for part in colors.to_rgb(colour))
    return colors.to_hex((red, green, blue))


def band(x: Sequence[float], low: Sequence[float], high: Sequence[float], colour: str, label: str = "") -> Series:
    return Series([*x, *x[::-1]], [*low, *high[::-1]], Pen(label, colour, marker=None, line=None, fill="area"))
