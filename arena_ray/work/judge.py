"""Judging: a model grades replies, on our own engines or at an endpoint. Each verdict is stored as it arrives."""

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from arena_ray.config.schema import JudgeSettings
from arena_ray.errors import ArenaError
from arena_ray.models.message import Message
from arena_ray.models.thinking import after_thinking
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import JUDGE, Graded, Grader, Verdict, judge
from arena_ray.tasks.grading_pool import GradingError, GradingPool
from arena_ray.work.asking import ATTEMPTS, ENGINE_BATCH, ask_engine, file_name
from arena_ray.work.cost import REPLY_SHARE, Cost
from arena_ray.work.endpoint import Answer, Endpoint
from arena_ray.work.generate import EngineWork, Generation
from arena_ray.work.generator import Generator
from arena_ray.work.point_model import PointModel
from arena_ray.work.shard import Shard
from arena_ray.work.work import Work

PROMPT_TOKENS = 130
"""About those of the judge's instructions and its rubric."""

_engine_lock = threading.Lock()
_engine_here = lru_cache(1)(Generator)
"""For a judge that gives rewards inside a trainer, and for `arena-ray score`."""


@lru_cache(1)
def _endpoint_here(settings: JudgeSettings, started: float, budget_seconds: float) -> Endpoint:
    """All the work of one run in this process shares what has been learnt about the endpoint."""
    return Endpoint(settings, judge.SCHEMA, started + budget_seconds)


@dataclass(frozen=True, kw_only=True)
class Judge(Grader):
    """A grader that asks a model."""

    settings: JudgeSettings
    store: Store
    local: PointModel | None
    """None for an endpoint."""
    budget_seconds: float = math.inf
    started: float = field(default_factory=time.time, compare=False)

    @classmethod
    def of(
        cls, settings: JudgeSettings, store: Store, local: PointModel | None, budget_seconds: float = math.inf
    ) -> "Judge":
        key = key_of(Grader.named(JUDGE).key, *_identity(settings, local))
        return cls(JUDGE, key, settings=settings, store=store, local=local, budget_seconds=budget_seconds)

    @property
    def reward_key(self) -> str:
        return key_of(Grader.named(JUDGE).reward_key, *_identity(self.settings, self.local))

    def grade(self, response: str, gold: dict[str, Any]) -> Verdict:
        ((verdict, error),) = self.grade_many([response], [gold])
        if error:
            raise GradingError(error)
        return verdict

    def grade_all(self, pool: GradingPool, responses: Sequence[str], golds: Sequence[dict[str, Any]]) -> list[Graded]:
        return self.grade_many(responses, golds)

    def needs(self, replies: Generation, of_base: Generation) -> tuple[Work[Any], ...]:
        return (Judging(self.local, replies),) if self.local else ()

    def grade_stored(
        self, pool: GradingPool, replies: Sequence[Mapping[str, Any]], golds: Sequence[dict[str, Any]]
    ) -> list[Graded]:
        return self.verdicts([reply["response"] for reply in replies], golds)

    def verdicts(self, responses: Sequence[str], golds: Sequence[dict[str, Any]]) -> list[Graded]:
        """An endpoint is asked now. A judge of our own has given its verdicts as engine work already."""
        return self.stored_verdicts(responses, golds) if self.local else self.grade_many(responses, golds)

    def grade_many(
        self, responses: Sequence[str], golds: Sequence[dict[str, Any]], tools: Generator | None = None
    ) -> list[Graded]:
        """With no `tools`, a judge of our own starts its engine in this process."""
        prompts = self._prompts(responses, golds)
        replies = dict(zip(prompts, map(after_thinking, responses), strict=True))
        graded = self._stored(prompts)
        for attempt in range(ATTEMPTS):
            if lacking := [prompt for prompt in replies if prompt not in graded or graded[prompt][1]]:
                for prompt, answer in self._ask(lacking, attempt, tools):
                    graded[prompt] = self._take(prompt, answer, replies[prompt])
        return [graded[prompt] for prompt in prompts]

    def stored_verdicts(self, responses: Sequence[str], golds: Sequence[dict[str, Any]]) -> list[Graded]:
        """Asks nothing, and so starts no engine."""
        prompts = self._prompts(responses, golds)
        graded = self._stored(prompts)
        advice = f"nothing that can be read within judge.max_tokens={self.settings.max_tokens}"
        lacking = Verdict(0.0), f"the judge gave no verdict: it wrote {advice}"
        return [graded.get(prompt, lacking) for prompt in prompts]

    def _prompts(self, responses: Sequence[str], golds: Sequence[dict[str, Any]]) -> list[str]:
        """An empty reply needs none."""
        replies = (after_thinking(response).strip() for response in responses)
        return [reply and judge.prompt(reply, gold) for reply, gold in zip(replies, golds, strict=True)]

    def _name(self, prompt: str) -> str:
        return f"judgements/{self.key}/{file_name(key_of(prompt))}"

    def _stored(self, prompts: Sequence[str]) -> dict[str, Graded]:
        graded: dict[str, Graded] = {"": (Verdict(0.0, answered=False, reason="The reply is empty."), None)}
        distinct = list(dict.fromkeys(filter(None, prompts)))
        documents = self.store.each(lambda prompt: self.store.read_json(self._name(prompt)), distinct)
        for prompt, document in zip(distinct, documents, strict=True):
            if document:
                graded[prompt] = Verdict(document["score"], reason=document["reason"]), None
        return graded

    def _take(self, prompt: str, answer: Answer, reply: str) -> Graded:
        """Only a verdict is stored, so that whatever failed is asked again."""
        failure = answer.failure
        if answer.is_cut_off:
            failure = f"it was cut off at {self.settings.max_tokens} tokens: raise judge.max_tokens"
        verdict = None if failure else judge.read(answer.text, reply)
        if verdict is None:
            failure = failure or f"it wrote {answer.text[:200]!r}"
            return Verdict(0.0), f"the judge gave no verdict: {failure}"
        self.store.write_json(self._name(prompt), {"score": verdict.score, "reason": verdict.reason})
        return verdict, None

    def _ask(self, prompts: Sequence[str], attempt: int, tools: Generator | None) -> Iterator[tuple[str, Answer]]:
        chats = {prompt: [Message("user", prompt)] for prompt in prompts}
        if self.local is None:
            yield from _endpoint_here(self.settings, self.started, self.budget_seconds).ask(chats)
            return
        with _engine_lock:
            generator = tools or _engine_here(self.local.engine)
        size = ENGINE_BATCH[generator.engine.device.type]
        for start in range(0, len(prompts), size):
            batch = {prompt: chats[prompt] for prompt in prompts[start : start + size]}
            with _engine_lock:
                answers = ask_engine(generator, self.local, batch, self.settings.max_tokens, attempt)
            yield from answers.items()

    def release(self) -> None:
        _engine_here.cache_clear()

    def cost_of(self, shard: Shard) -> Cost:
        """A reference is taken to be as long as a reply."""
        calls, written = shard.size * shard.samples, self.settings.max_tokens * REPLY_SHARE
        read = PROMPT_TOKENS + shard.read_tokens + 2 * shard.max_tokens * REPLY_SHARE
        computed = Cost.of_engine(self.local.engine.parameters, calls * read, calls * written) if self.local else Cost()
        return computed + Cost(judge_calls=calls, judge_tokens=calls * (read + written))


def _identity(settings: JudgeSettings, local: PointModel | None) -> tuple[object, int]:
    return local.key if local else [settings.model, settings.url], settings.max_tokens


@dataclass(frozen=True)
class JudgeCheck(EngineWork):
    """A judge of our own reads some replies whose right verdicts are known. Its `model` is the judge."""

    judge: Judge
    responses: tuple[str, ...]
    golds: tuple[dict[str, Any], ...]

    @property
    def name(self) -> str:
        return f"judgements/{self.judge.key}/{key_of(self.responses, self.golds)}"

    def is_done(self, store: Store) -> bool:
        return not any(error for _, error in self.judge.stored_verdicts(self.responses, self.golds))

    def run(self, store: Store, tools: Generator) -> None:
        self.judge.grade_many(self.responses, self.golds, tools)


@dataclass(frozen=True)
class Judging(EngineWork):
    """A judge of our own reads a point's replies to a shard, on whichever engine is free. Its `model` is the judge."""

    replies: Generation

    @property
    def name(self) -> str:
        return f"judgements/{self.replies.shard.grader.key}/{self.replies.model.key}/{self.replies.shard.key}"

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        return (self.replies,)

    def _asked(self, store: Store) -> tuple[list[str], list[dict[str, Any]]] | None:
        if (table := store.read_table(self.replies.name, digest=self.replies.model.digest(store))) is None:
            return None
        questions = self.replies.shard.questions(store)
        return table["response"].to_pylist(), [questions[number].gold for number in table["question"].to_pylist()]

    @property
    def _judge(self) -> Judge:
        assert isinstance(self.replies.shard.grader, Judge)
        return self.replies.shard.grader

    def is_done(self, store: Store) -> bool:
        asked = self._asked(store)
        return asked is not None and not any(error for _, error in self._judge.stored_verdicts(*asked))

    def run(self, store: Store, tools: Generator) -> None:
        if (asked := self._asked(store)) is None:
            raise ArenaError(f"{store.address(self.replies.name)} is missing or damaged")
        self._judge.grade_many(*asked, tools)
