"""How small a difference a sweep's questions can detect, and how tight a limit they can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from arena_ray.analysis.intervals import Term, detectable
from arena_ray.analysis.rules import resolves
from arena_ray.errors import InputError
from arena_ray.planning.finder import Finder
from arena_ray.planning.plan import ROLES, Role
from arena_ray.tasks.task import Benchmark

DISAGREEMENT = 0.2
"""The share of questions on which two points are assumed to differ."""


@dataclass(frozen=True)
class Resolution:
    """The smallest difference, in percentage points, that one role's questions can tell from noise."""

    domain: str
    role: str
    questions: int
    points: float
    """On half of the questions, as both the choice and the quoted estimate are."""


def _terms(group: Sequence[Benchmark]) -> list[Term]:
    """A likelihood has no spread that is known beforehand."""
    terms = []
    for x in group:
        spread = x.grader.kind.spread(x.samples)
        groups = np.array(x.groups) if x.groups else None
        terms.append(Term(x.name, np.array(x.weights), 1 / len(group), spread, groups=groups))
    return terms


def resolutions(benchmarks: Mapping[str, Mapping[Role, Sequence[Benchmark]]]) -> list[Resolution]:
    """`benchmarks` are by domain. A role that has a likelihood is left out."""
    resolved = []
    for domain in sorted(benchmarks):
        for role in ROLES:
            group = benchmarks[domain][role]
            if group and not any(x.grader.kind.is_likelihood for x in group):
                halves = [term.between(0, (len(term.weights) + 1) // 2) for term in _terms(group)]
                questions = sum(len(benchmark.weights) for benchmark in group)
                resolved.append(Resolution(domain, role, questions, detectable(halves, DISAGREEMENT)))
    return resolved


def require_resolvable_limits(finder: Finder, domain: str) -> None:
    settings = finder.sweep.eval
    by_role = finder.benchmarks(domain)
    if settings.max_drop is not None and not by_role["general"]:
        raise InputError("max_drop limits the general score, and `general` has only prompts with no answers")
    limits = [(x.max_drop, [x]) for group in by_role.values() for x in group] + [
        (settings.max_drop, by_role["general"])
    ]
    for limit, group in limits:
        if limit is not None and settings.max_drop_of == "bound" and not resolves(terms := _terms(group), limit):
            least = next(tenths / 10 for tenths in range(1001) if resolves(terms, tenths / 10))
            questions = ", ".join(f"{x.name} has {len(x.weights):,}" for x in group)
            raise InputError(
                f"max_drop {limit:g} is too fine for so few questions ({questions}), which can hold {least:g} or "
                "more. Allow that much, ask more questions, or set eval.max_drop_of=estimate to go by the measured loss"
            )
