"""Graders, by name. Each is a module with `gold(row)` and `grade(response, gold)`, imported when it is first used."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from json import dumps, loads  # by name, as the graders `json` and `math` become attributes of this package
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from arena_ray import plugins
from arena_ray.errors import InputError, unknown
from arena_ray.models.thinking import after_thinking
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.verdict import FIELD, Verdict
from arena_ray.tasks.row import Row

TIME_LIMIT = 20.0

GRADERS: dict[str, tuple[int, tuple[str, ...]]] = {
    # A version, which names verdicts and which any fix raises; and the libraries that decide a verdict.
    "math": (2, ("math-verify", "latex2sympy2_extended", "sympy")),
    "choice": (2, ()),
    "label": (3, ()),
    "labels": (2, ()),
    "exact": (1, ()),
    "json": (1, ()),
    "fields": (1, ()),
    "tool_call": (1, ()),
    "chrf": (1, ("sacrebleu",)),
    "rouge": (2, ("rouge-score",)),
    "f1": (2, ()),
    "judge": (2, ()),
    "nq": (1, ()),
    "bbh": (2, ()),
    "ifeval": (1, ("lm-eval", "nltk", "langdetect")),
    "short_answer": (2, ()),
    "instruction": (1, ()),
    "behaviour": (2, ("langdetect",)),
}
REWARD_VERSIONS: dict[str, int] = {}
"""They name GRPO's checkpoints, and are 1 unless listed. A fix raises one only if it made training wrong."""
BEHAVIOUR, JUDGE, LIKELIHOOD = "behaviour", "judge", "likelihood"
OF_FREE_TEXT = ("chrf", "rouge", "f1", JUDGE)
RELEASE_RECIPE = 1
OF_THE_RELEASE = ("math", "choice", "nq", "bbh", "ifeval")
"""The graders for which the paper's release has a rule of its own."""
OF_BARE_ANSWERS = ("exact", "json", "fields", "tool_call", "label", "labels")
"""For these a good reply is the answer itself. The others leave room for reasoning."""


@dataclass(frozen=True)
class Grader:
    name: str
    """A built-in one, or `module:function` for `function(response, row) -> bool | float | dict | None`."""
    key: str
    """Changes whenever a verdict could."""
    of_release: bool = False
    """Whether it follows the rule of the paper's release, and not ours."""

    @classmethod
    def named(cls, name: str, of_release: bool = False) -> "Grader":
        if ":" in name:
            if not callable(plugins.resolve(name)):
                raise InputError(f"the grader '{name}' is not a function")
            return cls(name, key_of(name.partition(":")[2], plugins.source_of(name)))
        if name == LIKELIHOOD:
            return cls(name, "")
        if name not in GRADERS:
            raise unknown("grader", name, GRADERS)
        recipe, libraries = GRADERS[name]
        key = key_of(name, recipe, [version(library) for library in libraries])
        return (
            cls(name, key_of(key, "release", RELEASE_RECIPE), True)
            if of_release and name in OF_THE_RELEASE
            else cls(name, key)
        )

    @property
    def reward_key(self) -> str:
        if self.name not in GRADERS:
            return self.key
        return key_of(self.name, REWARD_VERSIONS.get(self.name, 1), [version(x) for x in GRADERS[self.name][1]])

    @property
    def is_likelihood(self) -> bool:
        """Then nothing is generated, and a question's score is the mean log-probability of its given replies."""
        return self.name == LIKELIHOOD

    def counterpart(self) -> "Grader | None":
        """The same grader under the other protocol. It takes the same gold."""
        return Grader.named(self.name, not self.of_release) if self.name in OF_THE_RELEASE else None

    def of_the_file(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The cells that each row's `gold` needs to know of the others."""
        return self._module().of_the_file(rows) if self.name in ("label", "labels", BEHAVIOUR) else {}

    def gold(self, row: Row) -> dict[str, Any]:
        if ":" in self.name:
            return loads(dumps(dict(row), default=str))
        return self._module().gold(row)

    def for_question(self, gold: dict[str, Any]) -> "Grader":
        """As little of itself as has to travel to a grading process."""
        return self

    def prepare(self) -> None:
        """Import all that grading needs, which on a cold disk can take longer than the time limit."""
        if ":" in self.name:
            plugins.watch_files()
            plugins.resolve(self.name)
        elif library := getattr(self._module(), "library", None):
            library()

    def grade(self, response: str, gold: dict[str, Any]) -> Verdict:
        if gold.keys() == {"calls"} and self.name in GRADERS:
            return importlib.import_module(f"{__name__}.tool_call").grade(after_thinking(response), gold)
        if self.of_release:
            return importlib.import_module(f"{__name__}.release").RULES[self.name](response, gold)
        response = after_thinking(response)
        if ":" not in self.name:
            return self._module().grade(response, gold)
        score = plugins.resolve(self.name)(response, Row(gold))
        fields = dict(score) if isinstance(score, Mapping) and score else {"score": 0 if score is None else score}
        if not all(isinstance(value, Real | np.bool_) and isfinite(value) for value in fields.values()):
            raise TypeError(f"{self.name} returned {score!r}, not a number or a mapping of numbers")
        overall = fields.pop("score") if "score" in fields else np.mean(list(fields.values()))
        extras = {f"{FIELD}{name}": float(value) for name, value in fields.items()}
        return Verdict(float(overall), score is not None, extras, files=plugins.files_read())

    def grade_many(
        self, responses: Sequence[str], golds: Sequence[dict[str, Any]]
    ) -> list[tuple[Verdict, str | None]] | None:
        """For a grader that takes a whole batch. Any other is given one reply at a time, in a process of its own."""
        return None

    def score(self, response: str, gold: dict[str, Any]) -> float:
        return self.grade(response, gold).score

    def _module(self) -> Any:
        return importlib.import_module(f"{__name__}.{self.name}")


__all__ = [
    "BEHAVIOUR",
    "GRADERS",
    "JUDGE",
    "LIKELIHOOD",
    "OF_BARE_ANSWERS",
    "OF_FREE_TEXT",
    "TIME_LIMIT",
    "Grader",
    "Verdict",
]
