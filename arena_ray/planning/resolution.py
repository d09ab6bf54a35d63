"""About how small a difference between two points a sweep's questions can detect."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from arena_ray.analysis.intervals import Term, detectable
from arena_ray.planning.finder import Finder

DISAGREEMENT = 0.2
"""The share of questions on which two points are assumed to differ."""


@dataclass(frozen=True)
class Resolution:
    domain: str
    role: str
    questions: int
    points: float
    """On half of the questions, as both the choice and the quoted estimate are."""


def resolutions(finder: Finder, domains: Collection[str]) -> list[Resolution]:
    """A likelihood has no scale before it is measured, so a role that has one is left out."""
    found = []
    for domain in sorted(domains):
        for role, group in finder.benchmarks(domain).items():
            if group and all(benchmark.grader for benchmark in group):
                halves = [np.array(benchmark.weights[: (len(benchmark.weights) + 1) // 2]) for benchmark in group]
                terms = [
                    Term(x.name, half, 1 / len(group), 100 / x.samples**0.5)
                    for x, half in zip(group, halves, strict=True)
                ]
                found.append(
                    Resolution(domain, role, sum(len(x.weights) for x in group), detectable(terms, DISAGREEMENT))
                )
    return found
