"""How much a sweep does where it has the choice, and the deadline that can cut it short."""

from dataclasses import dataclass

from arena_ray.work.cost import Cost

RATE_FACTORS = (1, 1 / 3, 3, 1 / 9)
"""`lr: auto` tries the usual rate times these. A budget may allow only the first few."""
BISECTIONS = 3


@dataclass(frozen=True)
class Schedule:
    """A budget picks one before any work. The defaults are those of a sweep with no budget."""

    questions: int | None = None
    """The most questions of each benchmark that has no size of its own."""
    steps: int | None = None
    """The most steps of a run with `steps: auto`. By default they follow from its rows."""
    rates: int = len(RATE_FACTORS)
    alphas: int = BISECTIONS
    """How many alphas `alpha: auto` may add for each model and domain."""
    unanchored_run: bool = True
    trials: int | None = None
    """How many trials a search runs. By default it runs all that were asked for."""


class Deadline:
    """Says whether there is time for the next optional part of a sweep. This one always has time."""

    def __init__(self, schedule: Schedule | None = None) -> None:
        self.schedule = schedule or Schedule()
        self.uses: set[str] = set()
        """The keys of what it keeps in the store."""
        self.decisions: dict[str, bool] = {}
        """For each part that it has ruled on, whether there was time."""

    def allows(self, part: str) -> bool:
        return True

    def begin(self, cost: Cost) -> None:
        """Is told that some work begins."""

    def count(self, cost: Cost, seconds: float) -> None:
        """Is told how long that work has taken."""
