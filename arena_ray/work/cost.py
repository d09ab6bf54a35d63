"""What a piece of work costs, and how fast one slot gets through it."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from arena_ray.config.loading import Config
from arena_ray.config.schema import Sweep
from arena_ray.hardware import H100, Card
from arena_ray.models.kernels import product_rate
from arena_ray.models.message import CHARACTERS_A_TOKEN
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of

REPLY_SHARE = 0.5
"""Of its token limit, what a reply is assumed to take."""
CPU_SHARES = {"float32": (0.45, 0.3), "bfloat16": (0.36, 0.2)}
"""Of a processor's rate on one large product in the trainer's dtype, what training and decoding reach."""
PRODUCT_SHARE = 0.67
"""Of a GPU's peak, what a step's large products are assumed to reach."""
VALUES_A_FLOP = 0.0027
"""How many values the rest of an eager step moves, for each operation of those products."""
SEQUENCES_A_READ = {"vllm": 18, "transformers": 6}
"""How many sequences share one read of the weights in decoding, on average over a batch and its tail."""
GPU_STEP_SECONDS, GPU_RUN_SECONDS = 0.15, 10.0
"""What launching a step's kernels and loading a run's base are assumed to take, however few the tokens."""


@dataclass(frozen=True)
class Cost:
    """The tokens, arithmetic, disk and calls of a judge that some work takes."""

    train_tokens: float = 0
    generated_tokens: float = 0
    disk_bytes: float = 0
    pass_flops: float = 0
    """Of passes over whole texts, as in training or reading prompts."""
    decoding_flops: float = 0
    judge_calls: float = 0
    judge_tokens: float = 0
    runs: float = 0
    steps: float = 0

    @classmethod
    def of_engine(cls, parameters: int, read: float, generated: float) -> Self:
        return cls(0, generated, generated * CHARACTERS_A_TOKEN, 2 * parameters * read, 2 * parameters * generated)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> "Cost":
        return Cost(*(factor * amount for amount in vars(self).values()))


@dataclass(frozen=True)
class Rates:
    """How fast one slot works. The first two are in FLOP a second."""

    training_flops: float
    generation_flops: float
    origin: str = "given"
    step_seconds: float = 0.0
    run_seconds: float = 0.0

    @classmethod
    def of_card(cls, card: Card, sweep: Sweep, train_dtype: str) -> Self:
        """Counts them from a card's peak rate and its memory's bandwidth."""
        train_width, engine_width = (getattr(torch, dtype).itemsize for dtype in (train_dtype, sweep.engine_dtype))
        in_products = 1 / (PRODUCT_SHARE * card.flops(train_dtype))
        in_memory = VALUES_A_FLOP * train_width / card.bandwidth
        generation = 2 * SEQUENCES_A_READ[sweep.engine] * card.bandwidth / engine_width
        generation = min(generation, PRODUCT_SHARE * card.flops(sweep.engine_dtype))
        figures = (
            f"the figures of one {card.name}" if card.is_listed else f"an A10G's figures, as {card.name} is unknown"
        )
        origin = f"counted from {figures}, not measured; `arena-ray doctor` measures them"
        return cls(1 / (in_products + in_memory), generation, origin, GPU_STEP_SECONDS, GPU_RUN_SECONDS)

    def save(self, store: Store, config: Config, train_dtype: str) -> None:
        measured = {name: getattr(self, name) for name in ("training_flops", "generation_flops", "origin")}
        store.write_json(_name(config, train_dtype), {"rates": measured})

    @classmethod
    def load(cls, store: Store, config: Config, train_dtype: str) -> Self:
        """Those that `arena-ray doctor` stored. Else a GPU's are counted, and a processor's are timed here."""
        measured = (store.read_json(_name(config, train_dtype)) or {}).get("rates", {})
        if config.sweep.resources.gpu:
            return replace(cls.of_card(config.card or H100, config.sweep, train_dtype), **measured)
        if measured:
            return cls(**measured)
        training, generation = (share * product_rate(train_dtype) for share in CPU_SHARES[train_dtype])
        return cls(training, generation, "from a matrix product that was timed on this machine")

    def seconds(self, cost: Cost) -> float:
        arithmetic = cost.pass_flops / self.training_flops + cost.decoding_flops / self.generation_flops
        return arithmetic + cost.steps * self.step_seconds + cost.runs * self.run_seconds

    def __str__(self) -> str:
        training, generation = self.training_flops / 1e12, self.generation_flops / 1e12
        return f"a model trains at {training:.3g} TFLOP/s and generates at {generation:.3g} TFLOP/s: {self.origin}"


def _name(config: Config, train_dtype: str) -> str:
    sweep = config.sweep
    device = (config.card or H100).name if sweep.resources.gpu else False
    return f"doctor/rates-{key_of(device, train_dtype, sweep.engine, sweep.engine_dtype)}.json"
