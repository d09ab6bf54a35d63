"""`arena-ray sweep`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from shutil import which
from typing import Any

from arena_ray.cluster.connection import connect
from arena_ray.commands.report import publish
from arena_ray.config.loading import Config
from arena_ray.events import Event, Failed
from arena_ray.planning.checks import checked_candidates
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import Inputs, read_inputs
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.planning.planner import make_plan
from arena_ray.planning.preflight import Preflight
from arena_ray.report.progress import LiveProgress
from arena_ray.report.tally import Heartbeat, Tally
from arena_ray.report.terminal import Terminal
from arena_ray.report.tracking import View
from arena_ray.scoring.racing import opening, wanted
from arena_ray.search import Search
from arena_ray.store.files import Store
from arena_ray.work.grade import Grading
from arena_ray.work.work import Work, missing


def run(config: Config, store: Store) -> bool:
    """Returns whether all of it succeeded."""
    finder = Finder(config)
    candidates = checked_candidates(finder)
    idle = which("nvidia-smi") and not config.sweep.resources.gpu
    hint = "; this machine has a GPU, which --profile gpu or paper would use" if idle else ""
    with Terminal() as terminal:
        terminal.say(f"profile {config.profile}: sweep {config.sweep.name}, in {store.uri}{hint}")
        with ExitStack() as stack:
            plan = compute(read_inputs(finder, candidates, store), store, terminal, stack)
        results = publish(store, plan, terminal)
    Heartbeat.clear(store, plan.name)
    return not plan.errors and all(row.status == "ok" for arena in results for row in arena.rows)


def compute(inputs: Inputs, store: Store, terminal: Terminal, stack: ExitStack) -> Plan:
    """Fill the store with what it lacks. Ray is joined only if there is work, and stays so until `stack` closes."""
    plan = make_plan(inputs, store)
    search = Search(inputs, store, plan) if inputs.config.sweep.searches else None
    plan = search.plan if search else plan
    store.create()
    stack.enter_context(plan.claiming(store))
    lacking = missing(store, wanted(store, plan).work)
    if lacking or (search and search.trials_left):
        plan = _Run(inputs, store, plan, search, terminal).finish({piece.name for piece in lacking}, stack)
    else:
        terminal.say("everything is stored already")
    plan.save(store)
    return plan


class _Run:
    """One go at a plan's missing work. A search extends the plan as it goes."""

    def __init__(self, inputs: Inputs, store: Store, plan: Plan, search: Search | None, terminal: Terminal) -> None:
        self._inputs, self._store, self._plan, self._search, self._terminal = inputs, store, plan, search, terminal
        self._preflight, self._errors = Preflight(inputs, store, terminal.say), dict[str, str]()
        grower = "search" if search else "race" if plan.evaluation.race else None
        self._tally = Tally(search.trials_left if search else 0, f"the {grower} may ask for more" if grower else "")

    def finish(self, lacking: set[str], stack: ExitStack) -> Plan:
        """`lacking` names the work that is missing."""
        store, terminal, resources = self._store, self._terminal, self._inputs.config.sweep.resources
        terminal.divert(log := store.local_folder(f"sweeps/{self._plan.name}") / "sweep.log")
        bases, trials = self._prepare(lacking)
        count = len(trials) + (self._search.trials_left if self._search else 0)
        terminal.say(f"trials to train or score: {count}; the log is {log}")
        progress = LiveProgress(store, self._plan.name, terminal, self._tally)
        with View(store, self._plan, terminal.say) as view, progress:

            def notify(event: Event) -> None:
                if isinstance(event, Failed) and event.owner not in self._errors:
                    self._errors[event.owner] = event.cause
                    self._with_errors().save(store)
                progress.show(event, self._plan)
                view.show(event, self._plan)

            stack.enter_context(connect())
            from arena_ray.cluster import execution

            methods = [candidate.method for candidate in self._inputs.candidates]
            methods += [outside.continued for outside in self._inputs.outside if outside.continued]
            slot = execution.choose_slot(resources, methods if count else [], notify)
            with execution.start(store, slot, resources, notify) as running:
                if self._search:
                    running.search(chain(trials, self._suggestions(self._search)), bases)
                else:
                    running.train_and_score([trial for trial in trials if not trial.is_repair], bases)
                    running.train_and_score(list(self._repairs(trials, notify)))
                running.analyse(self._plan.trials)
                if self._plan.evaluation.race:
                    running.grade_rounds(self._rounds({piece.name for trial in trials for piece in trial.work}))
                running.wait()
            self._tally.close()
        return self._with_errors()

    def _with_errors(self) -> Plan:
        return self._plan.model_copy(update={"errors": dict(self._errors)})

    def _prepare(self, lacking: set[str]) -> tuple[list[Arena], list[Trial]]:
        """Returns the arenas whose base is not scored, and the trials that are not."""

        def unscored(owner: Arena | Trial) -> list[Work[Any]]:
            return [piece for piece in owner.work if piece.name in lacking and piece.runs_on != "task"]

        bases, trials = [], []
        for arena in self._plan.arenas:
            self._preflight.prepare_arena(arena)
            if work := unscored(arena):
                self._expect(arena.key, work)
                bases.append(arena)
            for trial in (opening(self._plan, arena, trial) for trial in arena.trials):
                if work := unscored(trial):
                    self._preflight.prepare_trial(arena, trial)
                    self._expect(trial.key, work)
                    trials.append(trial)
        self._plan.save(self._store)
        return bases, trials

    def _expect(self, owner: str, work: Sequence[Work[Any]], was_suggested: bool = False) -> None:
        answers = {piece.name: piece.shard.size * piece.shard.samples for piece in work if isinstance(piece, Grading)}
        self._tally.expect(owner, any(piece.runs_on == "workers" for piece in work), answers, was_suggested)

    def _repairs(self, trials: list[Trial], notify: Callable[[Event], None]) -> Iterator[Trial]:
        """They come after the other trials, so that no two trials train the same checkpoint at once."""
        for trial in (trial for trial in trials if trial.is_repair):
            sources = (need for piece in trial.trainings for need in piece.needs if need.runs_on == "workers")
            if missing(self._store, trial.trainings) and missing(self._store, sources):
                notify(Failed(trial.key, "the trial that it repairs has no checkpoint"))
            else:
                yield trial

    def _suggestions(self, search: Search) -> Iterator[Trial]:
        for trial in search.new_trials():
            self._plan = search.plan
            self._with_errors().save(self._store)
            self._preflight.prepare_trial(self._plan.arenas[0], trial)
            opened = opening(self._plan, self._plan.arenas[0], trial)
            self._expect(trial.key, missing(self._store, opened.work), was_suggested=True)
            yield opened

    def _rounds(self, tried: set[str]) -> Iterator[list[Trial]]:
        """The trials of each further round of the race, with the work that it wants of them. Each is tried once."""
        while True:
            trials, plan = [], wanted(self._store, self._with_errors())
            for trial in plan.trials:
                untried = [x for x in trial.work if x.runs_on in ("graders", "engine") and x.name not in tried]
                if (work := missing(self._store, untried)) and not missing(self._store, trial.trainings):
                    self._expect(trial.key, work)
                    trials.append(trial.model_copy(update={"work": tuple(work)}))
                tried.update(piece.name for piece in untried)
            if not trials:
                return
            yield trials
