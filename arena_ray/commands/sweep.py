"""`arena-ray sweep`."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from arena_ray.commands import stages
from arena_ray.commands.export import Export
from arena_ray.commands.opening import opening
from arena_ray.commands.outputs import require_exportable
from arena_ray.commands.preparing import for_a_sweep
from arena_ray.commands.report import announce, publish
from arena_ray.commands.versions import save_plan
from arena_ray.config import grid
from arena_ray.config.loading import Config
from arena_ray.errors import InputError
from arena_ray.events import Event, Failed, Stepped
from arena_ray.lab.budget import deadline_of
from arena_ray.lab.chosen import save_chosen
from arena_ray.lab.lab import Lab
from arena_ray.lab.pricing import price_at_most
from arena_ray.lab.program import sweep
from arena_ray.lab.schedule import Deadline
from arena_ray.lab.search import batches_of
from arena_ray.models.allocator import collecting_seldom
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import Inputs, read_inputs
from arena_ray.planning.plan import Plan
from arena_ray.planning.reading import choices_from_data
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.progress import LiveProgress
from arena_ray.report.terminal import Terminal
from arena_ray.report.tracking import View
from arena_ray.runners import Runner, RunnerName, choose_runner, started
from arena_ray.store.files import Store
from arena_ray.work.cost import Cost, Rates
from arena_ray.work.graph import Graph
from arena_ray.work.train import Training

ONE_ARENA = "--out exports one model, and this sweep has several bases or domains: export a point by its name"


def run(config: Config, store: Store, runner: str | None = None, out: Path | None = None) -> bool:
    """Runs a sweep, reports it and exports its model. Returns whether all of it succeeded."""
    if out:
        require_exportable(out, store)
        if len({(subject.model, subject.domain) for subject in grid.subjects(config.sweep)}) > 1:
            raise InputError(ONE_ARENA)
    if config.sweep.stages:
        return stages.run(config, store, out, lambda stage, folder: run(stage, store, runner, folder))
    with Terminal() as terminal:
        plan = compute(config, store, terminal, runner)
        results = publish(store, plan, terminal)
        Heartbeat.clear(store, plan.name)
        announce(store, plan, results, terminal, will_export=bool(out))
        if out and len(results) > 1:
            raise InputError(ONE_ARENA)
        if out:
            Export(out, store, terminal.say, data_dir=config.locations.data_dir).recommended(plan, *results)
    return not plan.errors and all(row.status == "ok" for arena in results for row in arena.rows)


@collecting_seldom()
def compute(config: Config, store: Store, terminal: Terminal, runner_name: str | None = None) -> Plan:
    """Reads a sweep's inputs, runs its program in a lab, and saves its plan."""
    began = time.monotonic()
    config = for_a_sweep(config, store, terminal, runner_name)
    finder = Finder(config)
    cells = checked_cells(finder)
    where = choose_runner(runner_name, config.sweep.resources, config.hardware)
    terminal.say(opening(config, store, where))
    inputs = read_inputs(finder, cells, store)
    rates = Rates.load(store, config, cells[0].train.dtype if cells else "float32")
    deadline = deadline_of(inputs, store, rates, began)
    store.create()
    terminal.divert(store.local_folder(f"sweeps/{config.sweep.name}") / "sweep.log")
    for choice in choices_from_data(finder, inputs):
        terminal.say(f"chosen: {choice}")
    with ExitStack() as stack:
        operator = _Operator(inputs, store, deadline, rates, terminal, where, stack)
        lab = Lab(inputs, store, deadline, operator.perform, terminal.say)
        stack.enter_context(lab.plan.claiming(store))
        plan = sweep(lab, batches_of(lab))
        if operator.runner is None:
            terminal.say("everything is stored already")
        plan = save_plan(store, plan.with_errors(lab.outcomes), terminal.say)
        if lab.choices:
            for address in save_chosen(finder, lab.inputs, lab.cells, store):
                terminal.say(f"these choices as a sweep file: {address}")
        return plan


class _Operator:
    """Has a runner do the lab's graphs, and shows what happens. Nothing starts until some work is lacking."""

    def __init__(
        self,
        inputs: Inputs,
        store: Store,
        deadline: Deadline,
        rates: Rates,
        terminal: Terminal,
        where: RunnerName,
        stack: ExitStack,
    ) -> None:
        self._inputs = inputs
        self._store = store
        self._deadline = deadline
        self._rates = rates
        self._terminal, self._where, self._stack = terminal, where, stack
        self.runner: Runner | None = None

    def perform(self, plan: Plan, graph: Graph, costs: Mapping[str, Cost]) -> None:
        self._plan, self._graph = plan, graph
        self._failed_owners: set[str] = set()
        self._save()
        self.runner = self.runner or self._start()
        self._progress.follow(plan, graph, costs)
        graph.listener = self._show
        self.runner.run(graph)

    def _start(self) -> Runner:
        store, settings, enter = self._store, self._inputs.config.sweep, self._stack.enter_context
        at_most = price_at_most(self._inputs, store, self._deadline)
        self._view = enter(View(store, self._plan, self._terminal.say).while_working())
        self._progress = enter(LiveProgress(store, settings.name, self._terminal, self._rates, at_most.cost_left))
        return enter(started(self._where, store, settings.resources, f"sweeps/{settings.name}/tune"))

    def _save(self) -> None:
        save_plan(self._store, self._plan.with_errors(self._graph.outcomes), self._terminal.say)

    def _show(self, event: Event) -> None:
        """A trial's first failure is saved at once, for `status`."""
        self._progress.show(event)
        if isinstance(event, Stepped) and event.rollouts and event.work in self._graph.pending:
            run = cast(Training, self._graph.pending[event.work]).trained
            self._view.show_rollouts(event, run.label)
            if run.pilot_of:
                self._view.show_pilot(event, f"{run.label} to {run.steps}")
        if not isinstance(event, Stepped | Failed) or event.work not in self._progress.owners:
            return
        arena, trial = self._progress.owners[event.work]
        if isinstance(event, Stepped) and trial and event.work == trial.checkpoints[0].stored:
            self._view.show(event, arena, trial)
        owner = trial or arena
        is_first_failure = isinstance(event, Failed) and owner.key not in self._failed_owners
        if is_first_failure and any(piece.name == event.work for piece in owner.work):
            self._failed_owners.add(owner.key)
            self._save()
