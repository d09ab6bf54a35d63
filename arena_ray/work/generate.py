"""Generation: a point's replies to a shard, or the likelihood of the replies that it gives."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from arena_ray.engines.engine import Request, Scored
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import as_data
from arena_ray.models.questions import ChatPrompt, GivenReplies
from arena_ray.store.files import Store
from arena_ray.store.keys import seed_of
from arena_ray.work.cost import REPLY_SHARE, Cost
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.rollout_engine import RolloutEngine
from arena_ray.work.shard import Shard, StoredQuestion
from arena_ray.work.work import PointWork, Work

READ_TOKENS_A_REPLY_TOKEN = 8
"""In the size of a batch, so many tokens that are only read count as one that is generated."""


class Reply(NamedTuple):
    prompt: str
    response: str
    tokens: int
    stop_reason: str
    mean_logprob: float


_TYPES = pa.int32(), pa.int32(), pa.string(), pa.string(), pa.int32(), pa.string(), pa.float64(), pa.float64()
SCHEMA = pa.schema(zip(("question", "sample", *Reply._fields, "rounding_error"), _TYPES, strict=True))


class Generator(RolloutEngine):
    """An engine that also loads one point after another, and answers questions as that point."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        self.rounding_error = 0.0
        self._renderers: dict[str, Renderer] = {}

    def load(self, model: PointModel) -> Renderer:
        if self.engine.version != model.key:
            base = model.starts_from(self.base)
            self.require_faithful(base)
            self.rounding_error = model.load_into(self.engine, base, model.updates(base)).rounding_error
        if model.chat.key not in self._renderers:
            self._renderers[model.chat.key] = Renderer(model.chat)
        return self._renderers[model.chat.key]

    def generate(self, asked: Sequence[tuple[ChatPrompt, Shard]], renderer: Renderer) -> Iterator[list[Reply]]:
        """Each question's samples. A seed follows from its question, and not from what is asked beside it."""
        requests = []
        for question, shard in asked:
            prompt = question.prompt(renderer)
            stop = question.stop(renderer)
            seeds = (seed_of("evaluation", shard.seed, as_data(question.messages), x) for x in range(shard.samples))
            requests.append([Request(prompt, shard.max_tokens, stop, shard.temperature, seed) for seed in seeds])
        completions = iter(self.engine.generate([request for samples in requests for request in samples]))
        for (question, _), samples in zip(asked, requests, strict=True):
            prompt, replies = samples[0].prompt, []
            for completion in islice(completions, len(samples)):
                response, has_ended = question.reply(renderer, prompt, completion.tokens)
                stop_reason = "length" if completion.truncated and not has_ended else "stop"
                logprob = fmean(completion.logprobs)
                replies.append(Reply(renderer.decode(prompt), response, len(completion.tokens), stop_reason, logprob))
            yield replies

    def scored(self, groups: Sequence[Sequence[Transcript]], top_k: int = 0) -> list[list[Scored]]:
        """The supervised tokens of each question's transcripts."""
        flat = [transcript for group in groups for transcript in group]
        scores = iter(self.engine.score([one.tokens for one in flat], [one.spans[0][0] for one in flat], top_k))

        def supervised(one: Transcript, scored: Scored) -> Scored:
            places = [position - one.spans[0][0] for position in one.supervised]
            top = scored.top and (scored.top[0][places], scored.top[1][places])
            return Scored([scored.logprobs[place] for place in places], scored.greedy, top)

        return [[supervised(one, next(scores)) for one in group] for group in groups]

    def score(self, questions: Sequence[GivenReplies], renderer: Renderer) -> Iterator[list[Reply]]:
        groups = [question.transcripts(renderer) for question in questions]
        for question, transcripts, scores in zip(questions, groups, self.scored(groups), strict=True):
            logprobs = [logprob for scored in scores for logprob in scored.logprobs]
            texts = question.texts(renderer, transcripts[-1], [(sum(x.logprobs), x.greedy) for x in scores])
            yield [Reply(*texts, len(logprobs), "given", fmean(logprobs))]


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
    shard: Shard


class Generation(ShardWork):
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

    def questions(self, store: Store, renderer: Renderer, context: int) -> list[StoredQuestion]:
        return self.shard.questions(store)

    def run(self, store: Store, tools: Generator) -> None:
        self.save(store, self.run_parts(store, tools, [(self, range(self.shard.size))]))

    @staticmethod
    def run_parts(store: Store, tools: Generator, parts: Sequence[tuple["Generation", range]]) -> list[pa.Table]:
        renderer = tools.load(parts[0][0].model)
        asked = []
        for work, numbers in parts:
            questions = work.questions(store, renderer, tools.engine.max_length)
            asked += [(work.shard.posed(questions[number]), work.shard) for number in numbers]
        written = tools.generate([(x, shard) for x, shard in asked if isinstance(x, ChatPrompt)], renderer)
        scored = tools.score([x for x, _ in asked if isinstance(x, GivenReplies)], renderer)
        samples = (next(written if isinstance(question, ChatPrompt) else scored) for question, _ in asked)
        return [replies_table(zip(numbers, samples, strict=False), tools.rounding_error) for _, numbers in parts]

    def save(self, store: Store, tables: Sequence[pa.Table]) -> None:
        store.write_table(self.name, pa.concat_tables(tables), digest=self.model.digest(store))


def replies_table(replies: Iterable[tuple[int, Sequence[Reply]]], rounding_error: float) -> pa.Table:
    """From each question's place in its shard, with its samples."""
    rows = [(number, sample, *x, rounding_error) for number, samples in replies for sample, x in enumerate(samples)]
    return pa.table(list(zip(*rows, strict=True)), SCHEMA)
