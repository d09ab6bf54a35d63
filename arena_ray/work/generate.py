"""Generation: a point's replies to a shard, or the likelihood of the replies that it gives."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from actors.engine import Request, Scored
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import as_data
from arena_ray.models.raw_text import RawText
from arena_ray.models.weights import Weights
from arena_ray.store.files import Store
from arena_ray.store.keys import seed_of
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.shard import Question, Shard
from arena_ray.work.train import Training
from arena_ray.work.work import Division, PointWork

RAW_TOKENS = 64
"""What a harness's question counts as in a parcel. It may write nothing, but its options have to be read."""


class Asked(NamedTuple):
    shard: Shard
    number: int
    """The question's place in the shard."""
    question: Question


class Reply(NamedTuple):
    question: int
    sample: int
    prompt: str
    response: str
    tokens: int
    stop_reason: str
    mean_logprob: float


_TYPES = pa.int32(), pa.int32(), pa.string(), pa.string(), pa.int32(), pa.string(), pa.float64()
SCHEMA = pa.schema([*zip(Reply._fields, _TYPES, strict=True), ("rounding_error", pa.float64())])


class Generator:
    """An engine that becomes one point after another."""

    def __init__(self, spec: EngineSpec) -> None:
        self.engine, self.base = spec.start(), Weights.of_model(spec.base.folder())
        self.rounding_error, self._is_checked = 0.0, False
        self._renderers: dict[str, Renderer] = {}

    def become(self, model: PointModel) -> Renderer:
        if self.engine.version != model.key:
            base = model.starts_from(self.base)
            if not self._is_checked:
                model.engine.require_faithful(self.engine, base)
                self._is_checked = True
            self.rounding_error = model.load_into(self.engine, base, model.updates(base)).rounding_error
        if model.chat.key not in self._renderers:
            self._renderers[model.chat.key] = Renderer(model.chat)
        return self._renderers[model.chat.key]

    def generate(self, asked: Sequence[Asked], renderer: Renderer) -> list[Reply]:
        """In one batch. A reply's seed follows from its question, so it does not depend on what is asked beside it."""
        places, requests = [], []
        for shard, number, question in asked:
            prompt = renderer.prompt(question.messages, shard.bare_for_base)
            for sample in range(shard.samples):
                seed = seed_of("evaluation", shard.seed, as_data(question.messages), sample)
                requests.append(Request(prompt, shard.max_tokens, renderer.stop, shard.temperature, seed))
                places.append((number, sample))
        replies = []
        for place, request, completion in zip(places, requests, self.engine.generate(requests), strict=True):
            texts = renderer.decode(request.prompt), renderer.reply(request.prompt, completion.tokens)
            stop_reason = "length" if completion.truncated else "stop"
            replies.append(Reply(*place, *texts, len(completion.tokens), stop_reason, fmean(completion.logprobs)))
        return replies

    def as_table(self, replies: Iterable[Reply]) -> pa.Table:
        return pa.Table.from_pylist([x._asdict() | {"rounding_error": self.rounding_error} for x in replies], SCHEMA)

    def scored(self, groups: Sequence[Sequence[Transcript]], top_k: int = 0) -> list[list[Scored]]:
        """The supervised tokens of each question's transcripts."""
        flat = [transcript for group in groups for transcript in group]
        scores = iter(self.engine.score([one.tokens for one in flat], [one.spans[0][0] for one in flat], top_k))

        def supervised(one: Transcript, scored: Scored) -> Scored:
            places = [position - one.spans[0][0] for position in one.supervised]
            top = scored.top and (scored.top[0][places], scored.top[1][places])
            return Scored([scored.logprobs[place] for place in places], scored.greedy, top)

        return [[supervised(one, next(scores)) for one in group] for group in groups]

    def score(self, questions: Sequence[Question], renderer: Renderer) -> Iterator[Reply]:
        chats = [renderer.transcripts(question.messages) for question in questions]
        for number, (chat, scores) in enumerate(zip(chats, self.scored(chats), strict=True)):
            logprobs = [logprob for scored in scores for logprob in scored.logprobs]
            tokens, start = chat[-1].tokens, chat[-1].spans[-1][0]
            texts = renderer.decode(tokens[:start]), renderer.decode(tokens[start:])
            yield Reply(number, 0, *texts, len(logprobs), "given", fmean(logprobs))

    def continue_raw(self, asked: Sequence[Asked], text: RawText) -> list[Reply]:
        """A harness's questions: each has continuations to score, or is written on until some text."""
        messages, replies = [one.question.messages[0] for one in asked], {}
        given = [place for place, message in enumerate(messages) if "continuations" in message.fields()]
        for place, scores in zip(given, self.scored([text.continuations(messages[x]) for x in given]), strict=True):
            response = json.dumps([(sum(scored.logprobs), scored.greedy) for scored in scores])
            logprobs = [logprob for scored in scores for logprob in scored.logprobs]
            replies[place] = response, len(logprobs), "given", fmean(logprobs)
        written = [place for place in range(len(asked)) if place not in replies]
        requests = [
            Request(text.prompt(messages[x].content), asked[x].shard.max_tokens, text.stop(messages[x]))
            for x in written
        ]
        for place, completion in zip(written, self.engine.generate(requests), strict=True):
            response, was_cut = text.reply(messages[place], completion.tokens)
            stop_reason = "length" if completion.truncated and not was_cut else "stop"
            replies[place] = response, len(completion.tokens), stop_reason, fmean(completion.logprobs)
        return [Reply(one.number, 0, messages[place].content, *replies[place]) for place, one in enumerate(asked)]


@dataclass(frozen=True)
class EngineWork(PointWork[Generator]):
    """What an engine does as one point."""

    model: PointModel

    @property
    def point(self) -> str:
        return self.model.key

    @property
    def needs(self) -> tuple[Training, ...]:
        return self.model.made_by

    @property
    def batch(self) -> EngineSpec:
        return self.model.engine

    def is_done(self, store: Store) -> bool:
        return store.has_table(self.name, self.model.stamp(store))

    @contextmanager
    def tools(self, store: Store) -> Iterator[Generator]:
        yield Generator(self.model.engine)


@dataclass(frozen=True)
class ShardWork(EngineWork):
    shard: Shard


class Generation(ShardWork):
    @property
    def name(self) -> str:
        return f"generations/{self.model.key}/{self.shard.prompts_key}.parquet"

    @property
    def division(self) -> Division | None:
        """The transformers engine pads a batch to its longest sequence, so there only like benchmarks are joined."""
        shard = self.shard
        if not (shard.is_raw or shard.grader):
            return None
        joins = shard.is_raw, self.model.engine.kind == "vllm" or shard.max_tokens
        return Division(shard.size, shard.samples * max(shard.max_tokens, RAW_TOKENS * shard.is_raw), joins)

    def run(self, store: Store, tools: Generator) -> None:
        if self.division:
            tables = self.run_parts(store, tools, [(self, range(self.shard.size))])
        else:
            tables = [tools.as_table(tools.score(self.shard.questions(store), tools.become(self.model)))]
        self.save(store, tables)

    @staticmethod
    def run_parts(store: Store, tools: Generator, parts: Sequence[tuple["Generation", range]]) -> list[pa.Table]:
        asked, first = [], parts[0][0]
        for work, numbers in parts:
            questions = work.shard.questions(store)
            asked += [Asked(work.shard, number, questions[number]) for number in numbers]
        renderer = tools.become(first.model)
        is_raw = first.shard.is_raw
        replies = iter(tools.continue_raw(asked, RawText(renderer)) if is_raw else tools.generate(asked, renderer))
        return [tools.as_table(islice(replies, len(numbers) * work.shard.samples)) for work, numbers in parts]

    def save(self, store: Store, tables: Sequence[pa.Table]) -> None:
        store.write_table(self.name, pa.concat_tables(tables), stamp=self.model.stamp(store))
