"""Graders, by name. Each is a module with `gold(row)` and `grade(response, gold)`, imported when it is first used."""

import importlib
import json
import math
from dataclasses import dataclass
from importlib.metadata import version
from numbers import Real
from typing import Any

import numpy as np

from arena_ray import plugins
from arena_ray.errors import InputError, unknown
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.row import Row

TIME_LIMIT = 20.0

GRADERS: dict[str, tuple[int, tuple[str, ...]]] = {
    # A recipe number, which a fix raises, and the libraries whose version decides a verdict.
    "math": (1, ("math-verify", "latex2sympy2_extended", "sympy")),
    "choice": (1, ()),
    "nq": (1, ()),
    "bbh": (1, ()),
    "ifeval": (1, ("lm-eval", "nltk", "langdetect")),
}


def after_thinking(response: str) -> str:
    """What follows the closing think tag. A reply that is still thinking has said nothing."""
    if "</think>" in response:
        return response.rpartition("</think>")[2].lstrip()
    return "" if response.lstrip().startswith("<think>") else response


@dataclass(frozen=True)
class Grader:
    name: str
    """A built-in one, or `module:function` for `function(response, row) -> bool | float | None`."""
    key: str
    """Changes whenever a verdict could."""

    @classmethod
    def named(cls, name: str) -> "Grader":
        if ":" in name:
            if not callable(plugins.resolve(name)):
                raise InputError(f"the grader '{name}' is not a function")
            return cls(name, key_of(name.partition(":")[2], plugins.source_of(name)))
        if name not in GRADERS:
            raise unknown("grader", name, GRADERS)
        recipe, libraries = GRADERS[name]
        return cls(name, key_of(name, recipe, [version(library) for library in libraries]))

    def gold(self, row: Row) -> dict[str, Any]:
        if ":" in self.name:
            return json.loads(json.dumps(dict(row), default=str))
        return self._module().gold(row)

    def prepare(self) -> None:
        """Import all that grading needs, which on a cold disk can take longer than the time limit."""
        if ":" in self.name:
            plugins.resolve(self.name)
        elif library := getattr(self._module(), "library", None):
            library()

    def grade(self, response: str, gold: dict[str, Any]) -> Verdict:
        response = after_thinking(response)
        if ":" not in self.name:
            return self._module().grade(response, gold)
        score = plugins.resolve(self.name)(response, Row(gold))
        if score is None:
            return Verdict(0.0, answered=False)
        if not isinstance(score, Real | np.bool_) or not math.isfinite(score):
            raise TypeError(f"{self.name} returned {score!r}, not a number")
        return Verdict(float(score))

    def score(self, response: str, gold: dict[str, Any]) -> float:
        return self.grade(response, gold).score

    def _module(self) -> Any:
        return importlib.import_module(f"{__name__}.{self.name}")


__all__ = ["GRADERS", "TIME_LIMIT", "Grader", "Verdict"]
