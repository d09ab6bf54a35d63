"""`arena-ray status`."""

import time
from dataclasses import replace

from arena_ray.planning.plan import Plan
from arena_ray.report import tables
from arena_ray.report.heartbeat import Heartbeat, duration
from arena_ray.report.recommendation import recommend
from arena_ray.report.terminal import Terminal
from arena_ray.scoring.results import ArenaResults, collect
from arena_ray.store.files import Store
from arena_ray.store.usage import is_starting


def run(name: str, store: Store) -> None:
    terminal = Terminal()
    if is_starting(store, name):
        return terminal.say(f"{name} is starting: it is reading its models and data")
    plan = Plan.require(store, name)
    beat = Heartbeat.load(store, name)
    if beat and beat.is_running:
        terminal.say(f"{name} is running: {beat.progress}")
    elif beat:
        terminal.say(f"{name} stopped {duration(time.time() - beat.at)} ago, unfinished; `arena-ray sweep` resumes it")
    else:
        terminal.say(f"{name} is not running")
    for results in collect(store, plan):
        terminal.say(f"\n{results.arena.model}, {results.arena.domain}: {_counts(results)}")
        if len(results.pooled) > 1:
            terminal.say("the front so far:")
            table = tables.points(results)
            front = [cells for cells, row in zip(table.rows, results.pooled, strict=True) if row.pareto]
            terminal.table(replace(table, rows=front, marked=set(), note=""))
        answer = recommend(store, plan, results)
        terminal.say(answer.text)
        for caveat in answer.caveats:
            terminal.say(f"note: {caveat}")
        for label, error in sorted({(row.trial_label, row.error) for row in results.rows if row.error}):
            terminal.say(f"failed: {label}: {error}")


def _counts(results: ArenaResults) -> str:
    trials, (_, *points) = results.arena.trials, results.rows
    trained = sum(map(results.is_trained, trials))
    scored = sum(row.status == "ok" for row in points)
    return f"{trained} of {len(trials)} trials trained, {scored} of {len(points)} points scored"
