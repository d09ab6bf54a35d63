"""Probing: a point's KL from the base, and how far it moves the activations."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import zip_longest

from arena_ray.analysis.probe import ByPrompt, Probe, ProbeMeasures
from arena_ray.engines.engine import Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.layout import ModelLayout
from arena_ray.models.message import CHARACTERS_A_TOKEN, Message, as_data
from arena_ray.models.weights import Weights
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.task import Benchmark
from arena_ray.updates import Dense
from arena_ray.updates.merge import Merge
from arena_ray.work.cost import Cost
from arena_ray.work.point_model import PointModel
from arena_ray.work.train import Training
from arena_ray.work.work import Work

RECIPE = 1
SHORT_PROMPT_CHARACTERS = 1500
PROBED_LAYERS = 4

Prompt = tuple[Message, ...]


@dataclass(frozen=True)
class ProbeSet:
    """The prompts and the modules that every point of an arena is probed on."""

    prompts: dict[str, list[Prompt]]
    """For `target` and for `general`."""
    tokens: int
    modules: list[str]

    @cached_property
    def key(self) -> str:
        prompts = {role: list(map(as_data, chats)) for role, chats in self.prompts.items()}
        return key_of(RECIPE, prompts, self.tokens, self.modules)


def probe_prompts(benchmarks: Sequence[Benchmark], count: int) -> list[Prompt]:
    """From each benchmark in turn, passing over long prompts while there are short ones."""
    turns = zip_longest(*(map(benchmark.posed, benchmark.questions[:count]) for benchmark in benchmarks))
    prompts = [question.as_prompt() for turn in turns for question in turn if question]
    return sorted(prompts, key=lambda x: max(SHORT_PROMPT_CHARACTERS, sum(len(m.content) for m in x)))[:count]


def probed_modules(layout: ModelLayout, layers: Sequence[int] | None, kinds: Sequence[str] | None) -> list[str]:
    """Unless others are named: the module that ends a layer, in a few layers spread over the depth."""
    spread = [(2 * i + 1) * layout.layers // (2 * PROBED_LAYERS) for i in range(PROBED_LAYERS)]
    return layout.select(layers or spread, kinds or [layout.closing.kind])


def _name(point_key: str, probe_key: str) -> str:
    return f"probes/{point_key}/{probe_key}.json"


@dataclass(frozen=True)
class Probed:
    """By role."""

    measures: dict[str, ProbeMeasures]
    by_prompt: dict[str, ByPrompt]


def read_probe(store: Store, point_key: str, probe_key: str | None, digest: str | None) -> Probed:
    """Empty if the point was not probed."""
    stored = store.read_json(_name(point_key, probe_key)) if probe_key else None
    if stored is None or digest not in (None, stored.get("stamp", "")):
        return Probed({}, {})
    measures = stored["measures"]
    roles = [name.removeprefix("kl_") for name in measures if name.startswith("kl_")]
    return Probed(
        {role: ProbeMeasures(*(measures[f"{x.name}_{role}"] for x in fields(ProbeMeasures))) for role in roles},
        {role: ByPrompt(**values) for role, values in stored.get("by_prompt", {}).items()},
    )


@dataclass(frozen=True)
class ProbeTools:
    """An engine, and the base's own pass over each role's prompts."""

    engine: TransformersEngine
    base: Weights
    by_role: dict[str, Probe]


@dataclass(frozen=True)
class Probing(Work[ProbeTools]):
    """Measures one point against the base, on a probe set."""

    model: PointModel
    probes: ProbeSet

    runs_on = "task"

    @property
    def name(self) -> str:
        return _name(self.model.key, self.probes.key)

    @property
    def needs(self) -> tuple[Training, ...]:
        return self.model.made_by

    @property
    def tools_key(self) -> Hashable:
        """The base's own pass costs as much as a point's. New tokens make a base of their own."""
        own_base = self.model.tuned[0].key if self.model.tuned and self.model.engine.vocabulary else None
        return self.model.engine, self.model.chat.key, self.probes.key, own_base

    @property
    def cost(self) -> Cost:
        texts = [turn.content for chats in self.probes.prompts.values() for chat in chats for turn in chat]
        read = sum(len(text) / CHARACTERS_A_TOKEN + self.probes.tokens for text in texts)
        return Cost.of_engine(self.model.engine.parameters, read, 0)

    def is_done(self, store: Store) -> bool:
        return bool(read_probe(store, self.model.key, self.probes.key, self.model.digest(store)).measures)

    @contextmanager
    def tools(self, store: Store) -> Iterator[ProbeTools]:
        """The text is each prompt with the start of the base's greedy reply."""
        spec = self.model.engine
        renderer = Renderer(self.model.chat)
        engine = replace(spec, kind="transformers", gpus=1).start()
        base = Weights.of_model(spec.base.folder())
        if spec.vocabulary:
            base = self.model.starts_from(base)
        assert isinstance(engine, TransformersEngine)
        self.model.load_into(engine, base, {})
        by_role = {}
        for role, chats in self.probes.prompts.items():
            requests = [Request(renderer.prompt(chat), self.probes.tokens, renderer.stop) for chat in chats]
            replies = zip(requests, engine.generate(requests), strict=True)
            texts = [Transcript.of_reply(request.prompt, reply.tokens) for request, reply in replies]
            by_role[role] = Probe(engine.model, texts, self.probes.modules)
        yield ProbeTools(engine, base, by_role)

    def run(self, store: Store, tools: ProbeTools) -> None:
        start = tools.base if self.model.engine.vocabulary else self.model.starts_from(tools.base)
        updates = self.model.updates(start)
        measures: dict[str, float] = {}
        by_prompt = {}
        self.model.load_into(tools.engine, start, updates)
        if start is not tools.base:  # drift is from the base, and so includes the earlier stages'
            names = [f"{module}.weight" for module in self.probes.modules]
            updates = {name: Dense.ending_at(Merge(start, {}).tensor(name, updates.get(name))) for name in names}
        for role, probe in tools.by_role.items():
            means, of_prompts = probe.measure(updates, tools.base)
            measures |= {f"{name}_{role}": value for name, value in vars(means).items()}
            by_prompt[role] = vars(of_prompts)
        digest = self.model.digest(store) or ""
        store.write_json(self.name, {"measures": measures, "by_prompt": by_prompt, "stamp": digest})
