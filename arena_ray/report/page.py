"""The report as one HTML file, which holds its data and plotly.js and so opens offline."""

import base64
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader

from arena_ray.planning.plan import Plan
from arena_ray.report.chart import Chart
from arena_ray.report.forgetting import BenchmarkChange
from arena_ray.report.formats import Table
from arena_ray.report.naming import full_name, interval, number, tasks
from arena_ray.report.recommendation import Recommendation
from arena_ray.scoring.lookup import POOLED
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PooledRow
from arena_ray.store.files import Store

_SCRIPTS = [
    files("plotly") / "package_data/plotly.min.js",
    files("arena_ray.report") / "assets/charts.js",
    files("arena_ray.report") / "assets/points.js",
]


@dataclass(frozen=True)
class Evidence:
    first_chart: Chart | None
    changes: list[list[BenchmarkChange]]
    points: Table
    scores: list[Table | Chart]
    updates: list[Table | Chart]

    def blocks(self) -> list[Table | Chart]:
        return [*([self.first_chart] if self.first_chart else []), self.points, *self.scores, *self.updates]


@dataclass(frozen=True)
class Section:
    """Of one model in one domain."""

    results: ArenaResults
    recommendation: Recommendation
    evidence: Evidence | None
    """None until a tuned point is scored."""

    @property
    def tasks(self) -> str:
        return tasks(self.results.arena)

    @property
    def command(self) -> tuple[str, str, str]:
        """The export command, cut around its store, which the page replaces if that has moved."""
        assert self.recommendation.command
        start, _, rest = self.recommendation.command.partition(" --storage ")
        store, out, folder = rest.rpartition(" --out ")
        return f"{start} --storage ", store, out + folder

    @property
    def points(self) -> dict[str, Any]:
        """What the page's script knows of each pooled row, and which of them it can jump to."""
        assert self.evidence is not None
        rows = self.results.pooled
        worst = min(range(1, len(rows)), key=lambda place: rows[place].general.delta.value)
        recommended = next((place for place, row in enumerate(rows) if row is self.recommendation.point), None)
        points = [_described(row) | {"benchmarks": own} for row, own in zip(rows, self.evidence.changes, strict=True)]
        return {"points": points, "worst": worst, "recommended": recommended}


def _described(row: PooledRow) -> dict[str, Any]:
    scores = []
    for role, score in (("target", row.target), ("general", row.general)):
        change = "" if row.is_base else f", {number(score.delta.value, '+.1f')} {interval(score.delta)}"
        scores += [f"{role} {number(score.value)}{change}"] if number(score.value) else []
    scores += ["task-only"] * row.task_only
    scores += [f"on its first {row.questions} questions"] * row.partial
    scores += [f"mean of {row.seeds} seeds"] * (row.seeds > 1)
    words = f"{row.trial} {row.point} {POOLED}"  # by which `compare` finds it
    return {"name": full_name(row), "scores": scores, "words": words, "front": row.pareto, "contender": row.contender}


def _plain(value: Any) -> Any:
    """For JSON, which has no NaN. Six digits are more than a figure can show."""
    if is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def page(store: Store, plan: Plan, sections: Sequence[Section], overview: Sequence[Table], config: str) -> str:
    """Only its own scripts may run, and it may fetch nothing."""
    scripts = [path.read_text(encoding="utf-8") for path in _SCRIPTS]
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    templates = Environment(loader=PackageLoader("arena_ray.report", "assets"), autoescape=True)
    templates.filters["plain"] = _plain
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template("report.html").render(
        sweep=plan,
        storage=store.uri,
        sections=sections,
        overview=overview,
        config=config,
        scripts=scripts,
        digests=digests,
    )
