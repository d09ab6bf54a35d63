"""The report as one HTML file, which opens offline. Its script only filters, copies and follows a moved store."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from arena_ray.errors import printable
from arena_ray.planning.plan import Plan
from arena_ray.report import naming, standing, tables
from arena_ray.report.anchors import ANCHOR
from arena_ray.report.chart import Chart
from arena_ray.report.forgetting import BenchmarkChange, Changes, Flip
from arena_ray.report.formats import Table
from arena_ray.report.recommendation import Recommendation, export_command
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow, PooledRow
from arena_ray.store.files import Store

MOST_LOST, LOST_ON_A_PAGE = 100, 3000
"""The replies that are shown for one point on one benchmark, and for all together."""
LONGEST_WORD = 28
"""In characters. A longer one may not fit a phone's column."""


@dataclass(frozen=True)
class Section:
    """Of one model in one domain."""

    results: ArenaResults
    recommendation: Recommendation
    lead: Chart | None = None
    findings: Sequence[Table] = ()
    """The tables that are shown without a click."""
    scores: Sequence[Table | Chart] = ()
    updates: Sequence[Table | Chart] = ()
    sampled: Table | None = None
    """GRPO's replies, which are shown even before any point is scored."""


@dataclass(frozen=True)
class PointView:
    """All that the page shows of one point."""

    row: PooledRow
    exported: PointRow
    """The one of its seeds that its command exports, and whose replies are shown."""
    link: str
    standing: str
    command: str | None
    changes: list[BenchmarkChange]


def _points(store: Store, plan: Plan, section: Section, changes: Changes) -> list[PointView]:
    results, answer = section.results, section.recommendation
    most = min(MOST_LOST, max(3, LOST_ON_A_PAGE // max(1, len(results.pooled) * len(results.arena.benchmarks))))
    seeds = {(row.point, row.variant_options): row for row in results.rows}

    def view(row: PooledRow) -> PointView:
        is_best, link = row is answer.point, f"point-{row.trial[:8]}-{row.point[:8]}-{row.point_label}-{row.path}"
        seed = answer.exported if is_best and answer.exported else seeds[row.point, row.variant_options]
        command = export_command(store, plan, seed) if row.alpha != 0 and (answer.command or not is_best) else None
        own = [] if row.is_base else changes.of(results.seeds_of(row), seed.point, MOST_LOST if is_best else most)
        return PointView(row, seed, link.replace(" ", ""), standing.standing(results, row, answer.point), command, own)

    return store.each(view, results.pooled)


def _example(section: Section, changes: Changes) -> Flip | None:
    """A question of the task, as the base and the exported model answer it."""
    row = section.recommendation.exported
    if row is None:
        return None
    own = changes.of([row.point], row.point, 0)
    of_task = [x.flips for x in own if x.benchmark.role in ("target", "shown") and not x.benchmark.kind.shows_behaviour]
    return next((flips[kind][1][0] for kind in ("gained", "first") for flips in of_task if kind in flips), None)


def _unbroken(text: str) -> Markup:
    """A browser would break `2e-05` at its hyphen, and would never break a long word in a table."""

    def marked(word: str) -> Markup:
        if len(word) > LONGEST_WORD:
            return Markup("<span class=long>{}</span>").format(word)
        return Markup("<span class=whole>{}</span>").format(word) if re.search(r"-\d", word) else escape(word)

    return Markup(" ").join(map(marked, printable(text).split(" ")))


def _as_text(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def page(store: Store, plan: Plan, sections: Sequence[Section], overview: Sequence[Table], config: str) -> str:
    """Only its own script may run, and it may fetch nothing."""
    script = (files("arena_ray.report") / "assets/report.js").read_text(encoding="utf-8")
    parts = []
    for section in sections:
        changes = Changes(store, section.results, plan.evaluation.shard_size)
        parts.append((section, _points(store, plan, section, changes), _example(section, changes)))
    loader = PackageLoader("arena_ray.report", "assets")
    templates = Environment(loader=loader, autoescape=True, finalize=_as_text, trim_blocks=True, lstrip_blocks=True)
    templates.globals |= vars(naming) | {"ANCHOR": ANCHOR, "ESTIMATE": tables.ESTIMATE}
    templates.filters["unbroken"] = _unbroken
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    whole = {"sweep": plan, "storage": store.uri, "config": config, "script": script, "digest": digest}
    return templates.get_template("report.html").render(whole, parts=parts, overview=overview)
