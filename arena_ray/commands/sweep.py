"""`arena-ray sweep`."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from shutil import which

import torch

from arena_ray.commands.export import Export
from arena_ray.commands.outputs import require_exportable
from arena_ray.commands.report import publish
from arena_ray.commands.versions import save_plan
from arena_ray.config import grid
from arena_ray.config.loading import Config
from arena_ray.errors import InputError
from arena_ray.events import Event, Failed, Stepped
from arena_ray.planning.checks import checked_candidates
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.planning.plan import Pilot, Plan
from arena_ray.planning.preflight import Preflight
from arena_ray.planning.reading import choices_from_data
from arena_ray.policies import Automatic, policy_of
from arena_ray.policies.chosen import save_chosen
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.progress import LiveProgress
from arena_ray.report.terminal import Terminal
from arena_ray.report.tracking import View
from arena_ray.runners import choose_runner, started
from arena_ray.scoring.decision import gain_and_loss
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.work.cost import Rates

ONE_ARENA = "--out exports one model, and this sweep has several bases or domains: export a point by its name"


def run(config: Config, store: Store, runner: str | None = None, out: Path | None = None) -> bool:
    """Returns whether all of it succeeded."""
    if out:
        require_exportable(out, store)
        if len({(subject.model, subject.domain) for subject in grid.subjects(config.sweep)}) > 1:
            raise InputError(ONE_ARENA)
    with Terminal() as terminal:
        plan = compute(config, store, terminal, runner)
        results = publish(store, plan, terminal)
        Heartbeat.clear(store, plan.name)
        if out and len(results) > 1:
            raise InputError(ONE_ARENA)
        if out:
            Export(out, store, terminal.say, data_dir=config.locations.data_dir).recommended(plan, *results)
    return not plan.errors and all(row.status == "ok" for arena in results for row in arena.rows)


def compute(config: Config, store: Store, terminal: Terminal, runner_name: str | None = None) -> Plan:
    """Fill the store with the work that the sweep's policy wants. A runner starts only if some is lacking."""
    finder, sweep, began = Finder(config), config.sweep, time.monotonic()
    candidates, where = checked_candidates(finder), choose_runner(runner_name, sweep.resources)
    terminal.say(_opening(config, store, where))
    inputs = read_inputs(finder, candidates, store)
    rates = Rates.load(store, sweep, candidates[0].train.dtype if candidates else "float32")
    policy, runner, said = policy_of(inputs, store, rates, began), None, set[str]()
    store.create()
    preflight = Preflight(policy.inputs, store, terminal.say)
    terminal.divert(store.local_folder(f"sweeps/{sweep.name}") / "sweep.log")
    with policy.plan.claiming(store), ExitStack() as stack:
        while True:
            graph = policy.next()
            for choice in (x for x in (*choices_from_data(finder, inputs), *policy.choices) if x not in said):
                terminal.say(f"chosen: {choice}")
                said.add(choice)
            if not graph:
                break
            preflight.prepare(policy.plan, graph)
            _saved(policy, store, terminal)
            if runner is None:
                view = stack.enter_context(View(store, policy.plan, terminal.say))
                progress = stack.enter_context(LiveProgress(store, sweep.name, terminal, rates))
                runner = stack.enter_context(started(where, store, sweep.resources, partial(_scores, policy, store)))
            progress.follow(policy.plan, graph, policy.cost_later())
            graph.listener = partial(_show, policy, store, terminal, progress, view, set())
            runner.run(graph)
        if runner is None:
            terminal.say("everything is stored already")
        plan = _saved(policy, store, terminal)
        for address in save_chosen(finder, policy.inputs, policy.settled, store) if policy.choices else ():
            terminal.say(f"these choices as a sweep file: {address}")
        return plan


def _opening(config: Config, store: Store, runner: str) -> str:
    where = "on Ray" if runner == "ray" else "in this process"
    text = f"profile {config.profile}: sweep {config.sweep.name}, {where}, stored in {store.uri}"
    is_unseen = which("nvidia-smi") and not torch.cuda.is_available()
    return (
        f"{text}; torch cannot use this machine's GPU: `arena-ray doctor --profile gpu` says why" if is_unseen else text
    )


def _saved(policy: Automatic, store: Store, terminal: Terminal) -> Plan:
    return save_plan(store, policy.plan.with_errors(policy.outcomes), terminal.say)


def _show(
    policy: Automatic,
    store: Store,
    terminal: Terminal,
    progress: LiveProgress,
    view: View,
    failed: set[str],
    event: Event,
) -> None:
    """A trial's first failure is saved at once, for `status`."""
    progress.show(event)
    arena, trial = progress.owners.get(event.work, (policy.plan.arenas[0], None))
    if isinstance(trial, Pilot):
        return
    if isinstance(event, Stepped) and trial and event.work == trial.checkpoints[0].stored:
        view.show(event, arena, trial)
    owner = trial or arena
    if isinstance(event, Failed) and owner.key not in failed and any(x.name == event.work for x in owner.work):
        failed.add(owner.key)
        _saved(policy, store, terminal)


def _scores(policy: Automatic, store: Store, training: str) -> dict[str, float]:
    for arena in policy.plan.arenas:
        for trial in (trial for trial in arena.trials if trial.checkpoints[0].stored == training):
            if scores := gain_and_loss(Scorer(store, arena), policy.plan, trial):
                return dict(zip(("target_gain", "general_loss"), scores, strict=True))
    return {}
