"""Figures of scores: the trade-off, alpha curves, and training against interpolation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from arena_ray.planning.plan import ROLES, Role
from arena_ray.report.chart import Axis, Chart, Panel, Pen, Series, band, pens
from arena_ray.report.naming import trial_name
from arena_ray.report.rollouts import reward_panels
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow

MAX_PANELS = 12
MAX_ANNOTATED = 4
_GENERAL = Axis("general score (%)")
_TARGET = Axis("target score (%)")
_ALPHA = Axis("alpha")

Line = tuple[str, str | None]
"""A trial, and a path of interpolation."""


class Curves:
    """Makes the figures of one arena's scores. A trial has the same pen in all of them."""

    def __init__(self, results: ArenaResults, best: PooledRow | None = None) -> None:
        self._results, self._best = results, best
        self._base, *self._tuned = results.pooled
        self._places = {id(row): place for place, row in enumerate(results.pooled)}
        self._roles = [role for role in ROLES if results.arena.tasks(role)]
        self._pens = pens((row.trial, row.method, row.algorithm, trial_name(row)) for row in self._tuned)
        lines: dict[Line, list[PooledRow]] = defaultdict(lambda: [self._base])
        for row in (row for row in self._tuned if row.final and row.alpha is not None):
            lines[row.trial, row.path].append(row)
        self._lines = {line: sorted(rows, key=_alpha) for line, rows in lines.items()}
        self._is_sparse = len(self._lines) <= MAX_ANNOTATED

    def _pen(self, trial: str, path: str | None) -> Pen:
        """A trial's first path has the trial's own line."""
        pen = self._pens[trial]
        paths = [line[1] for line in self._lines if line[0] == trial]
        if len(paths) < 2:
            return pen
        line = (pen.line, "dot", "dashdot")[paths.index(path)]
        return replace(pen, label=f"{pen.label}, {path}", line=line)

    def _levels(self, rows: Sequence[PooledRow], role: Role) -> list[float]:
        return [row.score(role).value for row in rows]

    def _points(self, rows: Sequence[PooledRow]) -> list[int]:
        return [self._places[id(row)] for row in rows]

    def _in_plane(self, rows: Sequence[PooledRow], pen: Pen, notes: Sequence[str] = ()) -> Series:
        return Series(self._levels(rows, "general"), self._levels(rows, "target"), pen, self._points(rows), notes)

    def charts(self) -> Iterator[Chart]:
        both = len(self._roles) == 2
        traced = any(len(rows) > 2 for rows in self._lines.values())
        if both:
            yield self._trade_off()
        if traced:
            yield self._alpha_curves()
        if both and traced:
            yield self._dual_axes()
        if both and not all(row.final for row in self._tuned):
            yield self._trajectories()
        if any(self._results.histories[trial] for trial in self._pens):
            yield self._training()

    def _trade_off(self) -> Chart:
        front = sorted((row for row in self._results.pooled if row.pareto), key=lambda x: self._levels([x], "general"))
        series = [replace(self._in_plane(front, Pen("Pareto front", "#DDDDDD", size=12, width=7)), points=())]
        for line, rows in self._lines.items():
            notes = [f"{row.alpha:g}" if row.alpha else "" for row in rows] if self._is_sparse else ()
            series.append(self._in_plane(rows, self._pen(*line), notes))
        others = [row for row in self._tuned if row.alpha is None]
        markers = cycle(("star", "x", "cross", "triangle-down"))
        for variant, marker in zip(dict.fromkeys(row.variant for row in others), markers, strict=False):
            pen = Pen(variant, "#888888", marker, line=None, size=7)
            series.append(Series([], [], pen))
            for row in (row for row in others if row.variant == variant):
                series.append(self._in_plane([row], replace(pen, label="", colour=self._pens[row.trial].colour)))
        series.append(self._in_plane([self._base], Pen("base model", line=None, size=8)))
        if best := self._best:
            series.append(self._in_plane([best], Pen("recommended", line=None, size=12, fill="none")))
        shows = "Each line runs from the base model to a tuned one as alpha grows. Up and to the right is better."
        if any(row.partial for row in self._tuned):
            shows += " Where a race stopped a point early, its place is an estimate."
        panel = Panel(_GENERAL, _TARGET, series)
        return Chart("tradeoff", "The trade-off", shows, [panel], (9, 4.4))

    def _alpha_curves(self) -> Chart:
        panels = []
        for role in self._roles:
            series = []
            for line, rows in self._lines.items():
                alphas = list(map(_alpha, rows))
                pen = self._pen(*line)
                changes = [row.score(role).delta for row in rows]
                if self._is_sparse:
                    series.append(band(alphas, [x.lo for x in changes], [x.hi for x in changes], pen.colour))
                series.append(Series(alphas, [change.value for change in changes], pen, self._points(rows)))
            panels.append(Panel(_ALPHA, Axis(f"change in {role} score (points)"), series))
        shows = "Each score's change from the base model, which is alpha 0. Alpha 1 is the model as it was trained."
        if self._is_sparse:
            shows += " Bands are 95% intervals."
        return Chart("alpha_curves", "Alpha curves", shows, panels, (4.6, 3.2))

    def _dual_axes(self) -> Chart:
        lines = {line: rows for line, rows in self._lines.items() if len(rows) > 2}
        panels = [self._on_two_axes(self._pen(*line), rows) for line, rows in list(lines.items())[:MAX_PANELS]]
        shows = "The target score is solid and the general score dashed, with its 95% interval shaded. "
        shows += "Both axes span the same number of points, so the two slopes can be compared."
        if len(lines) > MAX_PANELS:
            shows += f" The first {MAX_PANELS} trials are shown."
        return Chart(
            "dual_axes", "Target and general score on two axes", shows, panels, (3.7, 2.5), is_on_the_page=False
        )

    def _on_two_axes(self, pen: Pen, rows: Sequence[PooledRow]) -> Panel:
        alphas = list(map(_alpha, rows))
        target = self._levels(rows, "target")
        points = self._points(rows)
        low = [self._base.general.value + row.general.delta.lo for row in rows]
        high = [self._base.general.value + row.general.delta.hi for row in rows]
        half = 0.55 * max(max(target) - min(target), max(high) - min(low), 1)
        left, right = ((min(ends) + max(ends)) / 2 for ends in (target, low + high))
        series = [
            replace(band(alphas, low, high, "#000000"), on_right=True),
            Series(alphas, target, Pen(colour=pen.colour), points),
            Series(alphas, self._levels(rows, "general"), Pen(marker="square", line="dash"), points, on_right=True),
        ]
        return Panel(
            _ALPHA,
            Axis("target (%), solid", limits=(left - half, left + half)),
            series,
            pen.label,
            Axis("general (%), dashed", limits=(right - half, right + half)),
        )

    def _trajectories(self) -> Chart:
        panels = []
        for trial in list(dict.fromkeys(row.trial for row in self._tuned if not row.final))[:MAX_PANELS]:
            by_step = {(row.final, row.step): row for row in self._tuned if row.trial == trial and row.alpha == 1}
            rows = [by_step[step] for step in sorted(by_step)]
            trained = Pen("training, by step", marker="square", line="dash")
            series = [self._in_plane([self._base, *rows], trained, ["", *(str(x.step or "final") for x in rows)])]
            for line in (line for line in self._lines if line[0] == trial):
                pen = self._pen(*line)
                series.append(self._in_plane(self._lines[line], replace(pen, label=f"by alpha, {pen.label}")))
            panels.append(Panel(_GENERAL, _TARGET, series))
        shows = "Two paths from the base model to the same tuned one: the steps of training, and a growing alpha."
        return Chart("trajectories", "Stopping early against rewinding", shows, panels)

    def _training(self) -> Chart:
        labels = {"loss": "SFT loss", "reward": "GRPO reward"}
        by_metric = defaultdict(list)
        for trial, pen in self._pens.items():
            if history := self._results.histories[trial]:
                metric = "reward" if "reward" in history[0] else "loss"
                values = [step[metric] for step in history]
                by_metric[metric].append(Series(range(1, len(values) + 1), values, replace(pen, marker=None)))
        panels = [Panel(Axis("step", whole=True), Axis(labels[name]), by_metric[name]) for name in sorted(by_metric)]
        panels += reward_panels(self._results.histories, self._pens)
        shows = "What training optimised, at each step. Of several seeds, the first is shown."
        return Chart("training", "Training", shows, panels, (4.6, 3))


def _alpha(row: PooledRow) -> float:
    return row.alpha or 0.0
