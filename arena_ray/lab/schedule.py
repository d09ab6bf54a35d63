"""How much a sweep does where it has the choice, and the deadline that can cut it short."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from arena_ray.planning.inputs import HELD_OUT_FACTOR, Inputs
from arena_ray.work.cost import Cost

RATE_FACTORS = (1, 1 / 3, 3, 1 / 9)
"""`lr: auto` tries the usual rate times these, and of rates that tie it takes the first. A budget may allow fewer."""
USUAL_RATES = 3
"""The rates after so many are spare. A spare rate is tried only if the lowest of the others does best."""
BISECTIONS = 3
QUESTION_LIMITS = 16, 32, 64


class Scoring(NamedTuple):
    """How thoroughly a sweep scores."""

    questions: int | None = None
    """The most questions of each benchmark that has no size of its own."""
    few_shot: bool = True

    def applied_to(self, inputs: Inputs) -> Inputs:
        cut = inputs.with_first_questions(self.questions) if self.questions else inputs
        return replace(cut, few_shot=self.few_shot)


def scorings_of(inputs: Inputs) -> list[Scoring]:
    """Returns what a budget can choose from, the cheapest first. A `max_drop` needs every question."""
    settings = inputs.config.sweep.eval
    benchmarks = [x for by_role in inputs.benchmarks.values() for group in by_role.values() for x in group]
    sizes = [len(x.questions) / HELD_OUT_FACTOR for x in benchmarks if x.is_held_out]
    sizes += [len(x.questions) for x in benchmarks if not x.has_own_size]
    has_limit = settings.max_drop is not None or any(benchmark.max_drop is not None for benchmark in benchmarks)
    limits = [limit for limit in QUESTION_LIMITS if limit < max(sizes, default=0) and not has_limit]
    scorings = [Scoring(limit) for limit in (*limits, None)]
    return [Scoring(scorings[0].questions, few_shot=False), *scorings] if settings.rivals else scorings


@dataclass(frozen=True)
class Schedule:
    """A budget picks one before any work. The defaults are those of a sweep with no budget."""

    steps: int | None = None
    """The steps that are planned for a run with `steps: auto`. By default they follow from its rows."""
    scoring: int | None = None
    """A place among `scorings_of` the sweep. By default it scores in full."""
    rates: int = len(RATE_FACTORS)
    alphas: int = BISECTIONS
    """How many alphas `alpha: auto` may add for each model and domain."""
    unanchored_run: bool = True
    trials: int | None = None
    """How many trials a search runs. By default it runs all that were asked for."""


class Part(NamedTuple):
    """Something that a sweep can do without."""

    name: str
    is_planned: bool = True
    """Whether the schedule includes it."""
    adds_steps: bool = False
    """Whether it trains the chosen run further. That goes before all else."""


class Deadline:
    """Says whether there is time for the next optional part of a sweep. This one keeps to its schedule."""

    def __init__(self, schedule: Schedule | None = None) -> None:
        self.schedule = schedule or Schedule()
        self.uses: set[str] = set()
        """The keys of what it keeps in the store."""
        self.decisions: dict[str, bool] = {}
        """For each part that it has ruled on, whether there was time."""

    def allows(self, part: Part) -> bool:
        return part.is_planned

    def seconds_for(self, cost: Cost) -> float:
        """Returns how long some work would take, if it keeps time."""
        return 0.0

    def begin(self, cost: Cost) -> None:
        """Is told that some work begins."""

    def count(self, cost: Cost, seconds: float) -> None:
        """Is told how long that work has taken."""
