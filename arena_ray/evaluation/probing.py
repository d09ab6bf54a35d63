"""KL from the base, and the activation measures, for points that share a base."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from actors.engine import Request
from actors.transformers_engine import TransformersEngine
from arena_ray.analysis.probe import Probe
from arena_ray.evaluation.generation import engine_for
from arena_ray.evaluation.units import Point
from arena_ray.models.chat import Message, Renderer, Transcript
from arena_ray.models.weights import Weights
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.task import Benchmark
from arena_ray.updates.merge import Merge

RECIPE = 1
SHORT_PROMPT_CHARACTERS = 1500

Prompt = tuple[Message, ...]


@dataclass(frozen=True)
class ProbeSet:
    prompts: dict[str, list[Prompt]]
    """For `target` and for `general`."""
    tokens: int
    modules: list[str]

    @cached_property
    def key(self) -> str:
        return key_of(RECIPE, self.prompts, self.tokens, self.modules)


def probe_name(point_key: str, probe_key: str) -> str:
    return f"probes/{point_key}/{probe_key}.json"


def probe_prompts(benchmarks: Sequence[Benchmark], count: int) -> list[Prompt]:
    """From each benchmark in turn, passing over long prompts while there are short ones."""
    turns = zip_longest(*(benchmark.questions[:count] for benchmark in benchmarks))
    chats = [question.messages for turn in turns for question in turn if question]
    prompts = [chat[: max(i for i, message in enumerate(chat) if message.role == "user") + 1] for chat in chats]
    return sorted(prompts, key=lambda x: max(SHORT_PROMPT_CHARACTERS, sum(len(m.content) for m in x)))[:count]


def probe_points(store: Store, probes: ProbeSet, points: Sequence[Point]) -> None:
    """The text is each prompt with the start of the base's greedy reply."""
    spec, renderer = points[0].engine, Renderer(points[0].chat)
    engine = engine_for(replace(spec, kind="transformers"))
    assert isinstance(engine, TransformersEngine)
    base = Weights.of_model(spec.base.folder())
    engine.load(Merge(base, {}, engine.dtype, engine.device, untie=not spec.tied), "base")
    ready = {}
    for role, chats in probes.prompts.items():
        prompts = [renderer.prompt(chat) for chat in chats]
        replies = engine.generate([Request(prompt, probes.tokens, renderer.stop) for prompt in prompts])
        texts = [
            Transcript(p + r.tokens, ((len(p), len(p + r.tokens)),)) for p, r in zip(prompts, replies, strict=True)
        ]
        ready[role] = Probe(engine.model, texts, probes.modules)
    for point in points:
        updates = point.variant.apply(point.checkpoint.updates(), base) if point.checkpoint and point.variant else {}
        engine.load(Merge(base, updates, engine.dtype, engine.device, untie=not spec.tied), point.key)
        measures = {f"{k}_{role}": v for role, probe in ready.items() for k, v in probe.measure(updates, base).items()}
        store.write_json(probe_name(point.key, probes.key), {"measures": measures})
