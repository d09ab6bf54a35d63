"""A grader as an object. `Grader` serves the built-in rules, and a subclass changes what its own kind does otherwise.

Three more subclasses have files of their own: `UsersGrader`, `HarnessGrader`, and the `Judge` in `work/judge.py`.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from types import ModuleType
from typing import TYPE_CHECKING, Any

from arena_ray.models.message import Message
from arena_ray.models.thinking import after_thinking
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.kinds import Kind, kind_of
from arena_ray.tasks.graders.response import Played, Response
from arena_ray.tasks.graders.verdict import Verdict
from arena_ray.tasks.grading_pool import GradingError, GradingPool
from arena_ray.tasks.row import Row

if TYPE_CHECKING:
    from arena_ray.tasks.graders.environment import Environment

TIME_LIMIT = 20.0
RELEASE_RECIPE = 1

Gold = dict[str, Any]
"""What a grader needs to know of a question."""
Graded = tuple[Verdict, str | None]
"""A verdict, or a score of 0 with the reason why there is none."""
StoredReply = Mapping[str, Any]
"""A row of a table of generations."""
FileLayout = tuple[dict[str, str], bool]
"""What a user's function is told of its file: how each column is spelt, and whether the rows are chats."""


def _module(name: str) -> ModuleType:
    """A grader's module is imported when it is first used, as some take seconds."""
    return importlib.import_module(f"{__package__}.{name}")


@dataclass(frozen=True)
class Grader:
    """Grades a reply by the rule in the module of its name."""

    name: str
    key: str
    """It changes whenever a verdict could."""
    environment: "Environment | None" = field(default=None, kw_only=True)
    """If it has one, it grades episodes in that, and not single replies."""

    of_release = False
    """Whether it follows the rule of the paper's release, and not ours."""

    @staticmethod
    def named(name: str, of_release: bool = False) -> "Grader":
        """`name` is a built-in grader's, `module:function`, or a sum of rewards."""
        kind = kind_of(name)
        if kind.needs_whole_row:
            return _module("users").UsersGrader.of(name)
        if kind.is_likelihood:
            return Likelihood(name, "")
        key = key_of(name, kind.version, [version(library) for library in kind.libraries])
        if of_release and kind.has_release_rule:
            return ReleaseGrader(name, key_of(key, "release", RELEASE_RECIPE))
        return Comparing(name, key) if kind.shows_behaviour or kind.measures_agreement else Grader(name, key)

    @property
    def kind(self) -> Kind:
        return kind_of(self.name)

    @property
    def reward_key(self) -> str:
        """It changes whenever training on its rewards must be repeated."""
        return key_of(self.name, self.kind.reward_version, [version(library) for library in self.kind.libraries])

    def counterpart(self) -> "Grader | None":
        """Returns the same grader under the other protocol. It takes the same gold."""
        return Grader.named(self.name, not self.of_release) if self.kind.has_release_rule else None

    def of_the_file(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Returns the cells that each row's `gold` needs to know of the others, such as the file's labels."""
        read = getattr(_module(self.name), "of_the_file", None)
        return read(rows) if read else {}

    def for_file(self, row: Row, has_chats: bool) -> "Grader":
        """Returns the grader for the file that has this row, or refuses the file."""
        return self

    @property
    def file_layout(self) -> FileLayout | None:
        return None

    def gold(self, row: Row) -> Gold:
        return _module(self.name).gold(row)

    def with_exchange(self, gold: Gold, asked: Sequence[Message], reply: Callable[[], str]) -> Gold:
        """Returns the gold with whatever it needs of the row's turns and of its own reply."""
        return gold

    def for_question(self, gold: Gold) -> "Grader":
        """Returns as little of itself as has to travel to a grading process."""
        return self

    def prepare(self) -> None:
        """Imports all that grading needs, which on a cold disk can take longer than the time limit."""
        if library := getattr(_module(self.name), "library", None):
            library()

    def release(self) -> None:
        """Gives back what it has started in this process."""

    def grade(self, response: str, gold: Gold) -> Verdict:
        """A row whose right reply is a tool call is graded by its calls, whatever the others are."""
        rule = _module("tool_call" if gold.keys() == {"calls"} else self.name)
        return rule.grade(after_thinking(response), gold)

    def score(self, response: str, gold: Gold) -> float:
        return self.grade(response, gold).score

    def grade_all(self, pool: GradingPool, responses: Sequence[str], golds: Sequence[Gold]) -> list[Graded]:
        """Grades each response in one of the pool's processes. One that fails scores 0 and carries the cause."""
        pairs = zip(responses, golds, strict=True)
        futures = [pool.submit(self.for_question(gold).grade, str(response), gold) for response, gold in pairs]
        graded: list[Graded] = []
        for future in futures:
            try:
                graded.append((future.result(), None))
            except GradingError as error:
                graded.append((Verdict(0.0), str(error)))
        return graded

    def grade_stored(self, pool: GradingPool, replies: Sequence[StoredReply], golds: Sequence[Gold]) -> list[Graded]:
        """Grades a point's replies to a shard, once all that `needs` names is stored."""
        responses = [Response.of(x["response"], x.get("token_ids"), x["stop_reason"] == "length") for x in replies]
        for response, reply in zip(responses, replies, strict=True):
            response.tokens = reply["tokens"] or response.tokens
            response.played = Played.from_json(reply.get("played"))
        return self.grade_all(pool, responses, golds)

    def needs(self, replies: Any, of_base: Any) -> tuple[Any, ...]:
        """Returns the work that it needs beside a point's replies. It is given that generation, and the base's."""
        return ()

    def overruled(self, responses: Sequence[str], of_base: Sequence[str], prompts: Sequence[str]) -> dict[int, Verdict]:
        """Returns other verdicts, by their places, for replies that are wrong only beside the rest of their shard."""
        return {}


class ReleaseGrader(Grader):
    """Grades as the paper's release does, with its faults."""

    of_release = True

    def grade(self, response: str, gold: Gold) -> Verdict:
        if gold.keys() == {"calls"}:
            return super().grade(response, gold)
        return _module("release").RULES[self.name](response, gold)


class Comparing(Grader):
    """Judges replies to prompts that have no right answer. The base's reply shows what a prompt calls for."""

    def needs(self, replies: Any, of_base: Any) -> tuple[Any, ...]:
        return () if replies.name == of_base.name else (of_base,)

    def overruled(self, responses: Sequence[str], of_base: Sequence[str], prompts: Sequence[str]) -> dict[int, Verdict]:
        own, base = ([after_thinking(reply) for reply in replies] for replies in (responses, of_base))
        return _module(self.name).overruled(own, base, prompts)


class Likelihood(Grader):
    """Grades no text. The engine has scored the given replies already."""

    @property
    def reward_key(self) -> str:
        return self.key

    def of_the_file(self, rows: Sequence[Row]) -> dict[str, Any]:
        return {}

    def grade_stored(self, pool: GradingPool, replies: Sequence[StoredReply], golds: Sequence[Gold]) -> list[Graded]:
        return [(Verdict(reply["mean_logprob"]), None) for reply in replies]
