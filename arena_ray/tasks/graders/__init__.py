"""Graders. `kinds.py` lists them with their traits, `grader.py` has their classes, and each rule is a module."""

from arena_ray.tasks.graders.grader import TIME_LIMIT, Graded, Grader
from arena_ray.tasks.graders.kinds import BEHAVIOUR, JUDGE, KINDS, LIKELIHOOD, Kind, kind_of
from arena_ray.tasks.graders.verdict import Verdict

__all__ = ["BEHAVIOUR", "JUDGE", "KINDS", "LIKELIHOOD", "TIME_LIMIT", "Graded", "Grader", "Kind", "Verdict", "kind_of"]
