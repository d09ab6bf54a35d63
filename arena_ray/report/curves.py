"""Figures of scores: the trade-off, alpha curves, and training against interpolation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from arena_ray.planning.plan import ROLES
from arena_ray.report import style
from arena_ray.report.naming import tasks, trial_name
from arena_ray.report.style import Picture
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow, PooledRow

MAX_PANELS = 12
MAX_ANNOTATED = 4


class Curves:
    def __init__(self, results: ArenaResults, best: PointRow | None = None) -> None:
        self._results, self._best, self._source = results, best, tasks(results.arena)
        self._base, *self._tuned = results.pooled
        self._roles = [role for role in ROLES if results.arena.tasks(role)]
        self._pens = style.pens((row.trial, row.method, trial_name(row)) for row in self._tuned)
        self._lines: dict[tuple[str, str | None], list[PooledRow]] = defaultdict(
            list
        )  # by trial and path, from the base on
        for row in sorted((x for x in self._tuned if x.final and x.alpha is not None), key=_alpha):
            self._lines[row.trial, row.path].append(row)
        order = list(self._pens)
        self._lines = {k: [self._base, *self._lines[k]] for k in sorted(self._lines, key=lambda k: order.index(k[0]))}

    def _pen(self, trial: str, path: str | None) -> dict[str, Any]:
        pen, paths = self._pens[trial], [key[1] for key in self._lines if key[0] == trial]
        return (
            pen
            if len(paths) < 2
            else pen | {"label": f"{pen['label']}, {path}", "linestyle": ("-", "--", ":")[paths.index(path)]}
        )

    def _place(self, row: PointRow) -> tuple[float, float]:
        return self._results.level(row, "general"), self._results.level(row, "target")

    def _plane(self, rows: Sequence[PointRow]) -> list[list[float]]:
        return [[self._results.level(row, role) for row in rows] for role in ("general", "target")]

    def pictures(self) -> Iterator[Picture]:
        both, traced = len(self._roles) == 2, any(len(rows) > 2 for rows in self._lines.values())
        if both:
            yield self.trade_off()
        if traced:
            yield self.alpha_curves()
        if both and traced:
            yield self.dual_axes()
        if both and not all(row.final for row in self._tuned):
            yield self.trajectories()
        if any(self._results.histories.values()):
            yield self.training()

    def trade_off(self) -> Picture:
        figure, (axes,) = style.panels(1, size=(9, 4.4))
        front = sorted(self._place(row) for row in self._results.pooled if row.pareto)
        axes.plot(
            *zip(*front, strict=True),
            color="#DDDDDD",
            linewidth=7,
            marker="o",
            markersize=12,
            label="Pareto front",
            zorder=1,
        )
        for (trial, path), rows in self._lines.items():
            axes.plot(*self._plane(rows), **self._pen(trial, path))
            for row in rows[1:] if len(self._lines) <= MAX_ANNOTATED else ():
                options = {"textcoords": "offset points", "fontsize": 7, "color": self._pens[trial]["color"]}
                axes.annotate(f"{row.alpha:g}", self._place(row), (4, 4), **options)
        others = [row for row in self._tuned if row.alpha is None]
        for marker, variant in zip("*X<>p" * 4, dict.fromkeys(row.variant for row in others), strict=False):
            rows = [row for row in others if row.variant == variant]
            axes.scatter(
                *self._plane(rows), s=50, marker=marker, c=[self._pens[row.trial]["color"] for row in rows], zorder=3
            )
            axes.scatter([], [], s=50, marker=marker, c="#888888", label=variant)
        axes.scatter(*self._plane([self._base]), color="black", s=60, label="base", zorder=4)
        if best := self._best:
            changes = best.target.delta, best.general.delta
            spans = [[[max(0, change.value - change.lo)], [max(0, change.hi - change.value)]] for change in changes]
            bars = {
                "fmt": "o",
                "markersize": 11,
                "fillstyle": "none",
                "color": "black",
                "elinewidth": 0.7,
                "capsize": 2,
            }
            axes.errorbar(*self._plane([best]), *spans, **bars, label="recommended, with 95% intervals")
        axes.set(xlabel="general score (%): more is kept", ylabel="target score (%): more is gained")
        caption = "Each line runs from the base to a tuned model as alpha grows. Up and to the right is better."
        caption += " The best point is chosen on half of the questions, so it can lie off the front of all of them."
        return Picture("tradeoff", "The trade-off", caption, style.finish(figure, self._source, beside=True))

    def alpha_curves(self) -> Picture:
        figure, panels = style.panels(len(self._roles), size=(4.6, 3.2))
        for axes, role in zip(panels, self._roles, strict=True):
            axes.axhline(0, color="black", linewidth=0.8)
            for (trial, path), rows in self._lines.items():
                alphas, pen = [_alpha(row) for row in rows], self._pen(trial, path)
                changes = [row.score(role).delta for row in rows]
                axes.plot(alphas, [change.value for change in changes], **pen)
                if len(self._lines) <= MAX_ANNOTATED:
                    ends = [change.lo for change in changes], [change.hi for change in changes]
                    axes.fill_between(alphas, *ends, color=pen["color"], alpha=0.1, linewidth=0)
            axes.set(xlabel="alpha", ylabel=f"change in {role} score (points)")
        caption = "Alpha 0 is the base and 1 the tuned model." + " Bands are 95% intervals." * (
            len(self._lines) <= MAX_ANNOTATED
        )
        return Picture("alpha_curves", "Alpha curves", caption, style.finish(figure, self._source))

    def dual_axes(self) -> Picture:
        lines = [(key, rows) for key, rows in self._lines.items() if len(rows) > 2]
        figure, panels = style.panels(min(len(lines), MAX_PANELS), size=(3.7, 2.5))
        for axes, (key, rows) in zip(panels, lines, strict=False):
            alphas, pen, twin = [row.alpha for row in rows], self._pen(*key), axes.twinx()
            axes.plot(alphas, self._plane(rows)[1], "o-", color=pen["color"], markersize=4)
            twin.plot(alphas, self._plane(rows)[0], "s--", color="black", markersize=3, linewidth=1)
            axes.set_title(pen["label"], fontsize=9)
            axes.set_xlabel("alpha")
            axes.set_ylabel("target (%), solid", color=pen["color"])
            twin.set_ylabel("general (%), dashed")
            twin.tick_params(labelsize=8)
        caption = "As the paper's Figure 5." + f" The first {MAX_PANELS} trials are shown." * (len(lines) > MAX_PANELS)
        return Picture("dual_axes", "Target and general on two axes", caption, style.finish(figure, self._source))

    def trajectories(self) -> Picture:
        trials = list(dict.fromkeys(row.trial for row in self._tuned if not row.final))[:MAX_PANELS]
        figure, panels = style.panels(len(trials))
        for axes, trial in zip(panels, trials, strict=True):
            steps = sorted({x.step or 0: x for x in self._tuned if x.trial == trial and x.alpha == 1}.items())
            axes.plot(
                *self._plane([self._base, *(row for _, row in steps)]),
                "s--",
                color="black",
                markersize=3,
                linewidth=1,
                label="training, by step",
            )
            for step, row in steps:
                axes.annotate(str(step), self._place(row), (3, 3), textcoords="offset points", fontsize=7)
            for key in (key for key in self._lines if key[0] == trial):
                axes.plot(
                    *self._plane(self._lines[key]),
                    **self._pen(*key) | {"label": f"interpolation, {self._pen(*key)['label']}"},
                )
            axes.set(xlabel="general score (%)", ylabel="target score (%)")
        caption = "Two ways from the base to the same tuned model, as the paper's Figure 6."
        return Picture("trajectories", "Training against interpolation", caption, style.finish(figure, self._source))

    def training(self) -> Picture:
        histories = {
            trial: history for trial, history in self._results.histories.items() if history and trial in self._pens
        }
        metrics = {trial: "reward" if "reward" in history[0] else "loss" for trial, history in histories.items()}
        names = sorted(set(metrics.values())) or ["loss"]
        figure, panels = style.panels(len(names), size=(4.6, 3))
        for trial, history in histories.items():
            values, axes = [step[metrics[trial]] for step in history], panels[names.index(metrics[trial])]
            axes.plot(range(1, len(values) + 1), values, **self._pens[trial], markevery=max(1, len(values) // 8))
        for axes, name in zip(panels, names, strict=True):
            axes.set(xlabel="step", ylabel={"loss": "SFT loss", "reward": "GRPO reward"}[name])
        return Picture(
            "training", "Training", "Of each configuration's first seed.", style.finish(figure, self._source)
        )


def _alpha(row: PointRow) -> float:
    return row.alpha or 0.0
