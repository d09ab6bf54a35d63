"""Everything in a sweep's folder: its Parquet tables, figures, text tables and the page."""

import json
import re
from collections.abc import Iterator, Sequence

from arena_ray.planning.plan import Plan
from arena_ray.report import spectra, tables
from arena_ray.report.anchors import anchor_costs, everyday_reply
from arena_ray.report.chart import Chart
from arena_ray.report.curves import Curves
from arena_ray.report.drawing import chart_files
from arena_ray.report.formats import Table
from arena_ray.report.naming import tasks
from arena_ray.report.page import Section, page
from arena_ray.report.predictors import predictors
from arena_ray.report.protocols import two_gradings
from arena_ray.report.recommendation import recommend
from arena_ray.report.rivals import rivals_table
from arena_ray.report.rollouts import rollouts_table
from arena_ray.report.stages import own_stages
from arena_ray.scoring.results import ArenaResults, as_tables
from arena_ray.store.files import Store
from arena_ray.store.usage import is_a_sweeps_file


def write_report(store: Store, plan: Plan, arenas: Sequence[ArenaResults]) -> dict[str, bytes]:
    """Returns the files that were written beside the Parquet ones, by name."""
    folder = f"sweeps/{plan.name}"
    stored = as_tables(arenas)
    files: dict[str, bytes] = {}
    for name, table in stored.items():
        store.write_table(f"{folder}/{name}.parquet", table, replace=True)
    if "spectra" not in stored:
        store.remove_file(f"{folder}/spectra.parquet")
    sections = [_section(store, plan, results) for results in arenas]
    overview = list(_overview(plan, arenas))
    for number, section in enumerate(sections, 1):
        results, arena = section.results, section.results.arena
        prefix = re.sub(r"[^\w.-]", "_", f"{number}-{arena.model.rpartition('/')[2]}-{arena.domain}-")
        whole = (tables.points(results, full=True), tables.benchmarks(results)) if len(results.pooled) > 1 else ()
        for block in filter(
            None, (*whole, section.lead, *section.findings, *section.scores, *section.updates, section.sampled)
        ):
            files |= _files_of(block, prefix if len(arenas) > 1 else "", tasks(arena))
    for table in overview:
        files |= _files_of(table)
    made = {"profile": plan.profile, "sweep": plan.config, "versions": plan.versions, "revisions": plan.revisions}
    config = json.dumps(made, indent=2)
    files |= {"report.html": page(store, plan, sections, overview, config).encode(), "config.json": config.encode()}
    for part in ("figures", "tables"):  # an earlier grid's files must not pass for this one's
        for name in {f"{part}/{name}" for name in store.names(f"{folder}/{part}")} - set(files):
            if is_a_sweeps_file(f"{folder}/{name}"):
                store.remove_file(f"{folder}/{name}")
    store.each(lambda name: store.write(f"{folder}/{name}", files[name]), files)
    return files


def _overview(plan: Plan, arenas: Sequence[ArenaResults]) -> Iterator[Table]:
    algorithms = {trial.algorithm for trial in plan.trials}
    for table in filter(None, (tables.table2(arenas), tables.table3(arenas))):
        yield table
        if plan.published:
            yield from tables.published(table.name, algorithms)


def _section(store: Store, plan: Plan, results: ArenaResults) -> Section:
    verdict = recommend(store, plan, results)
    sampled = rollouts_table(store, results)
    if len(results.pooled) < 2:
        return Section(results, verdict, sampled=sampled)
    charts = list(Curves(results, verdict.point).charts())
    of_spectra = results.spectra
    details = tables.labels(results), tables.fields(results), two_gradings(plan, results), tables.pilots(results.arena)
    updates: list[Table | Chart | None] = [predictors(results), spectra.summary(of_spectra) if of_spectra else None]
    scores: list[Table | Chart] = [*charts[1:], *filter(None, details)]
    updates += spectra.charts(of_spectra)
    findings = [own_stages(plan.name, results), anchor_costs(results), everyday_reply(store, plan, results)]
    if best := results.decision.best:
        row = results.row_of(*best)
        findings += [rivals_table(results, row), tables.confusions(results, row)]
    lead = next(iter(charts), None)
    return Section(results, verdict, lead, [*filter(None, findings)], scores, [*filter(None, updates)], sampled)


def _files_of(block: Table | Chart, prefix: str = "", source: str = "") -> dict[str, bytes]:
    folder, files = ("tables", block.files()) if isinstance(block, Table) else ("figures", chart_files(block, source))
    return {f"{folder}/{prefix}{block.name}.{suffix}": content for suffix, content in files.items()}
