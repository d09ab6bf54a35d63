"""Generation: a point's replies to a shard, or the likelihood of the replies that it gives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from actors.engine import Request
from arena_ray.models.chat import Renderer
from arena_ray.models.message import as_data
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
        self.engine, self._base = spec.start(), Weights.of_model(spec.base.folder())
        self.rounding_error = 0.0
        self._renderers: dict[str, Renderer] = {}

    def become(self, model: PointModel) -> Renderer:
        if self.engine.version != model.key:
            self.rounding_error = model.load_into(self.engine, self._base, model.updates(self._base)).rounding_error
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

    def score(self, questions: Sequence[Question], renderer: Renderer) -> Iterator[Reply]:
        chats = [renderer.transcripts(question.messages) for question in questions]
        scores = iter(self.engine.score([transcript.tokens for chat in chats for transcript in chat]))
        for number, chat in enumerate(chats):
            logprobs = []
            for transcript, of_tokens in zip(chat, scores, strict=False):
                logprobs += [of_tokens[position - 1] for position in transcript.supervised]
            tokens, start = chat[-1].tokens, chat[-1].spans[-1][0]
            texts = renderer.decode(tokens[:start]), renderer.decode(tokens[start:])
            yield Reply(number, 0, *texts, len(logprobs), "given", fmean(logprobs))


@dataclass(frozen=True)
class Generation(Work[Generator]):
    model: PointModel
    shard: Shard

    runs_on = "engine"

    @property
    def name(self) -> str:
        return f"generations/{self.model.key}/{self.shard.prompts_key}.parquet"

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

    def run(self, store: Store, tools: Generator) -> None:
        renderer, questions = tools.become(self.model), self.shard.questions(store)
        replies = (
            tools.generate(self.shard, questions, renderer) if self.shard.grader else tools.score(questions, renderer)
        )
        rows = [reply._asdict() | {"rounding_error": tools.rounding_error} for reply in replies]
        store.write_table(self.name, pa.Table.from_pylist(rows, SCHEMA), stamp=self.model.stamp(store))
