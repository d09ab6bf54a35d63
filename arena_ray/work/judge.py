"""Judging: a model grades replies, on our own engines or at an endpoint. Each verdict is stored as it arrives."""

import base64
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from actors.engine import Request
from actors.grading import UnscoredError
from arena_ray.config.schema import JudgeSettings
from arena_ray.errors import ArenaError, cause
from arena_ray.models.message import Message
from arena_ray.models.thinking import after_thinking
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import JUDGE, Grader, Verdict, judge
from arena_ray.work.cost import REPLY_SHARE, Cost
from arena_ray.work.generate import EngineWork, Generation, Generator
from arena_ray.work.point_model import PointModel
from arena_ray.work.shard import Shard
from arena_ray.work.work import Work

ENGINE_BATCH = 32
RETRIES, TIMEOUT_SECONDS = 8, 300
PROMPT_TOKENS = 130
"""About those of the judge's instructions and its rubric."""

_engine_lock = threading.Lock()
_engine_here = lru_cache(1)(Generator)


@dataclass(frozen=True, kw_only=True)
class Judge(Grader):
    settings: JudgeSettings
    store: Store
    local: PointModel | None
    """None for an endpoint."""

    @classmethod
    def of(cls, settings: JudgeSettings, store: Store, local: PointModel | None) -> "Judge":
        identity = local.key if local else [settings.model, settings.url]
        key = key_of(Grader.named(JUDGE).key, identity, settings.max_tokens)
        return cls(JUDGE, key, settings=settings, store=store, local=local)

    @property
    def reward_key(self) -> str:
        return self.key

    def grade(self, response: str, gold: dict[str, Any]) -> Verdict:
        ((verdict, error),) = self.grade_many([response], [gold])
        if error:
            raise UnscoredError(error)
        return verdict

    def grade_many(
        self, responses: Sequence[str], golds: Sequence[dict[str, Any]], tools: Generator | None = None
    ) -> list[tuple[Verdict, str | None]]:
        """With no `tools`, a judge of our own starts its engine in this process."""
        prompts = self._prompts(responses, golds)
        said = self._stored(prompts)
        lacking = [prompt for prompt, text in said.items() if text is None]
        said |= self._ask_engine(lacking, tools) if self.local else self._ask_endpoint(lacking)
        return [
            _graded(said[x] if x else None, after_thinking(reply)) for x, reply in zip(prompts, responses, strict=True)
        ]

    def has_judged(self, responses: Sequence[str], golds: Sequence[dict[str, Any]]) -> bool:
        return None not in self._stored(self._prompts(responses, golds)).values()

    def _prompts(self, responses: Sequence[str], golds: Sequence[dict[str, Any]]) -> list[str]:
        """An empty reply needs none."""
        replies = (after_thinking(response).strip() for response in responses)
        return [reply and judge.prompt(reply, gold) for reply, gold in zip(replies, golds, strict=True)]

    def _name(self, prompt: str) -> str:
        """In base 32, so that `clean` sees the judge's key alone."""
        return f"judgements/{self.key}/{base64.b32encode(bytes.fromhex(key_of(prompt))).decode().rstrip('=')}.json"

    def _stored(self, prompts: Sequence[str]) -> dict[str, str | None]:
        distinct = list(dict.fromkeys(filter(None, prompts)))
        documents = self.store.each(lambda prompt: self.store.read_json(self._name(prompt)), distinct)
        return {prompt: found["said"] if found else None for prompt, found in zip(distinct, documents, strict=True)}

    def _saved(self, prompt: str, said: str) -> tuple[str, str]:
        self.store.write_json(self._name(prompt), {"said": said})
        return prompt, said

    def _ask_engine(self, prompts: Sequence[str], tools: Generator | None) -> Iterator[tuple[str, str]]:
        assert self.local
        for batch in (prompts[start : start + ENGINE_BATCH] for start in range(0, len(prompts), ENGINE_BATCH)):
            with _engine_lock:
                tools = tools or _engine_here(self.local.engine)
                renderer, room = tools.load(self.local), tools.engine.max_length - self.settings.max_tokens
                tokens = {x: renderer.prompt([Message("user", renderer.template.defused(x))]) for x in batch}
                fitting = [prompt for prompt in batch if len(tokens[prompt]) < room]
                requests = [Request(tokens[prompt], self.settings.max_tokens, renderer.stop) for prompt in fitting]
                completions = zip(fitting, tools.engine.generate(requests), strict=True)
            said = {prompt: renderer.reply(tokens[prompt], completion.tokens) for prompt, completion in completions}
            yield from (self._saved(x, said.get(x, "(the texts do not fit the judge's context)")) for x in batch)

    def _ask_endpoint(self, prompts: Sequence[str]) -> list[tuple[str, str]]:
        """The client waits and tries again. Past that, what has arrived is stored and the rest is for a rerun."""
        if not prompts:
            return []
        import openai

        settings, key = self.settings, os.environ.get(self.settings.key_variable)
        client = openai.OpenAI(
            base_url=settings.url, api_key=key or "none", max_retries=RETRIES, timeout=TIMEOUT_SECONDS
        )

        def ask(prompt: str) -> tuple[str, str]:
            messages: Any = [{"role": "user", "content": prompt}]
            try:
                reply = client.chat.completions.create(
                    model=settings.model, messages=messages, temperature=0, max_completion_tokens=settings.max_tokens
                )
            except openai.BadRequestError as error:  # such as one long row, which should not stop the others
                return prompt, f"(the endpoint refused it: {_without(key, error)})"
            return self._saved(prompt, reply.choices[0].message.content or "")

        try:
            with client, ThreadPoolExecutor(settings.at_once) as threads:
                return list(threads.map(ask, prompts))
        except openai.OpenAIError as error:
            failure = _without(key, error)
        raise ArenaError(f"the judge at {settings.url} failed: {failure}. Its verdicts so far are stored for a rerun")

    def cost_of(self, shard: Shard) -> Cost:
        """A reference is taken to be as long as a reply."""
        calls, written = shard.size * shard.samples, self.settings.max_tokens * REPLY_SHARE
        read = PROMPT_TOKENS + shard.read_tokens + 2 * shard.max_tokens * REPLY_SHARE
        computed = Cost.of_engine(self.local.engine.parameters, calls * read, calls * written) if self.local else Cost()
        return computed + Cost(judge_calls=calls, judge_tokens=calls * (read + written))


def release_engine() -> None:
    _engine_here.cache_clear()


def _without(key: str | None, error: Exception) -> str:
    """A server that rejects a key may quote it, or a part of it."""
    if (status := getattr(error, "status_code", None)) in (401, 403):
        return f"it rejected the key ({status})"
    return cause(error).replace(key, "[the key]") if key else cause(error)


def _graded(said: str | None, reply: str) -> tuple[Verdict, str | None]:
    if said is None:
        return Verdict(0.0, answered=False, reason="The reply is empty."), None
    verdict = None if said.startswith("(") else judge.read(said, reply)
    return (verdict, None) if verdict else (Verdict(0.0, reason=said), f"the judge gave no verdict: {said[:200]!r}")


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
        return (asked := self._asked(store)) is not None and self._judge.has_judged(*asked)

    def run(self, store: Store, tools: Generator) -> None:
        if (asked := self._asked(store)) is None:
            raise ArenaError(f"{store.address(self.replies.name)} is missing or damaged")
        self._judge.grade_many(*asked, tools)
