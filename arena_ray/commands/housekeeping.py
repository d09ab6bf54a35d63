"""`arena-ray list` and `clean`."""

import sys
from collections import defaultdict

from rich.filesize import decimal

from arena_ray.errors import InputError
from arena_ray.report.formats import Table
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.terminal import Terminal
from arena_ray.report.tracking import forget
from arena_ray.store.files import Store
from arena_ray.store.older import second_experiment
from arena_ray.store.usage import KINDS, Usage, is_scratch, is_starting, stored_plan


def list_sweeps(store: Store) -> None:
    usage = Usage(store)
    terminal = Terminal()
    rows = []
    for sweep in filter(usage.of, usage.claims):
        plan = stored_plan(store, sweep) or {"arenas": []}
        trials = [trial for arena in plan["arenas"] for trial in arena["trials"]]
        counts = len(trials), sum(len(trial["points"]) for trial in trials)
        sizes = (decimal(usage.bytes_of(files)) for files in (usage.of(sweep), usage.only_of(sweep)))
        state = "damaged" if usage.claims[sweep].is_damaged else _state(store, sweep, bool(plan.get("errors")))
        rows.append([sweep, state, *map(str, counts), *sizes])
    if rows:
        header = ["sweep", "state", "trials", "points", "disk", "of that, its own"]
        note = "Sweeps share files. `arena-ray clean SWEEP` frees those that only that sweep uses."
        terminal.table(Table("sweeps", "Sweeps", header, rows, note))
    else:
        terminal.say(f"{store.uri} holds no sweep")
    if unused := _unused(store, usage):
        terminal.say(f"{decimal(usage.bytes_of(unused))} belong to no sweep; `arena-ray clean` frees them")


def _unused(store: Store, usage: Usage) -> set[str]:
    """Scratch files name no sweep, so they stay while any is running."""
    is_idle = all(_state(store, sweep) not in ("starting", "running") for sweep in usage.claims)
    return {file for file in usage.unused() if is_idle or not is_scratch(file)}


def _state(store: Store, sweep: str, has_errors: bool = False) -> str:
    if is_starting(store, sweep):
        return "starting"
    if beat := Heartbeat.load(store, sweep):
        return "running" if beat.is_running else "stopped"
    if "results.parquet" not in store.names(f"sweeps/{sweep}"):
        return "stopped"
    return "ended with failures" if has_errors else "finished"


def clean(store: Store, sweep: str | None, confirmed: bool) -> None:
    terminal = Terminal()
    usage, files = _to_delete(store, sweep)
    if not files:
        return terminal.say(f"nothing to delete in {store.uri}")
    terminal.say(f"in {store.uri}, {f'only {sweep} uses' if sweep else 'no sweep uses'}:")
    terminal.table(_summary(usage, files))
    if not (confirmed or _asked()):
        return terminal.say("nothing was deleted")
    usage, still = _to_delete(store, sweep)  # a sweep may have begun to use some while the question was open
    usage.remove(files & still)
    if sweep:
        forget(store, [sweep, second_experiment(sweep)], terminal.say)
    terminal.say(f"freed {decimal(usage.bytes_of(files & still))}")
    if sweep and (left := store.names(f"sweeps/{sweep}")):
        terminal.say(f"kept, as the sweep did not write them: {', '.join(left)} in {store.address(f'sweeps/{sweep}')}")


def _to_delete(store: Store, sweep: str | None) -> tuple[Usage, set[str]]:
    if store.read_json("store.json") is None:
        raise InputError(f"{store.uri} is not a store: it has no store.json")
    usage = Usage(store)
    if sweep is None:
        for name in (name for name, claim in usage.claims.items() if claim.is_damaged):
            advice = f"run it again, or delete it with `arena-ray clean {name}`"
            raise InputError(f"the plan of {name} is missing or damaged, so what it uses is unknown: {advice}")
        return usage, _unused(store, usage)
    if sweep not in usage.claims:
        raise store.unknown_sweep(sweep)
    if _state(store, sweep) in ("starting", "running"):
        raise InputError(f"{sweep} is running: stop it first")
    return usage, usage.only_of(sweep)


def _summary(usage: Usage, files: set[str]) -> Table:
    by_kind = defaultdict(list)
    for file in files:
        by_kind[file.partition("/")[0]].append(file)
    groups = {words: by_kind[kind] for kind, (words, _) in KINDS.items() if kind in by_kind} | {"in all": list(files)}
    rows = [[words, f"{len(own):,}", decimal(usage.bytes_of(own))] for words, own in groups.items()]
    checkpoints = sorted({file.split("/")[1] for file in by_kind.get("checkpoints", ())})
    note = f"The checkpoints are: {', '.join(checkpoints)}" if checkpoints else ""
    return Table("clean", "To delete", ["what", "files", "disk"], rows, note, name_columns=1)


def _asked() -> bool:
    print("Delete these for good? [y/N] ", end="", flush=True)
    if not (reply := sys.stdin.readline()):
        raise InputError("nobody answered the question, so nothing was deleted: --yes deletes without asking")
    return reply.strip().lower() in ("y", "yes")
