"""A fixed set of trials. With a race, each point is asked only as much as the race wants of it so far."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from arena_ray.analysis.rules import Rung
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.scoring.decision import decide, rungs_of
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.tasks.graders import LIKELIHOOD
from arena_ray.work.cost import Cost
from arena_ray.work.generate import ShardWork
from arena_ray.work.grade import Grading
from arena_ray.work.graph import Graph, Outcomes
from arena_ray.work.work import Work

SURVIVAL = 0.6
"""The share of a race's points that are assumed to go on from one rung to the next."""
FINALISTS = 2


class Grid:
    def __init__(self, store: Store, plan: Plan) -> None:
        self.plan, self._store = plan, store
        self.outcomes: Outcomes = {}
        self._later: list[tuple[float, Work[Any]]] = []

    def next(self) -> Graph:
        """What is wanted now, and is neither stored nor tried. It is empty when the sweep is over."""
        chances = list(self.chances())
        self._later = [(chance, piece) for chance, piece in chances if 0 < chance < 1]
        return Graph(self._store, (piece for chance, piece in chances if chance == 1), self.outcomes)

    def cost_later(self) -> Cost:
        """The expected cost of what may be wanted after the last graph."""
        return sum((_with_replies(piece) * chance for chance, piece in self._later), Cost())

    def chances(self) -> Iterator[tuple[float, Work[Any]]]:
        """Each of the plan's pieces, with the chance that it is wanted. That is 1 for what is wanted now."""
        if not self.plan.evaluation.race:
            yield from ((1, piece) for piece in self.plan.work)
            return
        analysis = {piece.name for piece in self.plan.work if piece.runs_on == "task"}
        plan = self.plan.with_errors({name: cause for name, cause in self.outcomes.items() if name not in analysis})
        for arena in plan.arenas:
            decision, rungs = decide(Scorer(self._store, arena).read_all(), plan), rungs_of(plan, arena)
            asked = decision.asked if self._races_now() else dict.fromkeys(decision.asked, rungs[0])
            front = max(asked.values(), key=lambda rung: sum(rung.values()), default=rungs[0])
            running = set() if decision.outcome.is_over else {key for key in asked if asked[key] == front}
            ahead = [rung for rung in rungs if sum(rung.values()) > sum(front.values())]
            yield from ((1, piece) for piece in arena.work)
            for trial in arena.trials:
                yield from self._of_trial(arena, trial, asked, running, ahead)

    def _races_now(self) -> bool:
        return True

    def _of_trial(
        self, arena: Arena, trial: Trial, asked: Mapping[str, Rung], running: set[str], ahead: list[Rung]
    ) -> Iterator[tuple[float, Work[Any]]]:
        """A target's likelihood is a share of the best point's gain, so every point answers all of it."""
        size, finalist = self.plan.evaluation.shard_size, min(0.99, FINALISTS / max(1, len(running)))
        raced = [x for x in arena.benchmarks if (x.role, x.grader) != ("target", LIKELIHOOD)]
        starts = {shard: (x.name, number * size) for x in raced for number, shard in enumerate(x.shards)}
        for piece in trial.work:
            if not (isinstance(piece, Grading | ShardWork) and piece.point in asked and piece.shard.key in starts):
                yield 1, piece
                continue
            name, start = starts[piece.shard.key]
            rounds = next((count for count, rung in enumerate(ahead, 1) if start < rung[name]), math.inf)
            later = max(finalist, SURVIVAL**rounds) if piece.point in running else 0
            yield (1 if start < asked[piece.point][name] else later), piece


def _with_replies(piece: Work[Any]) -> Cost:
    return sum((need.cost for need in piece.needs if piece.runs_on == "graders"), piece.cost)
