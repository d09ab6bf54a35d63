"""A point against the rivals of a target, which need no fine-tune."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arena_ray.analysis.intervals import QuestionScores, difference
from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.scoring.scorer import Change, Scorer, mean_of

CONSTANT = "the best constant reply"


@dataclass(frozen=True)
class Rival:
    """How one rival did on one target."""

    name: str
    score: float
    lead: Change
    """The point's score less the rival's, on all of the target's questions."""

    @property
    def is_beaten(self) -> bool:
        return self.lead.lo > 0


def rivals_of(scorer: Scorer, target: PlannedBenchmark, point_key: str) -> list[Rival]:
    """Returns those whose replies have all been graded."""
    answers: dict[str, QuestionScores | None] = {CONSTANT: scorer.constant(target)}
    for name, key in target.rivals.items():
        verdicts = scorer.verdicts(key)[target.name]
        answers[name] = scorer.by_question(key) if verdicts.answered.all() and not verdicts.failure else None
    own = scorer.by_question(point_key)
    terms = scorer.terms([target])
    return [
        Rival(name, mean_of(values, terms), Change.of(difference(own, values, terms)))
        for name, values in answers.items()
        if values
    ]


def beats_constant(scorer: Scorer, point_key: str) -> bool:
    """A target that one reply answers in full asks for a habit, such as a refusal, and sets no such bar."""
    constants: dict[str, np.ndarray] = {}
    targets = []
    for target in scorer.arena.of_role("target"):
        values = scorer.constant(target)
        if values and (target.kind.of_labels or values[target.name].min() < 100):
            constants |= values
            targets.append(target)
    return not targets or _beats(scorer, point_key, constants, targets)


def beats_the_earlier_model(scorer: Scorer, point_key: str) -> bool:
    """A sweep that starts from the base has no earlier model, and so no such bar."""
    start = scorer.arena.start_point
    return start is None or _beats(scorer, point_key, scorer.by_question(start), scorer.arena.of_role("target"))


def _beats(scorer: Scorer, point_key: str, rival: QuestionScores, targets: Sequence[PlannedBenchmark]) -> bool:
    """It must be clearly ahead on all questions, and ahead on the test half. Rare labels are too few in one half."""
    own = scorer.by_question(point_key)
    on_test_half = difference(own, rival, scorer.terms(targets, "rest"))
    return difference(own, rival, scorer.terms(targets)).low > 0 and on_test_half.value > 0
