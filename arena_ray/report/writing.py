"""Everything in a sweep's folder: its Parquet tables, figures, text tables and the page."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from jinja2 import Environment, PackageLoader

from arena_ray.evaluation.record import SweepRecord
from arena_ray.evaluation.results import POOLED_SCHEMA, SCHEMA, ArenaResults, as_table
from arena_ray.report import spectra, style, tables
from arena_ray.report.answer import answer
from arena_ray.report.curves import Curves
from arena_ray.report.examples import lost_examples
from arena_ray.report.formats import Table
from arena_ray.report.naming import tasks
from arena_ray.report.style import Picture
from arena_ray.store.files import Store


@dataclass(frozen=True)
class _Image:
    title: str
    caption: str
    png: str


def write_report(
    store: Store, sweep: SweepRecord, arenas: Sequence[ArenaResults], screening: ArenaResults | None = None
) -> dict[str, bytes]:
    """Returns the files that were written beside the Parquet ones, by name."""
    folder = f"sweeps/{sweep.name}"
    _write_parquet(store, folder, arenas)
    files: dict[str, bytes] = {}
    sections = []
    for number, arena in enumerate(arenas, 1):
        record = arena.record
        prefix = re.sub(r"[^\w.-]", "_", f"{number}-{record.model.rpartition('/')[2]}-{record.domain}-") * (
            len(arenas) > 1
        )
        verdict = answer(sweep, arena)
        blocks = _place(_blocks(arena, verdict.point, screening), prefix, files) if len(arena.pooled) > 1 else []
        about = {"record": record, "tasks": tasks(record), "answer": verdict, "failed": arena.failures()}
        sections.append(about | {"blocks": blocks, "lost": lost_examples(store, arena)})
    overview = _place(_overview(sweep, arenas), "", files)
    page = Environment(loader=PackageLoader("arena_ray.report", ""), autoescape=True).get_template("report.html")
    config = json.dumps({"profile": sweep.profile, "sweep": sweep.config, "versions": sweep.versions}, indent=2)
    files |= {"report.html": page.render(sweep=sweep, sections=sections, overview=overview, config=config).encode()}
    files |= {"config.json": config.encode()}
    for part in ("figures", "tables"):  # an earlier grid's files must not pass for this one's
        for name in {f"{part}/{name}" for name in store.names(f"{folder}/{part}")} - set(files):
            store.remove_file(f"{folder}/{name}")
    for name, content in files.items():
        store.write(f"{folder}/{name}", content)
    return files


def _write_parquet(store: Store, folder: str, arenas: Sequence[ArenaResults]) -> None:
    found = {
        "results": as_table([row for arena in arenas for row in arena.rows], SCHEMA),
        "pooled": as_table([row for arena in arenas for row in arena.pooled], POOLED_SCHEMA),
        "benchmarks": as_table([row for arena in arenas for row in arena.benchmarks]),
    }
    if analysed := [arena.spectra for arena in arenas if arena.spectra is not None]:
        found["spectra"] = pa.concat_tables(analysed)
    else:
        store.remove_file(f"{folder}/spectra.parquet")
    for name, table in found.items():
        store.write_table(f"{folder}/{name}.parquet", table, replace=True)


def _overview(sweep: SweepRecord, arenas: Sequence[ArenaResults]) -> Iterable[Table | None]:
    algorithms = {trial.algorithm for arena in sweep.arenas for trial in arena.trials}
    for table in filter(None, (tables.table2(arenas), tables.table3(arenas))):
        yield table
        yield tables.published(table.name, algorithms) if sweep.published else None


def _blocks(arena: ArenaResults, best: Any, screening: ArenaResults | None) -> Iterable[Table | Picture | None]:
    if screening:
        caption = f"Every candidate, on the first few questions only. {tasks(screening.record)}"
        yield replace(Curves(screening).alpha_curves(), name="screening", title="The first round", caption=caption)
    pictures = Curves(arena, best).pictures()
    yield next(pictures, None)
    yield tables.points(arena, full=True)
    yield tables.fronts(arena) if arena.record.tasks("target") else None
    yield from pictures
    if arena.spectra is not None:
        yield spectra.summary(arena.spectra)
        yield from spectra.figures(arena.spectra, f"{arena.record.model}, tuned for {arena.record.tasks('target')}.")
    yield tables.predictors(arena)
    yield tables.benchmarks(arena)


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
