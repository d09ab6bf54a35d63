"""Whether a sweep's trials and engines fit the GPU, and which settings would make them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch

from arena_ray.config.cell import Cell
from arena_ray.config.schema import Sweep
from arena_ray.engines.memory import least_card
from arena_ray.errors import InputError
from arena_ray.hardware import GIB
from arena_ray.methods import METHODS, Method
from arena_ray.models.layout import ModelLayout
from arena_ray.planning import judges
from arena_ray.planning.finder import Finder
from arena_ray.training import memory
from arena_ray.training.settings import Train
from arena_ray.work.train import count_trainable

LONG_ROW_TOKENS = 8192
SHORT_CONTEXTS = 4096, 8192
OTHER_CARDS = "For another machine's GPUs, set resources.gpu_memory"


def engine_bytes(layout: ModelLayout, sweep: Sweep, context: int, trainer_bytes: int = 0) -> int:
    """Returns the smallest card that holds one of the sweep's engines."""
    width = getattr(torch, sweep.engine_dtype).itemsize
    return least_card(
        layout, width, min(context, layout.context or context), trainer_bytes, sweep.resources.engine_gpus
    )


def engine_widths(layout: ModelLayout) -> list[int]:
    """Returns the numbers of GPUs among which vLLM can split the model's attention heads."""
    heads = layout.config.get("text_config", layout.config).get("num_attention_heads", 1)
    return [gpus for gpus in (2, 4, 8) if heads % gpus == 0]


@dataclass(frozen=True)
class Load:
    """What a trial puts on each of its GPUs."""

    layout: ModelLayout
    method: Method
    train: Train
    sweep: Sweep
    judge_bytes: int = 0
    """The weights of a judge that gives its rewards."""

    @classmethod
    def of(cls, finder: Finder, cell: Cell) -> "Load":
        judge_bytes = 0
        judge = finder.sweep.judge
        if judge and not judge.url and cell.train.sample_tokens:
            judge_bytes = finder.layout(judge.model).parameters * getattr(torch, finder.sweep.engine_dtype).itemsize
        return cls(finder.layout(cell.subject.model), cell.method, cell.train, finder.sweep, judge_bytes)

    def _footprint(self, row_tokens: int = 0) -> memory.Footprint:
        resources = self.sweep.resources
        tokens = max(self.train.pass_tokens(auto=min(memory.PASS_TOKENS)), row_tokens)
        trainable = count_trainable(self.method, self.layout)
        zero = self.method.zero_stage(resources.zero)
        return memory.footprint(self.layout, self.method, self.train, trainable, tokens, zero, resources.most_workers)

    @property
    def beside_the_engine(self) -> int:
        """What stays on the GPU while the engine samples for the run. A run that samples nothing is never there."""
        if not self.train.sample_tokens or self.sweep.resources.samples_apart:
            return 0
        return self._footprint().state + self.judge_bytes

    @property
    def for_the_engine(self) -> int:
        context = self.sweep.eval.max_length
        if self.train.sample_tokens:
            context = max(context, self.train.row_limit + self.train.sample_tokens)
        return engine_bytes(self.layout, self.sweep, context, self.beside_the_engine)

    def least(self, row_tokens: int = 0) -> int:
        """Returns the bytes for a step on rows so long, with every layer recomputed, and for an engine."""
        needs = self._footprint(row_tokens)
        if not self.sweep.resources.gpu:
            return needs.least - needs.logits
        return max(needs.least + memory.SLACK_BYTES + self.judge_bytes, self.for_the_engine)

    @property
    def on_long_rows(self) -> int:
        return self.least(min(self.train.row_limit, LONG_ROW_TOKENS) + self.train.sample_tokens)

    @property
    def can_quantise(self) -> bool:
        """The setting is the whole sweep's, so each of its methods must take it."""
        methods = (METHODS.get(str(method.get("name"))) for method in self.sweep.methods)
        return "quantize" in type(self.train).model_fields and all(kind and kind.quantizes for kind in methods)

    def remedy(self, card: int) -> str:
        """Returns advice: the fewest settings with which it fits."""
        remedies = list(self._remedies())
        for size in range(1, len(remedies) + 1):
            for chosen in combinations(remedies, size):
                settings = {key: value for remedy in chosen for key, value in remedy.items()}
                if self.with_settings(settings).least() > card:
                    continue
                flags = " ".join(f"--set {key}={value}" for key, value in settings.items())
                if workers := settings.get("resources.workers"):
                    return f"{flags} would fit on {workers} GPUs; with fewer, take an adapter such as lora"
                if settings.keys() & {"resources.rollout_engines", "resources.engine_gpus"}:
                    return f"{flags} would fit on several GPUs; with one, take a smaller model"
                if "train.quantize" in settings:
                    return f"{flags} would fit, as QLoRA"
                return f"{flags} would fit"
        if self.method.zero_stage(3):
            return "take a smaller model or an adapter such as lora"
        return "take a smaller model"

    def _remedies(self) -> Iterator[dict[str, Any]]:
        """The mildest first."""
        yield {"train.micro_batch_tokens": "auto"}
        yield {"train.dtype": "bfloat16", "engine_dtype": "bfloat16"}
        yield from ({"eval.max_length": context} for context in reversed(SHORT_CONTEXTS))
        if self.can_quantise:
            yield {"train.quantize": "nf4"}
        if self.train.sample_tokens:
            yield {"resources.rollout_engines": 1}
        if self.sweep.engine == "vllm":
            yield from ({"resources.engine_gpus": gpus} for gpus in engine_widths(self.layout))
        if self.method.zero_stage(3):
            yield from ({"resources.zero": 3, "resources.workers": workers} for workers in (2, 4, 8, 16))

    def with_settings(self, settings: dict[str, Any]) -> "Load":
        """`settings` have the names that `--set` takes."""

        def under(prefix: str) -> dict[str, Any]:
            return {key.rpartition(".")[2]: x for key, x in settings.items() if key.rpartition(".")[0] == prefix}

        sections = {name: getattr(self.sweep, name).model_copy(update=under(name)) for name in ("resources", "eval")}
        sweep = self.sweep.model_copy(update=under("") | sections)
        return Load(self.layout, self.method, self.train.model_copy(update=under("train")), sweep, self.judge_bytes)


def require_fit(finder: Finder, cells: Sequence[Cell]) -> None:
    """Refuses a sweep that cannot fit the GPU, even on the shortest rows."""
    sweep, card = finder.sweep, finder.config.card
    if sweep.resources.engine_gpus > 1 and sweep.engine != "vllm":
        raise InputError("resources.engine_gpus: only vLLM can span several GPUs, so set `engine: vllm`")
    if not sweep.resources.gpu or card is None:
        return

    def refusal(what: str, needed: int, advice: str) -> InputError:
        sizes = f"needs {needed / GIB:.1f} GiB on each GPU, and a GPU has {card.memory / GIB:.1f}"
        return InputError(f"{what} {sizes}: {advice}. {OTHER_CARDS}")

    for cell in cells:
        load = Load.of(finder, cell)
        if load.least() > card.memory:
            raise refusal(f"{cell.label} on {cell.subject.model}", load.least(), load.remedy(card.memory))
    contexts = dict.fromkeys(finder.external_bases(), sweep.eval.max_length)
    if sweep.judge and not sweep.judge.url:
        contexts[sweep.judge.model] = judges.CONTEXT
    for model, context in contexts.items():
        needed = engine_bytes(finder.layout(model), sweep, context)
        if needed > card.memory:
            raise refusal(f"an engine for {model}", needed, "take a smaller model, or set resources.engine_gpus")
