"""A grid whose rates, steps or alphas are `auto`. Pilots settle its trials, and then alphas are added where needed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from arena_ray.analysis.pilots import FIRST_STEPS
from arena_ray.config.grid import Candidate
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.pilots import PilotPlanner
from arena_ray.planning.plan import Pilot, Plan
from arena_ray.planning.planner import make_plan
from arena_ray.policies.alphas import next_alpha
from arena_ray.policies.budget import Budget, cost_of
from arena_ray.policies.grid import Grid
from arena_ray.policies.piloting import Piloting
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.updates.variants import Interpolate
from arena_ray.work.cost import Cost
from arena_ray.work.graph import Graph, with_needs
from arena_ray.work.work import Work


class Automatic(Grid):
    """With nothing `auto`, it is that grid."""

    def __init__(self, inputs: Inputs, store: Store, budget: Budget, candidates: Sequence[Candidate]) -> None:
        self.inputs, self._budget, self._waiting = budget.with_fewer_questions(inputs), budget, list(candidates)
        self.settled: list[Candidate] = []
        self.choices: list[str] = []
        """All that it has chosen, in words."""
        if (limit := self.inputs.config.sweep.eval.limit) != inputs.config.sweep.eval.limit:
            self.choices.append(
                f"to fit the budget, each benchmark with no size of its own is cut to {limit} questions"
            )
        self._pilots: list[tuple[Candidate, Pilot]] = []
        self._foreseen: dict[str, Work[Any]] = {}
        super().__init__(store, make_plan(self.inputs, store, []))
        self.expected = self.plan
        """The plan as it will be, if the pilots to come go as expected."""
        if self.inputs.config.sweep.budget:
            self._require_time()
        self._settle()

    def next(self) -> Graph:
        self._budget.end_round()
        while not (graph := self._wanted()) and self._extend():
            pass
        self._budget.begin_round(graph)
        self._not_yet = [piece for name, piece in self._foreseen.items() if name not in graph.pending]
        return graph

    def cost_later(self) -> Cost:
        return super().cost_later() + cost_of(self._not_yet)

    def _wanted(self) -> Graph:
        """Under a budget the bases are scored first, which shows how long scoring takes."""
        if self._waiting and self.inputs.config.sweep.budget:
            bases = [piece for arena in self.plan.arenas for piece in arena.work]
            if graph := Graph(self._store, bases, self.outcomes):
                return graph
        return Graph(self._store, pilots, self.outcomes) if (pilots := self._settle()) else super().next()

    def _settle(self) -> list[Work[Any]]:
        """Returns the pilots that are wanted now. Once none is, the waiting candidates become trials."""
        if not self._waiting:
            return []
        wanted, settled, choices, pilots = list[Work[Any]](), [], [], list(self._pilots)
        open_ones, self._foreseen = [candidate for candidate in self._waiting if candidate.is_automatic], {}
        reserved = self._budget.time_for_all(with_needs(self._after_pilots())) if self.inputs.config.sweep.budget else 0
        for candidate in self._waiting:
            if candidate.is_automatic:
                piloting = Piloting(self.inputs, self._store, self.outcomes, self._budget, reserved, len(open_ones))
                candidate, words = piloting.settle(candidate)
                wanted, self._foreseen = wanted + piloting.wanted, self._foreseen | piloting.foreseen
                choices.append(words)
                pilots += [(candidate, pilot) for pilot in piloting.pilots]
            settled.append(candidate)
        settled += self._plain_run(settled, reserved)
        if wanted:
            self.expected, self.plan = (
                self._plan_of(self.settled + settled, pilots),
                self._plan_of(self.settled, pilots),
            )
            self._foreseen = Graph(self._store, self.expected.work).pending | self._foreseen
        else:
            self.settled, self._pilots, self._waiting = self.settled + settled, pilots, []
            self.choices = list(dict.fromkeys(self.choices + choices))
            self.expected = self.plan = self._plan_of(self.settled, pilots)
        return wanted

    def _plan_of(self, candidates: Sequence[Candidate], pilots: Sequence[tuple[Candidate, Pilot]] = ()) -> Plan:
        plan, arenas = make_plan(self.inputs, self._store, candidates), []
        for arena in plan.arenas:
            place = arena.model, arena.domain
            own = {pilot.work[0].name: pilot for x, pilot in pilots if (x.subject.model, x.subject.domain) == place}
            arenas.append(arena.model_copy(update={"pilots": list(own.values())}))
        return plan.model_copy(update={"arenas": arenas, "uses": self.plan.uses})

    def _plain_run(self, settled: Sequence[Candidate], reserved: float) -> list[Candidate]:
        """A sweep that was given only data shows what a short run loses without the anchor."""
        config = self.inputs.config
        if not config.is_automatic or config.sweep.searches or any(x.before or not x.anchor for x in settled):
            return []
        steps = min(FIRST_STEPS, int(settled[0].train.steps or FIRST_STEPS))
        plain = replace(settled[0], variants=(Interpolate(),)).with_settings(
            {"anchor": None, "steps": steps, "eval_steps": ()}
        )
        ahead = self._budget.time_for("training", cost_of(self._foreseen.values())) + reserved
        return [plain] if self._has_time_for(self._plan_of([plain]).trials[0].work, ahead) else []

    def _has_time_for(self, work: Sequence[Work[Any]], ahead: float = 0) -> bool:
        """What an earlier run began is finished."""
        lacking = Graph(self._store, work).pending
        is_begun = any(piece.name not in lacking for piece in work)
        return is_begun or self._budget.allows(ahead + self._budget.time_for_all(lacking.values()))

    def _after_pilots(self) -> list[Work[Any]]:
        """The least work of the waiting trials. With `steps: auto`, the last pilot is a trial's own run."""
        shortest = []
        for candidate in self._waiting:
            run = candidate.before or candidate
            rate = {"lr": PilotPlanner(self.inputs, self._store, run).first.rate}
            shortest.append(candidate.with_settings(rate | ({"steps": 1} if run.train.steps == "auto" else {})))
        return [piece for trial in self._plan_of(shortest).trials for piece in trial.work]

    def _require_time(self) -> None:
        planners = [PilotPlanner(self.inputs, self._store, x.before or x) for x in self._waiting if x.is_automatic]
        pilots = [piece for x in planners for piece in x.work(x.first)]
        least = Graph(self._store, [*pilots, *self.plan.work, *self._after_pilots()])
        trials = self._budget.time_for("training", sum((x.cost_after(x.first) for x in planners), Cost()))
        self._budget.require(self._budget.time_for_all(least.pending.values()) + trials)

    def _extend(self) -> bool:
        """When all so far is scored: add an alpha that is worth its time, and say whether there was one."""
        inputs = self.inputs
        if not inputs.config.sweep.searches_alpha:
            return False
        lines = {trial.experiment for trial in self._plan_of([x for x in self.settled if not x.variants]).trials}
        alphas = (next_alpha(Scorer(self._store, arena).read_all(), self.plan, lines) for arena in self.plan.arenas)
        added = [x for x in (Interpolate(alpha=alpha) for alpha in alphas if alpha) if x not in inputs.variants][:1]
        known = {piece.name for piece in self.plan.work}
        self.inputs = replace(inputs, variants=(*inputs.variants, *added))
        plan = self._plan_of(self.settled, self._pilots)
        if not (added and self._has_time_for([piece for piece in plan.work if piece.name not in known])):
            self.inputs = inputs
            return False
        self.plan = plan
        self.choices.append(f"{added[0].label} is scored too, as a stronger point clearly forgets")
        return True
