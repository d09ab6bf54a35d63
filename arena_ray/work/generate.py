"""Generation: a point's replies to a shard, or the likelihood of the replies that it gives."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from actors.engine import Request, Scored
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import as_data
from arena_ray.models.raw_text import RawText, is_raw
from arena_ray.models.weights import Weights
from arena_ray.store.files import Store
from arena_ray.store.keys import seed_of
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.shard import Question, Shard
from arena_ray.work.train import Training
from arena_ray.work.work import Work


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

    def generate(self, shard: Shard, questions: Sequence[Question], renderer: Renderer) -> Iterator[Reply]:
        places, requests = [], []
        for number, question in enumerate(questions):
            prompt = renderer.prompt(question.messages, shard.bare_for_base)
            for sample in range(shard.samples):
                seed = seed_of("evaluation", shard.seed, as_data(question.messages), sample)
                requests.append(Request(prompt, shard.max_tokens, renderer.stop, shard.temperature, seed))
                places.append((number, sample))
        for place, request, completion in zip(places, requests, self.engine.generate(requests), strict=True):
            texts = renderer.decode(request.prompt), renderer.reply(request.prompt, completion.tokens)
            stop_reason = "length" if completion.truncated else "stop"
            yield Reply(*place, *texts, len(completion.tokens), stop_reason, fmean(completion.logprobs))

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

    def continue_raw(self, shard: Shard, questions: Sequence[Question], text: RawText) -> list[Reply]:
        """A harness's questions: each has continuations to score, or is written on until some text."""
        messages, replies = dict(enumerate(question.messages[0] for question in questions)), []
        given = {number: message for number, message in messages.items() if "continuations" in message.fields()}
        for number, scores in zip(given, self.scored(list(map(text.continuations, given.values()))), strict=True):
            response = json.dumps([(sum(scored.logprobs), scored.greedy) for scored in scores])
            logprobs = [logprob for scored in scores for logprob in scored.logprobs]
            replies.append(Reply(number, 0, given[number].content, response, len(logprobs), "given", fmean(logprobs)))
        written = {number: message for number, message in messages.items() if number not in given}
        requests = [Request(text.prompt(x.content), shard.max_tokens, text.stop(x)) for x in written.values()]
        for (number, message), completion in zip(written.items(), self.engine.generate(requests), strict=True):
            response, was_cut = text.reply(message, completion.tokens)
            stop_reason = "length" if completion.truncated and not was_cut else "stop"
            tokens, logprob = len(completion.tokens), fmean(completion.logprobs)
            replies.append(Reply(number, 0, message.content, response, tokens, stop_reason, logprob))
        return sorted(replies)


@dataclass(frozen=True)
class EngineWork(Work[Generator]):
    """What an engine does as one point."""

    model: PointModel

    runs_on = "engine"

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

    def run(self, store: Store, tools: Generator) -> None:
        renderer, questions = tools.become(self.model), self.shard.questions(store)
        replies: Iterable[Reply]
        if is_raw(questions[0].messages):
            replies = tools.continue_raw(self.shard, questions, RawText(renderer))
        elif self.shard.grader:
            replies = tools.generate(self.shard, questions, renderer)
        else:
            replies = tools.score(questions, renderer)
        rows = [reply._asdict() | {"rounding_error": tools.rounding_error} for reply in replies]
        store.write_table(self.name, pa.Table.from_pylist(rows, SCHEMA), stamp=self.model.stamp(store))
