"""An engine that serves units, and stores what it generates."""

from statistics import fmean
from typing import Any

import pyarrow as pa

from actors.engine import Engine, EngineSetup, Request
from actors.transformers_engine import TransformersEngine
from actors.vllm_engine import VllmEngine
from arena_ray.evaluation.units import EngineSpec, Point, Shard, generations_name
from arena_ray.models.chat import Renderer
from arena_ray.store.files import Store
from arena_ray.store.keys import seed_of

ENGINES = {"transformers": TransformersEngine, "vllm": VllmEngine}
SCHEMA = pa.schema(
    [
        ("question", pa.int32()),
        ("sample", pa.int32()),
        ("prompt", pa.string()),
        ("response", pa.string()),
        ("tokens", pa.int32()),
        ("stop_reason", pa.string()),
        ("mean_logprob", pa.float64()),
        ("rounding_error", pa.float64()),
    ]
)


def engine_for(spec: EngineSpec, shares_gpu: bool = False) -> Engine:
    config = {"tie_word_embeddings": spec.tied}
    setup = EngineSetup(str(spec.base.folder()), spec.dtype, spec.max_length, config, shares_gpu)
    return ENGINES[spec.kind](setup)


class Generator:
    def __init__(self, store: Store, spec: EngineSpec) -> None:
        self._store, self._spec = store, spec
        self._renderers: dict[str, Renderer] = {}
        self._rounding_error = 0.0

    def start(self) -> None:
        self._store.require_visible()
        self._engine = engine_for(self._spec)

    def serve(self, point: Point, shard: Shard) -> None:
        if self._engine.version != point.key:
            merge = point.merge(self._engine.dtype, self._engine.device)
            self._engine.load(merge, point.key)
            self._rounding_error = merge.rounding_error
        if point.chat.key not in self._renderers:
            self._renderers[point.chat.key] = Renderer(point.chat)
        rows = (self._generate if shard.grader else self._score)(shard, self._renderers[point.chat.key])
        table = pa.Table.from_pylist([row | {"rounding_error": self._rounding_error} for row in rows], SCHEMA)
        self._store.write_table(generations_name(point, shard), table)

    def _generate(self, shard: Shard, renderer: Renderer) -> list[dict[str, Any]]:
        requests, rows = [], []
        for number, question in enumerate(shard.questions):
            prompt = renderer.prompt(question.messages, shard.bare_for_base)
            for sample in range(shard.samples):
                seed = seed_of("evaluation", shard.seed, question.messages, sample)
                requests.append(Request(prompt, shard.max_tokens, renderer.stop, shard.temperature, seed))
                rows.append({"question": number, "sample": sample, "prompt": renderer.decode(prompt)})
        return [
            row
            | {
                "response": renderer.reply(request.prompt, completion.tokens),
                "tokens": len(completion.tokens),
                "stop_reason": "length" if completion.truncated else "stop",
                "mean_logprob": fmean(completion.logprobs),
            }
            for row, request, completion in zip(rows, requests, self._engine.generate(requests), strict=True)
        ]

    def _score(self, shard: Shard, renderer: Renderer) -> list[dict[str, Any]]:
        chats = [renderer.transcripts(question.messages) for question in shard.questions]
        scores = iter(self._engine.score([transcript.tokens for chat in chats for transcript in chat]))
        rows = []
        for number, chat in enumerate(chats):
            logprobs = [x[position - 1] for one, x in zip(chat, scores, strict=False) for position in one.supervised]
            tokens, start = chat[-1].tokens, chat[-1].spans[-1][0]
            texts = {"prompt": renderer.decode(tokens[:start]), "response": renderer.decode(tokens[start:])}
            figures = {"tokens": len(logprobs), "mean_logprob": fmean(logprobs)}
            rows.append({"question": number, "sample": 0, "stop_reason": "given", **texts, **figures})
        return rows
