"""Earlier versions of a sweep. A name stands for its latest run, and what that would replace is kept as `NAME.1`."""

import re
from collections.abc import Callable
from itertools import count

from arena_ray.planning.plan import Plan
from arena_ray.report.heartbeat import is_finished
from arena_ray.report.tracking import View
from arena_ray.report.writing import write_report
from arena_ray.scoring.results import collect
from arena_ray.store.files import Store
from arena_ray.store.usage import is_a_sweeps_file

_MOVED = r"chosen.*|given-.*"
_OF_THE_RUN = ("sweep.json", "starting.json", "progress.json", "clock.json", "sweep.log")
_NAME_CHARACTERS = 90


def save_plan(store: Store, plan: Plan, say: Callable[[str], None]) -> Plan:
    """Saves a plan under its name, and first moves away any other sweep that has the name and something to lose."""
    stored = Plan.load(store, plan.name)
    previous = stored.previous if stored else None
    if stored and _outcome(stored) != _outcome(plan):
        was_finished = is_finished(store, plan.name)
        if was_finished or _trained(store, stored) - _checkpoints(plan):
            kept = _keep(store, stored, say)
            say(f"the earlier sweep called {plan.name} is kept as {kept}; `arena-ray clean {kept}` deletes it")
            previous = kept if was_finished else previous
    plan = plan.model_copy(update={"previous": previous})
    plan.save(store)
    return plan


def _outcome(plan: Plan) -> object:
    """Returns all that decides which model a sweep recommends."""
    arenas = [
        (
            [(benchmark.shards, benchmark.max_drop) for benchmark in arena.benchmarks],
            {arena.base.key, *(point.key for trial in arena.trials for point in trial.points)},
        )
        for arena in plan.arenas
    ]
    return arenas, plan.evaluation


def _checkpoints(plan: Plan) -> set[str]:
    return {checkpoint.stored for trial in plan.trials for checkpoint in trial.checkpoints if checkpoint.stored}


def _trained(store: Store, plan: Plan) -> set[str]:
    return {name for name in _checkpoints(plan) if store.weights_digest(name) is not None}


def _keep(store: Store, plan: Plan, say: Callable[[str], None]) -> str:
    """Returns the new name. The plan is saved first, so its work is safe from `clean` wherever this is killed."""
    folder = f"sweeps/{plan.name}"
    kept = plan.model_copy(update={"name": _name_for(store, plan)})
    kept.save(store)
    files = [name.removeprefix(f"{folder}/") for name in store.sizes(folder) if is_a_sweeps_file(name)]
    for name in files:
        if re.fullmatch(_MOVED, name):
            store.write(f"sweeps/{kept.name}/{name}", store.read(f"{folder}/{name}") or b"", replace=False)
    if is_finished(store, plan.name):  # its report and its MLflow runs hold commands that name it
        results = collect(store, kept)
        report = write_report(store, kept, results)
        with View(store, kept, say, earlier_name=plan.name) as view:
            view.rebuild(results, report)
    for name in set(files) - set(_OF_THE_RUN):
        store.remove_file(f"{folder}/{name}")
    return kept.name


def _name_for(store: Store, plan: Plan) -> str:
    """Returns the first numbered name that is free, or that holds this very sweep already."""
    taken = store.names("sweeps")
    for number in count(1):
        name = f"{plan.name[:_NAME_CHARACTERS]}.{number}"
        holder = Plan.load(store, name)
        if name not in taken or (holder and _outcome(holder) == _outcome(plan)):
            return name
    raise AssertionError
