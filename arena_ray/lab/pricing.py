"""What a sweep costs at most. The sweep's own program is run in a lab that adds up work in place of doing it.

The store answers wherever it can. Anything still unknown is taken to turn out in the way that costs most.
"""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from arena_ray.analysis.halving import Fit
from arena_ray.config.cell import Cell
from arena_ray.lab.lab import Lab
from arena_ray.lab.program import sweep
from arena_ray.lab.rounds import Questions, decisions
from arena_ray.lab.schedule import Deadline, Part
from arena_ray.lab.search import Search
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.plan import Plan
from arena_ray.planning.preflight import Preflight
from arena_ray.store.files import Store
from arena_ray.training.run import Run
from arena_ray.work.cost import Cost
from arena_ray.work.graph import Graph, with_needs
from arena_ray.work.validate import Validation
from arena_ray.work.work import Work

MOST_PRICED_POINTS = 500
"""A larger sweep is priced by a sample of its trials, since its graph would take long to build."""


class Pricing(Lab):
    """A lab that writes nothing. `price` makes one and runs the sweep in it."""

    def __init__(self, inputs: Inputs, store: Store, deadline: Deadline, warn: Callable[[str], None] | None) -> None:
        """Given `warn`, it also checks the questions and rows as the sweep would."""
        self.asked: dict[str, tuple[Work[Any], Cost]] = {}
        """Every piece that the sweep asks for, by its name, with its cost."""
        self.lacking: set[str] = set()
        self.scale = 1.0
        """How many trials each priced one stands for."""
        self._checks = warn is not None
        super().__init__(inputs, store, deadline, lambda *_: None, lambda _: None)
        self.preflight = Preflight(self.inputs, store, warn or (lambda _: None), perform=None)

    def cost(self, names: Iterable[str], scale: float) -> Cost:
        """Returns the cost of some pieces. All but the bases' own count `scale` times."""
        bases = {self.inputs.base_model(model).key for model in self.inputs.bases} if scale != 1 else set()
        priced = (self.asked[name] for name in names)
        return sum((cost if piece.point in bases else cost * scale for piece, cost in priced), Cost())

    @property
    def cost_left(self) -> Cost:
        return self.cost(self.lacking, self.scale)

    def choose(self, words: str) -> None:
        """A choice is certain only as long as the store has answered everything."""
        if not self.lacking:
            super().choose(words)

    def _do(self, work: Iterable[Work[Any]]) -> None:
        wanted = list(work)
        pieces = with_needs(wanted)
        costs = self._costs(pieces)
        for piece in pieces:
            self.asked.setdefault(piece.name, (piece, costs[piece.name]))
        graph = Graph(self.store, wanted, self.outcomes)
        if self._checks:
            self.preflight.prepare(self.plan, graph)
        self.lacking |= graph.pending.keys()
        self.outcomes |= dict.fromkeys(graph.pending)

    def _fit(self, pilot: Run, validation: Validation) -> Fit:
        """A pilot to come has a loss that falls with its steps and is never learnt.

        The lowest rate does best, so that the spare rate is tried too.
        """
        if self.lacking.isdisjoint(piece.name for piece in validation.pieces):
            return super()._fit(pilot, validation)
        return Fit(np.ones(1), 1000 * pilot.steps, drift=1e-6 * pilot.rate)

    def delete_pilots(self, keeping: Iterable[str] = ()) -> None:
        pass

    def _wanted_questions(self) -> Questions:
        """Each point that is still in an unfinished race answers every question."""
        questions = {}
        for arena, decision in decisions(self.store, self.plan, self.outcomes).items():
            sizes = {point: sum(rung.values()) for point, rung in decision.asked.items()}
            for point, rung in decision.asked.items():
                is_out = sizes[point] < max(sizes.values()) and not self.lacking
                if decision.outcome.is_over or is_out:
                    questions[arena, point] = rung
        return questions

    def _wanted_alphas(self, plan: Plan) -> Iterable[float | None]:
        if not (self.lacking and self.cells):
            return super()._wanted_alphas(plan)
        return [1 - 0.5**bisections for bisections in range(1, self.schedule.alphas + 1)]


class _UnscoredSearch(Search):
    """Its new suggestions are random, as Optuna's first ones are, and are not stored."""

    def __init__(self, lab: Pricing, most: int) -> None:
        super().__init__(lab)
        self._most = most

    def sample(self) -> Iterable[list[Cell]]:
        """Yields the stored suggestions and a limited number of new ones, and sets the lab's scale to match."""
        lab = self._lab
        stored = len(self._tried)
        count = 0
        assert isinstance(lab, Pricing)
        for cells in self.batches():
            if count >= stored + self._most:
                lab.scale = (lab.schedule.trials or self._sweep.trials or count) / count
                return
            count += len(cells)
            yield cells

    def _extend(self, count: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=len(self._tried)))
        self._tried += [self._ask(study).params for _ in range(count)]

    def _save(self) -> None:
        pass


class Decided(Deadline):
    """A deadline that repeats the given answers, and has a rule for any other part."""

    def __init__(self, deadline: Deadline, answers: Mapping[str, bool], otherwise: Callable[[Part], bool]) -> None:
        super().__init__(deadline.schedule)
        self._answers, self._otherwise = answers, otherwise

    def allows(self, part: Part) -> bool:
        return self._answers.get(part.name, self._otherwise(part))


def price(inputs: Inputs, store: Store, deadline: Deadline, warn: Callable[[str], None] | None = None) -> Pricing:
    """Returns the lab in which the sweep has been priced."""
    lab = Pricing(inputs, store, deadline, warn)
    cells = inputs.cells
    points = max((cell.points(len(cell.variants or inputs.variants)) for cell in cells), default=1)
    most = max(1, MOST_PRICED_POINTS // points)
    if inputs.config.sweep.searches:
        sweep(lab, _UnscoredSearch(lab, most).sample())
    elif len(cells) > most and not inputs.config.sweep.halving:
        lab.scale = len(cells) / most
        sweep(lab, [[cells[place] for place in sorted(random.Random(0).sample(range(len(cells)), most))]])
    else:
        sweep(lab, [cells])
    return lab


def price_at_most(
    inputs: Inputs, store: Store, deadline: Deadline, warn: Callable[[str], None] | None = None
) -> Pricing:
    """Prices the sweep with every planned part that its deadline has not yet refused."""
    return price(inputs, store, Decided(deadline, deadline.decisions, lambda part: part.is_planned), warn)
