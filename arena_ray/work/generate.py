"""Generation: a point's replies to a shard, or the likelihood of the replies that it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from arena_ray import plugins
from arena_ray.engines.engine import Request
from arena_ray.errors import ArenaError
from arena_ray.models.chat import Renderer
from arena_ray.models.message import as_data
from arena_ray.models.questions import ChatPrompt, GivenReplies
from arena_ray.store.files import Store
from arena_ray.store.keys import seed_of
from arena_ray.tasks.graders.response import Played
from arena_ray.training.episodes import Episode, Opening, openings_of
from arena_ray.work.cost import REPLY_SHARE, Cost
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator
from arena_ray.work.point_model import PointModel
from arena_ray.work.shard import Shard, StoredQuestion
from arena_ray.work.work import PointWork, Work

READ_TOKENS_A_REPLY_TOKEN = 8
"""In the size of a batch, so many tokens that are only read count as one that is generated."""


class Reply(NamedTuple):
    """One sample of a question, as it is stored."""

    prompt: str
    response: str
    tokens: int
    stop_reason: str
    mean_logprob: float
    played: str | None = None
    """For an episode in an environment, all that happened, as JSON. The response is then the model's last reply."""


Replies = dict[tuple[int, int], Reply]
"""By the place of the question in its shard, and the number of the sample."""

SCHEMA = pa.schema(
    {
        "question": pa.int32(),
        "sample": pa.int32(),
        "prompt": pa.string(),
        "response": pa.string(),
        "tokens": pa.int32(),
        "stop_reason": pa.string(),
        "mean_logprob": pa.float64(),
        "played": pa.string(),
        "rounding_error": pa.float64(),
    }
)


@dataclass(frozen=True)
class EngineWork(PointWork[Generator]):
    """What an engine does as one point."""

    model: PointModel

    @property
    def point(self) -> str:
        return self.model.key

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        return self.model.made_by

    @property
    def tools_key(self) -> EngineSpec:
        return self.model.engine

    def is_done(self, store: Store) -> bool:
        return store.has_table(self.name, self.model.digest(store))

    def tools(self, store: Store) -> AbstractContextManager[Generator]:
        return closing(Generator(self.model.engine))


@dataclass(frozen=True)
class ShardWork(EngineWork):
    """Work that an engine does on one shard of questions."""

    shard: Shard


class Generation(ShardWork):
    """Has one point answer one shard of questions."""

    @property
    def name(self) -> str:
        return f"generations/{self.model.key}/{self.shard.prompts_key}.parquet"

    @property
    def cost(self) -> Cost:
        shard = self.shard
        reply_tokens = shard.max_tokens * REPLY_SHARE
        if self.model.tuned and shard.taught_tokens:
            reply_tokens = min(reply_tokens, shard.taught_tokens)
        generated = shard.size * shard.samples * reply_tokens
        return Cost.of_engine(self.model.engine.parameters, shard.size * shard.read_tokens, generated)

    @property
    def division(self) -> tuple[int, int]:
        shard = self.shard
        return shard.size, 1 + shard.samples * shard.max_tokens + shard.read_tokens // READ_TOKENS_A_REPLY_TOKEN

    @property
    def is_remembered(self) -> bool:
        return self.shard.is_built_in and not self.model.tuned

    def questions(self, store: Store, renderer: Renderer, context: int) -> list[StoredQuestion]:
        return self.shard.questions(store)

    def is_done(self, store: Store) -> bool:
        """A crash may have been a passing outage, so the next run plays its shard again."""
        if not self.shard.grader.environment:
            return super().is_done(store)
        table = store.read_table(self.name, ["played"], self.model.digest(store))
        return table is not None and not any(x.crash or plugins.have_changed(x.files) for x in _episodes_in(table))

    def run(self, store: Store, tools: Generator) -> None:
        self.begin(store, tools, range(self.shard.size), lambda table: self.save(store, [table]))
        while tools.episodes:
            tools.episodes.step()

    def begin(self, store: Store, tools: Generator, questions: range, on_end: Callable[[pa.Table], None]) -> None:
        renderer = tools.load(self.model)
        stored = self.questions(store, renderer, tools.engine.max_length)
        posed = {number: self.shard.posed(stored[number]) for number in questions}
        given = {number: question for number, question in posed.items() if isinstance(question, GivenReplies)}
        written = {number: question for number, question in posed.items() if isinstance(question, ChatPrompt)}
        replies = _scored(given, tools, renderer) if given else {}
        expected = len(given) + len(written) * self.shard.samples

        def end_if_all_are_in() -> None:
            if len(replies) == expected:
                on_end(replies_table(replies, tools.rounding_error))

        def on_episode(number: int, sample: int, episode: Episode) -> None:
            replies[number, sample] = _reply(written[number], episode, renderer)
            end_if_all_are_in()

        end_if_all_are_in()
        for number, question in written.items():
            for sample, opening in enumerate(self._openings(question, stored[number], renderer)):
                tools.episodes.begin(opening, partial(on_episode, number, sample))

    def _openings(self, question: ChatPrompt, stored: StoredQuestion, renderer: Renderer) -> list[Opening]:
        """A seed follows from its question, and not from what is asked beside it."""
        shard, environment = self.shard, self.shard.grader.environment
        asked = [as_data(question.messages), stored.gold] if environment else as_data(question.messages)
        seeds = [seed_of("evaluation", shard.seed, asked, sample) for sample in range(shard.samples)]
        request = Request(
            prompt=question.prompt(renderer),
            max_tokens=shard.max_tokens,
            stop=question.stop(renderer),
            temperature=shard.temperature,
            is_remembered=self.is_remembered,
        )
        return openings_of(request, seeds, environment, renderer.chat, stored.gold)

    def save(self, store: Store, tables: Sequence[pa.Table]) -> None:
        """If most episodes crashed, the environment was down. That is no result, and is tried again."""
        table = pa.concat_tables(tables)
        crashes = [played.crash for played in _episodes_in(table) if played.crash]
        if 2 * len(crashes) > len(table):
            raise ArenaError(f"in {len(crashes)} of {len(table)} episodes, {crashes[0]}")
        is_stale = bool(self.shard.grader.environment) and not self.is_done(store)
        store.write_table(self.name, table, replace=is_stale, digest=self.model.digest(store))


def _episodes_in(replies: pa.Table) -> Iterator[Played]:
    return filter(None, map(Played.from_json, replies["played"].to_pylist()))


def _reply(question: ChatPrompt, episode: Episode, renderer: Renderer) -> Reply:
    prompt = episode.prompt
    if episode.played:
        response = str(episode.response(renderer))
        has_ended = False
    else:
        response, has_ended = question.reply(renderer, prompt, episode.transcript.tokens[len(prompt) :])
    return Reply(
        prompt=renderer.decode(prompt),
        response=response,
        tokens=len(episode.logprobs),
        stop_reason="length" if episode.truncated and not has_ended else "stop",
        mean_logprob=fmean(episode.logprobs or [0.0]),
        played=episode.played.to_json() if episode.played else None,
    )


def _scored(questions: Mapping[int, GivenReplies], tools: Generator, renderer: Renderer) -> Replies:
    groups = [question.transcripts(renderer) for question in questions.values()]
    replies = {}
    for (number, question), transcripts, scores in zip(questions.items(), groups, tools.scored(groups), strict=True):
        logprobs = [logprob for scored in scores for logprob in scored.logprobs]
        texts = question.texts(renderer, transcripts[-1], [(sum(x.logprobs), x.greedy) for x in scores])
        replies[number, 0] = Reply(*texts, len(logprobs), "given", fmean(logprobs))
    return replies


def replies_table(replies: Replies, rounding_error: float) -> pa.Table:
    rows = [(*place, *replies[place], rounding_error) for place in sorted(replies)]
    return pa.table(list(zip(*rows, strict=True)), SCHEMA)
