"""`arena-ray sweep`."""

from contextlib import ExitStack
from shutil import which

from arena_ray.cluster.connection import connect
from arena_ray.commands.report import publish
from arena_ray.config.loading import Config
from arena_ray.evaluation.record import SweepRecord
from arena_ray.events import Event, Failed
from arena_ray.planning import backlog
from arena_ray.planning.planner import Planner
from arena_ray.planning.preflight import Preflight
from arena_ray.planning.search import Search
from arena_ray.planning.trial import Trial
from arena_ray.report.terminal import Terminal
from arena_ray.report.tracking import View
from arena_ray.store.files import Store


def run(config: Config, store: Store) -> bool:
    """Returns whether all of it succeeded."""
    planner = Planner(config, store)
    idle = "; this machine has a GPU, which --profile gpu or paper would use" if which("nvidia-smi") else ""
    with Terminal() as terminal:
        terminal.say(
            f"profile {config.profile}: sweep {config.sweep.name}, in {store.uri}"
            + idle * (not config.sweep.resources.gpu)
        )
        with ExitStack() as stack:
            record = compute(planner, terminal, stack)
        results = publish(store, record, terminal)
    return not record.errors and all(row["status"] == "ok" for arena in results for row in arena.rows)


def compute(planner: Planner, terminal: Terminal, stack: ExitStack) -> SweepRecord:
    """Fill the store with what it lacks. Ray is joined only if there is work, and stays so until `stack` closes."""
    store, errors = planner.store, dict[str, str]()
    trials = planner.add_all()
    search = Search(planner) if planner.searches else None
    if search and len(done := [search.trial(x) for x in search.remembered()]) == search.budget:
        trials, search = trials + done, None
    unscored = [trial for trial in trials if not backlog.is_scored(planner, trial)]
    bases = [arena for arena in planner.arenas.values() if not arena.is_scored(store, arena.base)]
    if unscored or search or bases or any(backlog.probes(planner)) or any(backlog.spectra(planner)):
        store.create()
        terminal.divert(store.local_folder(f"sweeps/{planner.sweep.name}") / "sweep.log")
        preflight = Preflight(planner, terminal.say)
        for arena in planner.arenas.values():
            preflight.check_arena(arena)
        for trial in unscored:
            preflight.prepare(trial)
        planner.record().save(store)
        terminal.begin(planner, unscored, len(bases))
        with View(store, planner.record(), terminal.say) as view:

            def notify(event: Event) -> None:
                if isinstance(event, Failed):
                    errors.setdefault(event.trial, event.cause)
                terminal.show(event)
                view.show(event, planner)

            def prepare(trial: Trial) -> None:
                preflight.prepare(trial)
                planner.record().save(store)

            stack.enter_context(connect())
            from arena_ray.cluster.execution import execute

            execute(planner, unscored, search, prepare, notify)
    else:
        terminal.say("everything is stored already")
    record = planner.record(errors)
    record.save(store)
    return record
