"""Whether a trial fits the GPU, and which settings would make it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch

from arena_ray.config.cell import Cell
from arena_ray.config.schema import Resources, Sweep
from arena_ray.engines.memory import least_card
from arena_ray.errors import InputError
from arena_ray.methods import METHODS, Method
from arena_ray.models.layout import ModelLayout
from arena_ray.planning.finder import Finder
from arena_ray.training import memory
from arena_ray.training.settings import Train
from arena_ray.work.train import count_trainable

H100_BYTES = 79 * 2**30
LONG_ROW_TOKENS = 8192


def card_bytes(resources: Resources) -> int | None:
    """None on a machine with no GPU, such as a cluster's head."""
    if resources.gpu_memory:
        return int(resources.gpu_memory * 2**30)
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return min((torch.cuda.get_device_properties(card).total_memory for card in cards), default=None)


@dataclass(frozen=True)
class Load:
    """What a trial puts on each of its GPUs."""

    layout: ModelLayout
    method: Method
    train: Train
    sweep: Sweep

    def least(self, row_tokens: int = 0) -> int:
        """The bytes for a step on rows so long, with every layer recomputed, and for an engine."""
        resources, width = self.sweep.resources, getattr(torch, self.sweep.engine_dtype).itemsize
        workers = resources.workers if isinstance(resources.workers, int) else resources.workers[1]
        count = count_trainable(self.method, self.layout)
        zero = self.method.zero_stage(resources.zero)
        tokens = max(self.train.micro_batch_tokens, row_tokens)
        needs = memory.footprint(self.layout, self.method, self.train, count, tokens, zero, workers)
        if not resources.gpu:
            return needs.least - needs.logits
        beside_the_engine = needs.state if self.train.sample_tokens else 0
        return max(needs.least + memory.SLACK_BYTES, least_card(self.layout, width, beside_the_engine))

    @property
    def on_long_rows(self) -> int:
        return self.least(min(self.train.row_limit, LONG_ROW_TOKENS) + self.train.sample_tokens)

    def remedy(self, card: int) -> str:
        """The fewest settings with which it fits."""
        for size in range(1, len(remedies := list(self._remedies())) + 1):
            for chosen in combinations(remedies, size):
                settings = {key: value for remedy in chosen for key, value in remedy.items()}
                if self._with(settings).least() <= card:
                    flags = " ".join(f"--set {key}={value}" for key, value in settings.items())
                    if workers := settings.get("resources.workers"):
                        return f"{flags} would fit on {workers} GPUs; with fewer, take an adapter such as lora"
                    return f"{flags} would fit" + ", as QLoRA" * ("train.quantize" in settings)
        return "take a smaller model" + " or an adapter such as lora" * bool(self.method.zero_stage(3))

    def _remedies(self) -> Iterator[dict[str, Any]]:
        """The mildest first."""
        yield {"train.micro_batch_tokens": 1024}
        yield {"train.dtype": "bfloat16", "engine_dtype": "bfloat16"}
        methods = (METHODS.get(str(method.get("name"))) for method in self.sweep.methods)
        if "quantize" in type(self.train).model_fields and all(kind and kind.quantizes for kind in methods):
            yield {"train.quantize": "nf4"}
        if self.method.zero_stage(3):
            yield from ({"resources.zero": 3, "resources.workers": workers} for workers in (2, 4, 8, 16))

    def _with(self, settings: dict[str, Any]) -> "Load":
        def under(prefix: str) -> dict[str, Any]:
            return {key.rpartition(".")[2]: x for key, x in settings.items() if key.rpartition(".")[0] == prefix}

        resources = self.sweep.resources.model_copy(update=under("resources"))
        sweep = self.sweep.model_copy(update=under("") | {"resources": resources})
        return Load(self.layout, self.method, self.train.model_copy(update=under("train")), sweep)


def require_fit(finder: Finder, cells: Sequence[Cell]) -> None:
    """Even on the shortest rows."""
    sweep = finder.sweep
    if not sweep.resources.gpu or (card := card_bytes(sweep.resources)) is None:
        return
    for cell in cells:
        load = Load(finder.layout(model := cell.subject.model), cell.method, cell.train, sweep)
        if (needed := load.least()) > card:
            raise InputError(
                f"{cell.label} on {model} needs {needed / 2**30:.1f} GiB on each GPU, and a GPU has "
                f"{card / 2**30:.1f}: {load.remedy(card)}. For another machine's GPUs, set resources.gpu_memory"
            )
