"""From a candidate with `auto` settings to one with numbers, as far as the stored pilots go."""

from dataclasses import dataclass, field, replace
from typing import Any

from arena_ray.analysis.pilots import DIVERGED, Fit, Fits, Setting, choose_rate, choose_steps
from arena_ray.config.grid import Candidate
from arena_ray.errors import ArenaError
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.pilots import PilotPlanner, read_fit
from arena_ray.planning.plan import Pilot
from arena_ray.policies.budget import Budget, cost_of
from arena_ray.store.files import Store
from arena_ray.training.learner import DIVERGENCE
from arena_ray.work.graph import Graph, Outcomes
from arena_ray.work.work import Work


@dataclass
class Piloting:
    """While any work is `wanted`, the choice is what will come of it if all goes as expected."""

    inputs: Inputs
    store: Store
    outcomes: Outcomes
    budget: Budget
    reserved: float
    """The seconds that must be left when the pilots end."""
    sharers: int
    """How many candidates share the rest."""
    pilots: list[Pilot] = field(default_factory=list)
    wanted: list[Work[Any]] = field(default_factory=list)
    foreseen: dict[str, Work[Any]] = field(default_factory=dict)
    """All that its pilots lack, now and later."""

    def settle(self, candidate: Candidate) -> tuple[Candidate, str]:
        """With the choice in words."""
        run = candidate.before or candidate
        subject = run.subject.model_copy(update={"seed": self.inputs.candidates[0].subject.seed})
        self._planner, train = PilotPlanner(self.inputs, self.store, replace(run, subject=subject)), run.train
        self._pilot([first := self._planner.first])
        rate, steps, reason = first.rate, first.steps, ""
        if train.lr == "auto":
            rate = choose_rate(first, self._planner.usual_steps, train.steps != "auto", self._pilot)
        if train.steps == "auto":
            steps, reason = choose_steps(first._replace(rate=rate), self._planner.longest, self._pilot)
        if not self.wanted and all(pilot.loss is None for pilot in self.pilots):
            raise ArenaError(f"every pilot run of {run.label} diverged: set train.lr, or try train.dtype: float32")
        self.pilots = [x.model_copy(update={"chosen": (x.rate, x.steps) == (rate, steps)}) for x in self.pilots]
        chosen, words = dict[str, Any](), []
        if train.lr == "auto":
            tried = ", ".join(f"{x:g}" for x in sorted({pilot.rate for pilot in self.pilots}))
            chosen, words = {"lr": rate}, [f"the rate {rate:g}, having tried {tried}"]
        if train.steps == "auto":
            chosen |= {"steps": steps, "eval_steps": tuple(step for step in train.eval_steps if step < steps)}
            words.append(f"{steps} steps, as {reason}")
        return candidate.with_settings(chosen), f"{run.label} takes {', and '.join(words)}"

    def _pilot(self, runs: list[Setting]) -> Fits:
        """The first is never declined. Comparing two rates must leave as much time again, to train the better."""
        work = {run: self._planner.work(run) for run in runs}
        fits = {run: self._fit(run, *pieces) for run, pieces in work.items()}
        pieces: list[Work[Any]] = [piece for run in runs if fits[run] is None for piece in work[run]]
        lacking = {name: x for name, x in Graph(self.store, pieces).pending.items() if name not in self.foreseen}
        cost = cost_of(self.foreseen.values()) + cost_of(lacking.values()) * min(2, len(runs))
        cost += self._planner.cost_after(runs[-1])
        seconds = self.sharers * self.budget.time_for("training", cost) + self.reserved
        if lacking and self.pilots and not self.budget.allows(seconds):
            return {}
        self.wanted, self.foreseen = self.wanted or pieces, self.foreseen | lacking
        for run, fit in fits.items():
            loss, drift = (fit.loss, fit.drift) if fit and fit.total < DIVERGED.total else (None, None)
            described = {
                "label": self._planner.candidate.label,
                "rate": run.rate,
                "steps": run.steps,
                "work": work[run],
            }
            self.pilots.append(Pilot.model_validate(described | {"loss": loss, "drift": drift, "has_ended": bool(fit)}))
        return fits

    def _fit(self, run: Setting, *work: Any) -> Fit | None:
        for cause in filter(None, (self.outcomes.get(piece.name) for piece in work)):
            if DIVERGENCE not in cause:
                raise ArenaError(f"the pilot run of {self._planner.candidate_of(run).label} failed: {cause}")
            return DIVERGED
        return read_fit(self.store, *work)
