"""The lab turns a sweep's requests into keyed work, has a runner do what the store lacks, and returns values."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from arena_ray.analysis.halving import DIVERGED, Fit
from arena_ray.config.cell import Cell
from arena_ray.errors import ArenaError
from arena_ray.lab.alphas import next_alpha
from arena_ray.lab.brackets import Bracket, PlacedRun
from arena_ray.lab.leftovers import delete_unclaimed, folders_of
from arena_ray.lab.rounds import Questions, decisions, work_for
from arena_ray.lab.schedule import Deadline, Part, Scoring, scorings_of
from arena_ray.planning.inputs import HELD_OUT_FACTOR, Inputs
from arena_ray.planning.plan import Pilot, Plan
from arena_ray.planning.planner import make_plan
from arena_ray.planning.preflight import Preflight
from arena_ray.planning.runs import Place, rewards_of_the_base, run_of, validation_of
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of, keys_in
from arena_ray.training.run import Run
from arena_ray.updates.variants import Interpolate
from arena_ray.work.cost import Cost
from arena_ray.work.graph import Graph, Outcomes, keys_used_by
from arena_ray.work.train import Training
from arena_ray.work.validate import Validation
from arena_ray.work.work import Work


class Perform(Protocol):
    """A function that has a runner do a graph of work."""

    def __call__(self, plan: Plan, graph: Graph, costs: Mapping[str, Cost], /) -> None:
        """Has a runner do the graph. `plan` is the sweep so far, and `costs` has an entry for each pending piece."""


class Lab:
    """It keeps the record of one sweep: the cells that have become trials, the pilots, and what was chosen."""

    def __init__(
        self, inputs: Inputs, store: Store, deadline: Deadline, perform: Perform, say: Callable[[str], None]
    ) -> None:
        self.store, self.schedule = store, deadline.schedule
        self.inputs = inputs
        self.cells: list[Cell] = []
        self.choices: list[str] = []
        self.outcomes: Outcomes = {}
        self.uses = {*deadline.uses, *inputs.config.keeps}
        """The keys of what the sweep keeps in the store beside its trials' work."""
        self.preflight = Preflight(self.inputs, store, say, self._do_for_a_check)
        self._deadline, self._perform, self._say = deadline, perform, say
        self._trials: Plan | None = None
        self._pilots: dict[Place, dict[str, Pilot]] = defaultdict(dict)
        self._pilot_folders: set[str] = set()
        self._steps_shared: dict[str | None, int] = {}
        """By a run's `shared_key`, how many steps a pilot has taken for it."""
        self._alphas_added = 0
        self._shortfalls: dict[Place, str] = {}
        if inputs.config.sweep.searches and self.schedule.scoring is not None:
            self._score_by(scorings_of(inputs)[self.schedule.scoring])

    @property
    def plan(self) -> Plan:
        """The sweep as far as it has come."""
        self._trials = self._trials or make_plan(self.inputs, self.store, self.cells)
        arenas = []
        for arena in self._trials.arenas:
            place = arena.model, arena.domain
            record = {"pilots": list(self._pilots[place].values()), "shortfall": self._shortfalls.get(place)}
            arenas.append(arena.model_copy(update=record))
        uses = {*self.uses, *self.inputs.migration.uses, *keys_in(" ".join(self._pilot_folders))}
        return self._trials.model_copy(update={"arenas": arenas, "uses": sorted(uses)})

    def choose(self, words: str) -> None:
        """Tells the user of a choice that follows from results."""
        self._tell(words)

    def _tell(self, words: str) -> None:
        if words not in self.choices:
            self.choices.append(words)
            self._say(f"chosen: {words}")

    def has_time_for(self, part: str) -> bool:
        return self._deadline.allows(Part(part))

    def has_time_for_pilots(self, brackets: Sequence[Bracket]) -> bool:
        pilots = [pilot for bracket in brackets for _, pilot in bracket.next_pilots()]
        name = f"the pilots {key_of([pilot.key for pilot in pilots])}"
        if any(len(bracket.entrants) > 1 for bracket in brackets):
            return self._deadline.allows(Part(name))
        is_planned = all(pilot.steps <= (self.schedule.steps or pilot.steps) for pilot in pilots)
        return self._deadline.allows(Part(name, is_planned, adds_steps=True))

    def fit_scoring(self) -> None:
        """Training has had its share of a budget. The points are scored as thoroughly as the rest allows.

        A search has scored its trials already, as its schedule said.
        """
        if self.schedule.scoring is None or self.inputs.config.sweep.searches:
            return
        scorings = scorings_of(self.inputs)
        place = len(scorings) - 1
        while place and not self._deadline.allows(Part(str(scorings[place]), place <= self.schedule.scoring)):
            place -= 1
        self._score_by(scorings[place])

    def _score_by(self, scoring: Scoring) -> None:
        self.inputs = scoring.applied_to(self.inputs)
        self.preflight.follow(self.inputs)
        self._trials = None
        if scoring.questions:
            held_out = f"held-out rows to at most {HELD_OUT_FACTOR * scoring.questions}"
            self._tell(f"to fit the budget, a benchmark is cut to {scoring.questions} questions, and {held_out}")
        if not scoring.few_shot:
            self._tell("to fit the budget, the base with examples is not among the rivals")

    def enter(self, cells: Sequence[Cell]) -> None:
        """Makes trials of the cells. They are trained when their points are first scored."""
        if cells:
            self.cells += cells
            self._trials = None

    def validate(self, pilots: Sequence[PlacedRun]) -> dict[str, Fit]:
        """Trains the pilots, and returns how well each fits the held-out rows, by its key."""
        runs = {pilot.key: pilot for _, pilot in pilots}
        validations = {pilot.key: validation_of(self.inputs, self.store, place, pilot) for place, pilot in pilots}
        work = [piece for validation in validations.values() for piece in validation.pieces]
        self.uses |= keys_used_by(work) - runs.keys()
        self._pilot_folders.update(*map(folders_of, runs.values()))
        self._do(work)
        for pilot in runs.values():
            is_trained_now = pilot.checkpoint_name() in self.outcomes
            if pilot.shared_key and (is_trained_now or self.store.names(f"resume/{pilot.shared_key}")):
                self._steps_shared[pilot.shared_key] = pilot.settings.stable_steps(pilot.steps)
        return {key: self._fit(runs[key], validation) for key, validation in validations.items()}

    def rewards_of_the_base(self, cell: Cell) -> list[list[float]] | None:
        """Returns the rewards of the base's replies to each of some prompts, or None while they are unknown."""
        validation = rewards_of_the_base(self.inputs, cell)
        self.uses |= keys_used_by([validation])
        self._do([validation])
        if cause := self.outcomes.get(validation.name):
            raise ArenaError(f"the base's replies could not be rewarded: {cause}")
        return validation.read_rewards(self.store)

    def _fit(self, pilot: Run, validation: Validation) -> Fit:
        """A pilot that diverged has lost. Any other failure stops the sweep, since it says nothing of the pilot."""
        if fit := validation.read_fit(self.store):
            return fit
        if validation.model.made_by[0].stored_failure(self.store):
            self.uses.add(pilot.key)
            return DIVERGED
        cause = next(filter(None, (self.outcomes.get(piece.name) for piece in validation.pieces)), None)
        raise ArenaError(f"the {pilot.label} failed: {cause}")

    def follow(self, brackets: Sequence[Bracket]) -> None:
        """Records how the brackets stand, and deletes the pilots of the runs that were dropped."""
        needed: set[str] = set()
        for bracket in brackets:
            self._pilots[bracket.place] |= bracket.records
            needed.update(*(folders_of(pilot) for entrant in bracket.entrants for pilot in entrant.pilots))
            starts = (entrant.run.start for entrant in bracket.entrants if entrant.run)
            needed.update(start.checkpoint_name() for start in starts if isinstance(start, Run))
            for words in bracket.choices():
                self.choose(words)
            if bracket.was_cut_short:
                (entrant,) = bracket.entrants
                training = Training(entrant.pilots[-1], self.inputs.engine(bracket.place[0]))
                self._shortfalls[bracket.place] = entrant.what_time_would_buy(self._deadline.seconds_for(training.cost))
        self.delete_pilots(keeping=needed)

    def delete_pilots(self, keeping: Iterable[str] = ()) -> None:
        """Deletes pilots' checkpoints and states, other than the given folders and any that is a trial's checkpoint."""
        if not (doomed := self._pilot_folders.difference(keeping)):
            return
        self._pilot_folders -= doomed
        of_trials = {run_of(self.inputs, x).checkpoint_name() for cell in self.cells for x in (cell.first, cell)}
        delete_unclaimed(self.store, self.inputs.config.sweep.name, doomed - of_trials)
        for folder in doomed - of_trials:  # a later batch of a search may want the same run again
            self.outcomes.pop(folder, None)
            self._steps_shared.pop(folder.removeprefix("resume/"), None)

    def rounds(self) -> Iterator[Questions]:
        """Yields the questions that the race wants answered next, until it wants no others."""
        before = None
        while (questions := self._wanted_questions()) != before:
            yield questions
            before = questions

    def _wanted_questions(self) -> Questions:
        by_arena = decisions(self.store, self.plan, self.outcomes)
        return {(arena, point): rung for arena in by_arena for point, rung in by_arena[arena].asked.items()}

    def score(self, questions: Questions) -> None:
        """Trains the trials, has their points answer the questions, and analyses them. It is all one graph."""
        self._do(work_for(self.plan, questions))

    def next_alpha(self) -> float | None:
        """Returns an alpha that `alpha: auto` should score next, if there is one and there is time for it."""
        sweep, plan = self.inputs.config.sweep, self.plan
        if not sweep.searches_alpha or self._alphas_added >= self.schedule.alphas * len(plan.arenas):
            return None
        new_alphas = (x for x in self._wanted_alphas(plan) if x and Interpolate(alpha=x) not in self.inputs.variants)
        alpha = next(new_alphas, None)
        return alpha if alpha and self.has_time_for(f"the alpha number {self._alphas_added + 1}") else None

    def _wanted_alphas(self, plan: Plan) -> Iterable[float | None]:
        experiments = {run_of(self.inputs, cell).experiment for cell in self.cells if not cell.variants}
        return (next_alpha(Scorer(self.store, arena).read_all(), plan, experiments) for arena in plan.arenas)

    def add_alpha(self, alpha: float) -> None:
        variant = Interpolate(alpha=alpha)
        self.inputs = replace(self.inputs, variants=(*self.inputs.variants, variant))
        self._trials = None
        self._alphas_added += 1
        self.choose(f"{variant.label} is scored too, as a stronger point clearly forgets")

    def _do(self, work: Iterable[Work[Any]]) -> None:
        graph = Graph(self.store, work, self.outcomes)
        if not graph:
            return
        plan = self.plan
        costs = self._costs(graph.pending.values())
        self.preflight.prepare(plan, graph)
        total = sum(costs.values(), Cost())
        self._deadline.begin(total)
        started = time.monotonic()
        self._perform(plan, graph, costs)
        self._deadline.count(total, time.monotonic() - started)

    def _do_for_a_check(self, piece: Work[Any]) -> None:
        if graph := Graph(self.store, [piece], self.outcomes):
            self._perform(self.plan, graph, {piece.name: piece.cost})
        if cause := self.outcomes.get(piece.name):
            raise ArenaError(f"the judge could not be checked: {cause}")

    def _costs(self, work: Iterable[Work[Any]]) -> dict[str, Cost]:
        """A run that goes on from a pilot does not take that pilot's steps again."""
        costs = {}
        for piece in work:
            share = 1.0
            if isinstance(piece, Training) and self._steps_shared:
                share = max(0, 1 - self._steps_shared.get(piece.trained.shared_key, 0) / piece.trained.steps)
            costs[piece.name] = piece.cost * share
        return costs
