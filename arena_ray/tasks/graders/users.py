"""A grader that is made of users' functions: one as a `grader`, or the weighted sum that `grpo.reward` lists."""

import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from arena_ray import plugins
from arena_ray.errors import InputError
from arena_ray.models.message import Message
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.environment import Environment
from arena_ray.tasks.graders.functions import ASKED, BUILT_IN, Function, Value
from arena_ray.tasks.graders.grader import TIME_LIMIT, FileLayout, Gold, Graded, Grader
from arena_ray.tasks.graders.kinds import REWARD, kind_of, terms_of
from arena_ray.tasks.graders.response import Response
from arena_ray.tasks.graders.verdict import FIELD, NONE_APPLIES, Verdict
from arena_ray.tasks.grading_pool import GradingError, GradingPool
from arena_ray.tasks.row import Row

REPLIES_A_LIMIT = 8
"""A call on a batch gets the time limit once more for so many replies."""

Outcome = Value | str
"""A value, or why there is none."""


class Part(NamedTuple):
    """One term of the sum."""

    label: str
    weight: float
    source: Function | Grader


@dataclass(frozen=True)
class UsersGrader(Grader):
    """Adds up its parts. In an environment, the first part is the environment's own reward."""

    parts: tuple[Part, ...] = ()
    reward_digest: str = ""

    @classmethod
    def of(cls, name: str) -> "UsersGrader":
        is_a_reward = name.startswith(REWARD)
        terms = terms_of(name)
        labels = [re.sub(r"\W+", "_", term.rpartition(":")[2]) for term, _ in terms]
        parts = []
        for place, (term, weight) in enumerate(terms):
            label = labels[place] if labels.count(labels[place]) == 1 else f"{labels[place]}_{place + 1}"
            parts.append(Part(label, weight, _source(term, is_a_reward)))
        of_rewards = _key(parts, "reward_key")
        key = key_of(_key(parts, "key"), REWARD) if is_a_reward else of_rewards
        return cls(name, key, tuple(parts), of_rewards)

    def in_environment(self, max_turns: int, tool_seconds: float) -> "UsersGrader":
        """Returns it as the grader of episodes in the environment that is its first part."""
        of_class = self.parts[0].source
        if not (isinstance(of_class, Function) and of_class.convention == "environment"):
            raise InputError(f"environment: {terms_of(self.name)[0][0]} is not a class")
        if len(self.parts) == 1 and not hasattr(plugins.resolve(of_class.reference), "get_reward"):
            raise InputError(f"{of_class.reference} has no `get_reward`: add one, or name a `grpo.reward`")
        readers = [(x.label, x.source) for x in self.parts if _reads_the_environment(x.source)]
        environment = Environment(of_class, tuple(cast(list[tuple[str, Function]], readers)), max_turns, tool_seconds)
        key, reward_digest = (key_of(x, max_turns, tool_seconds) for x in (self.key, self.reward_digest))
        return replace(self, key=key, reward_digest=reward_digest, environment=environment)

    def require_no_environment(self) -> None:
        for function in (part.source for part in self.parts):
            if isinstance(function, Function) and function.reads_the_environment:
                raise InputError(f"{function.reference} needs episodes: name the class in `grpo.environment`")

    @property
    def reward_key(self) -> str:
        return self.reward_digest

    @property
    def _built_in(self) -> list[Grader]:
        return [part.source for part in self.parts if isinstance(part.source, Grader)]

    def for_file(self, row: Row, has_chats: bool) -> "UsersGrader":
        grader = self.with_layout((dict(row.file.spellings), has_chats))
        for function in grader._functions:
            function.require_columns(row)
        return grader

    def with_layout(self, layout: FileLayout) -> "UsersGrader":
        spellings, has_chats = layout
        parts = []
        for part in self.parts:
            if isinstance(part.source, Function):
                function = replace(part.source, spellings=spellings, is_a_file_of_chats=has_chats)
                parts.append(part._replace(source=function))
            else:
                parts.append(part)
        return replace(self, parts=tuple(parts))

    @property
    def _functions(self) -> list[Function]:
        return [part.source for part in self.parts if isinstance(part.source, Function)]

    @property
    def file_layout(self) -> FileLayout | None:
        return next(((dict(x.spellings), x.is_a_file_of_chats) for x in self._functions), None)

    def of_the_file(self, rows: Sequence[Row]) -> dict[str, Any]:
        return {name: cell for grader in self._built_in for name, cell in grader.of_the_file(rows).items()}

    def gold(self, row: Row) -> Gold:
        gold = json.loads(json.dumps(dict(row), default=str))
        if self._built_in:
            gold[BUILT_IN] = {grader.name: grader.gold(row) for grader in self._built_in}
        return gold

    def with_exchange(self, gold: Gold, asked: Sequence[Message], reply: Callable[[], str]) -> Gold:
        if all(part.source.convention == "ours" for part in self.parts if isinstance(part.source, Function)):
            return gold
        return gold | {ASKED: {"turns": [turn.fields() for turn in asked], "reply": reply()}}

    def grade(self, response: str, gold: Gold) -> Verdict:
        with GradingPool(1, TIME_LIMIT) as pool:
            ((verdict, error),) = self.grade_all(pool, [response], [gold])
        if error:
            raise GradingError(error)
        return verdict

    def grade_all(self, pool: GradingPool, responses: Sequence[str], golds: Sequence[Gold]) -> list[Graded]:
        replies = [x if isinstance(x, Response) else Response.of(x) for x in responses]
        read_in_the_episode = dict(self.environment.readers if self.environment else ())
        by_part = []
        for part in self.parts:
            if part.label in read_in_the_episode:
                by_part.append([_as_played(part.label, reply) for reply in replies])
            else:
                by_part.append(_outcomes(part.source, pool, replies, golds))
        graded = [self._sum(outcomes) for outcomes in zip(*by_part, strict=True)]
        answers = [verdict.score for verdict, error in graded if verdict.answered and not error]
        return [(_below(answers, verdict), error) for verdict, error in graded]

    def _sum(self, outcomes: Sequence[Outcome]) -> Graded:
        total = 0.0
        is_answered = True
        applies = False
        extras: dict[str, float] = {}
        files: dict[str, str] = {}
        for part, outcome in zip(self.parts, outcomes, strict=True):
            if isinstance(outcome, str):
                return Verdict(0.0), outcome
            files |= outcome.files
            if outcome.score is None and isinstance(part.source, Function) and part.source.may_not_apply:
                continue
            applies = True
            is_answered &= outcome.score is not None
            total += part.weight * (outcome.score or 0.0)
            extras |= self._extras(part, outcome)
        if not applies:
            return Verdict(0.0, answered=False, reason=NONE_APPLIES, files=files), None
        return Verdict(total, is_answered, extras, files=files), None

    def _extras(self, part: Part, value: Value) -> dict[str, float]:
        if len(self.parts) == 1:
            return {f"{FIELD}{name}": number for name, number in value.fields.items()}
        own = {} if value.score is None else {part.label: value.score}
        fields = {f"{part.label}_{name}": number for name, number in value.fields.items()}
        return {f"{FIELD}{name}": number for name, number in (own | fields).items()}


def _source(term: str, is_a_reward: bool) -> Function | Grader:
    kind = kind_of(term)
    if kind.needs_whole_row:
        return Function.named(term, is_a_reward)
    if kind.needs_a_judge or kind.is_likelihood or kind.shows_behaviour:
        raise InputError(f"`{term}` cannot be one of several rewards, or have a weight")
    return Grader.named(term)


def _reads_the_environment(source: Function | Grader) -> bool:
    return isinstance(source, Function) and source.reads_the_environment


def _as_played(label: str, reply: Response) -> Outcome:
    played = reply.played
    if played is None or played.crash:
        return (played and played.crash) or "the reply is from no episode"
    score, fields = played.values[label]
    return Value(score, fields, played.files)


def _key(parts: Sequence[Part], of_a_built_in: str) -> str:
    keys = [
        key_of(x.reference.rpartition(":")[2], plugins.source_of(x.reference))
        if isinstance(x, Function)
        else getattr(x, of_a_built_in)
        for _, _, x in parts
    ]
    weights = [part.weight for part in parts]
    return keys[0] if weights == [1] else key_of(keys, weights)


def _below(answers: Sequence[float], verdict: Verdict) -> Verdict:
    """A reply with no answer gets no more than any answer beside it, and clearly less than one below 0."""
    if verdict.answered or not answers:
        return verdict
    lowest = min(answers)
    return replace(verdict, score=min(verdict.score, lowest, 2 * lowest))


def _outcomes(
    source: Function | Grader, pool: GradingPool, replies: Sequence[Response], golds: Sequence[Gold]
) -> list[Outcome]:
    """A function in TRL's form gets the batch. If that fails, it gets each reply alone, so that only some are lost."""
    if isinstance(source, Grader):
        graded = source.grade_all(pool, replies, [gold[BUILT_IN][source.name] for gold in golds])
        return [error or Value(verdict.score) for verdict, error in graded]
    if source.convention == "trl" and len(replies) > 1:
        limits = 1 + len(replies) / REPLIES_A_LIMIT
        values = _result(pool.submit(source.values, replies, golds, limits=limits))
        if not isinstance(values, str):
            return list(values)
    futures = [pool.submit(source.values, [reply], [gold]) for reply, gold in zip(replies, golds, strict=True)]
    return [values if isinstance(values, str) else values[0] for values in map(_result, futures)]


def _result(future: Future[list[Value]]) -> list[Value] | str:
    try:
        return future.result()
    except GradingError as error:
        return str(error)
