"""`arena-ray report`."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from shutil import which

from arena_ray.planning.plan import Plan
from arena_ray.report import tables
from arena_ray.report.anchors import anchor_costs, everyday_reply
from arena_ray.report.database import served_database
from arena_ray.report.formats import Table
from arena_ray.report.recommendation import recommend
from arena_ray.report.rivals import rivals_table
from arena_ray.report.stages import own_stages
from arena_ray.report.terminal import Terminal
from arena_ray.report.tracking import View
from arena_ray.report.writing import write_report
from arena_ray.scoring.results import ArenaResults, collect
from arena_ray.store.files import Store


def run(name: str, store: Store) -> None:
    plan = Plan.require(store, name)
    with Terminal() as terminal:
        announce(store, plan, publish(store, plan, terminal), terminal)


def publish(store: Store, plan: Plan, terminal: Terminal) -> list[ArenaResults]:
    """Writes the report and MLflow's runs, prints the tables, and says where the rest is."""
    folder = f"sweeps/{plan.name}"
    terminal.divert(store.local_folder(folder) / "sweep.log")
    results = collect(store, plan)
    files = write_report(store, plan, results)
    with View(store, plan, terminal.say) as view:
        view.rebuild(results, files)
    for arena in results:
        for table in filter(None, _tables(store, plan, arena)):
            terminal.say(f"{table.title}:")
            terminal.table(table)
        for label, error in arena.failures():
            terminal.say(f"no result for {label}: {error}")
    terminal.say(f"report: {store.address(f'{folder}/report.html')}")
    for line in view.guide or [f"MLflow: {_way_to_mlflow(store)}"]:
        terminal.say(line)
    return results


def _tables(store: Store, plan: Plan, results: ArenaResults) -> Iterator[Table | None]:
    yield tables.pilots(results.arena)
    if results.pooled:
        yield tables.points(results)
    yield tables.labels(results)
    yield tables.fields(results)
    if results.decision.best:
        yield rivals_table(results, results.row_of(*results.decision.best))
    yield anchor_costs(results)
    yield everyday_reply(store, plan, results)
    yield own_stages(plan.name, results)


def _way_to_mlflow(store: Store) -> str:
    if not served_database(store):
        return "wherever MLFLOW_TRACKING_URI leads"
    program = "arena-ray" if which("arena-ray") else str(Path(sys.executable).with_name("arena-ray"))
    return shlex.join([program, "ui", "--storage", store.uri])


def announce(
    store: Store, plan: Plan, arenas: Sequence[ArenaResults], terminal: Terminal, will_export: bool = False
) -> None:
    """Prints each recommendation after its caveats, so that the answer is what stays on the screen."""
    for results in arenas:
        answer = recommend(store, plan, results)
        if len(arenas) > 1:
            terminal.say(f"\n{results.arena.model}, {results.arena.domain}:")
        for caveat in answer.caveats:
            terminal.say(f"note: {caveat}")
        if answer.task_only:
            for line in answer.task_only.lines():
                terminal.say(line)
        terminal.say(f"\n{answer.text}")
        if answer.command and not will_export:
            terminal.say(f"export it: {answer.command}")
