"""`arena-ray report`."""

import shlex
import sys
from pathlib import Path
from shutil import which

from arena_ray.planning.plan import Plan
from arena_ray.report import tables
from arena_ray.report.contrast import contrast
from arena_ray.report.recommendation import recommend
from arena_ray.report.stages import own_stages
from arena_ray.report.standing import anchor_costs
from arena_ray.report.terminal import Terminal
from arena_ray.report.tracking import View
from arena_ray.report.writing import write_report
from arena_ray.scoring.results import ArenaResults, collect
from arena_ray.store.files import Store


def run(name: str, store: Store) -> None:
    plan = Plan.require(store, name)
    with Terminal() as terminal:
        publish(store, plan, terminal)


def publish(store: Store, plan: Plan, terminal: Terminal, recommends: bool = True) -> list[ArenaResults]:
    """Write the report and MLflow's runs, and say what came out."""
    folder = f"sweeps/{plan.name}"
    terminal.divert(store.local_folder(folder) / "sweep.log")
    results = collect(store, plan)
    files = write_report(store, plan, results)
    with View(store, plan, terminal.say) as view:
        view.rebuild(results, files)
    for arena in results:
        if pilots := tables.pilots(arena.arena):
            terminal.table(pilots)
        if arena.pooled:
            terminal.table(tables.points(arena))
        for table in filter(
            None, (tables.labels(arena), tables.fields(arena), anchor_costs(arena), own_stages(plan.name, arena))
        ):
            terminal.say(f"{table.title}:")
            terminal.table(table)
        for line in (*recommend(store, plan, arena).lines(), *contrast(store, plan, arena)) if recommends else ():
            terminal.say(line)
        for label, error in arena.failures():
            terminal.say(f"no result for {label}: {error}")
    program = "arena-ray" if which("arena-ray") else shlex.quote(str(Path(sys.executable).with_name("arena-ray")))
    terminal.say(f"\nreport: {store.address(f'{folder}/report.html')}")
    terminal.say(f"MLflow: {view.server or f'{program} ui --storage {shlex.quote(store.uri)}'}")
    for line in view.guide:
        terminal.say(line)
    return results
