"""Everything in a sweep's folder: its Parquet tables, figures, text tables and the page."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader

from arena_ray.planning.plan import Arena, Plan
from arena_ray.report import spectra, style, tables
from arena_ray.report.anchors import anchor_costs
from arena_ray.report.answer import Answer, answer
from arena_ray.report.curves import Curves
from arena_ray.report.examples import Lost, lost_examples
from arena_ray.report.formats import Table
from arena_ray.report.naming import tasks
from arena_ray.report.protocols import two_gradings
from arena_ray.report.style import Picture
from arena_ray.scoring.results import ArenaResults, as_tables
from arena_ray.scoring.rows import PointRow
from arena_ray.store.files import Store


@dataclass(frozen=True)
class _Image:
    title: str
    caption: str
    png: str


@dataclass(frozen=True)
class _Section:
    arena: Arena
    tasks: str
    answer: Answer
    failed: list[tuple[str, str]]
    blocks: list[Table | _Image]
    lost: list[Lost]


def write_report(store: Store, plan: Plan, arenas: Sequence[ArenaResults]) -> dict[str, bytes]:
    """Returns the files that were written beside the Parquet ones, by name."""
    folder, stored, files, sections = f"sweeps/{plan.name}", as_tables(arenas), dict[str, bytes](), []
    for name, table in stored.items():
        store.write_table(f"{folder}/{name}.parquet", table, replace=True)
    if "spectra" not in stored:
        store.remove_file(f"{folder}/spectra.parquet")
    for number, results in enumerate(arenas, 1):
        arena, verdict = results.arena, answer(store, plan, results)
        prefix = re.sub(r"[^\w.-]", "_", f"{number}-{arena.model.rpartition('/')[2]}-{arena.domain}-")
        blocks = _blocks(plan, results, verdict.point) if len(results.pooled) > 1 else ()
        shown = _place(blocks, prefix if len(arenas) > 1 else "", files)
        sections.append(
            _Section(arena, tasks(arena), verdict, results.failures(), shown, lost_examples(store, results))
        )
    overview = _place(_overview(plan, arenas), "", files)
    page = Environment(loader=PackageLoader("arena_ray.report", ""), autoescape=True).get_template("report.html")
    made = {"profile": plan.profile, "sweep": plan.config, "versions": plan.versions, "revisions": plan.revisions}
    config = json.dumps(made, indent=2)
    files |= {"report.html": page.render(sweep=plan, sections=sections, overview=overview, config=config).encode()}
    files |= {"config.json": config.encode()}
    for part in ("figures", "tables"):  # an earlier grid's files must not pass for this one's
        for name in {f"{part}/{name}" for name in store.names(f"{folder}/{part}")} - set(files):
            store.remove_file(f"{folder}/{name}")
    for name, content in files.items():
        store.write(f"{folder}/{name}", content)
    return files


def _overview(plan: Plan, arenas: Sequence[ArenaResults]) -> Iterable[Table | None]:
    algorithms = {trial.algorithm for trial in plan.trials}
    for table in filter(None, (tables.table2(arenas), tables.table3(arenas))):
        yield table
        if plan.published:
            yield from tables.published(table.name, algorithms)


def _blocks(plan: Plan, results: ArenaResults, best: PointRow | None) -> Iterable[Table | Picture | None]:
    pictures = Curves(results, best).pictures()
    yield next(pictures, None)
    yield tables.points(results, full=True)
    yield anchor_costs(results)
    yield tables.labels(results)
    yield tables.fronts(results) if results.arena.tasks("target") else None
    yield from pictures
    if results.spectra:
        yield spectra.summary(results.spectra)
        yield from spectra.figures(
            results.spectra, f"{results.arena.model}, tuned for {results.arena.tasks('target')}."
        )
    yield tables.predictors(results)
    yield tables.benchmarks(results)
    yield two_gradings(plan, results)


def _place(blocks: Iterable[Table | Picture | None], prefix: str, files: dict[str, bytes]) -> list[Table | _Image]:
    """Add each block's own files, and return what the page shows of it."""
    shown: list[Table | _Image] = []
    for block in blocks:
        if isinstance(block, Table):
            files |= {f"tables/{prefix}{block.name}.{suffix}": content for suffix, content in block.files().items()}
            shown.append(block)
        elif block:
            rendered = style.render(block)
            files |= {f"figures/{prefix}{block.name}.{suffix}": content for suffix, content in rendered.items()}
            shown.append(_Image(block.title, block.caption, base64.b64encode(rendered["png"]).decode()))
    return shown
