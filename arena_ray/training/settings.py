"""The settings of a training run. The defaults are the paper's."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from arena_ray.settings import Settings
from arena_ray.tasks.task import DataSettings


class Train(Settings):
    algorithm: ClassVar[str]

    lr: PositiveFloat | None = None
    """By default the paper's rate for the method and algorithm."""
    batch_size: PositiveInt = 256
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    """Counts when `steps` is not given."""
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: float = Field(0.1, ge=0, lt=1)
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.95, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.01
    max_grad_norm: PositiveFloat = 1.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the frozen weights and the arithmetic. What trains is always fp32."""

    eval_steps: tuple[PositiveInt, ...] = ()
    micro_batch_tokens: PositiveInt = 1024
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    checkpoint_every: PositiveInt = 50
    keep_checkpoints: PositiveInt = 1

    MECHANICS: ClassVar[tuple[str, ...]] = (
        "eval_steps",
        "micro_batch_tokens",
        "gradient_checkpointing",
        "checkpoint_every",
        "keep_checkpoints",
        "max_logprob_gap",
    )
    """They change how a run is carried out, not what it computes."""

    def content(self) -> dict[str, Any]:
        """What the run computes. Where `steps` is given, `epochs` has no say."""
        content = {name: value for name, value in super().content().items() if name not in self.MECHANICS}
        return content | ({"epochs": None} if self.steps else {})

    @property
    def is_quantised(self) -> bool:
        return getattr(self, "quantize", "none") != "none"

    def with_smaller_passes(self) -> Self:
        """The same run in less memory: passes of half as many tokens, and every layer recomputed."""
        tokens = max(1, self.micro_batch_tokens // 2)
        return self.model_copy(update={"micro_batch_tokens": tokens, "gradient_checkpointing": True})

    def total_steps(self, rows: int) -> int:
        return self.steps or (self.epochs or 1) * (rows // self.batch_size)

    @property
    def updates_per_step(self) -> int:
        return 1

    def rate(self, step: int, total: int) -> float:
        """The rate of a step counted from 1. No step is spent at rate 0: cosine would reach it one step later."""
        assert self.lr is not None
        warmup = int(self.warmup * total)
        if step <= warmup:
            return self.lr * step / warmup
        progress = (step - 1 - warmup) / (total - warmup) if self.schedule == "cosine" else 0
        return self.lr * (1 + math.cos(math.pi * progress)) / 2


class Anchor(Settings):
    """A second term of the SFT loss, which holds the model to what the base does on general text."""

    kind: Literal["kl", "replay"] = "kl"
    """`kl` matches the base's next-token distribution. `replay` trains on the text itself."""
    weight: NonNegativeFloat = 1.0
    rows: PositiveInt | None = None
    """Added to each batch; by default an eighth of it."""
    data: DataSettings | None = None
    """Prompts or conversations. By default the base writes its own."""


class Sft(Train):
    algorithm = "sft"

    epochs: PositiveInt | None = 4
    max_length: PositiveInt = 8192
    anchor: Anchor | None = None
    quantize: Literal["none", "nf4"] = "none"
    """QLoRA: the frozen base is held in four bits while it trains. Its points are merged into the unquantised base."""
    loss: Literal["tokens", "pairs"] = "tokens"
    """The mean over the batch's tokens; or, as in the paper's release, the mean over pairs of rows of each pair's."""

    ADDED = ("anchor", "quantize", "loss")

    @property
    def anchor_rows(self) -> int:
        return self.anchor.rows or math.ceil(self.batch_size / 8) if self.anchor else 0

    def content(self) -> dict[str, Any]:
        """An anchor's data counts by its content, which is in the name of its lessons."""
        if self.anchor is None:
            return super().content()
        anchor = {"kind": self.anchor.kind, "weight": float(self.anchor.weight), "rows": self.anchor_rows}
        return super().content() | {"anchor": anchor}


class Repair(Sft):
    """Further training of a checkpoint, towards its own replies on the task and the base's on general text."""

    algorithm = "repair"

    steps: PositiveInt | None = 48
    batch_size: PositiveInt = 8
    anchor: Anchor | None = Anchor(weight=0.2, rows=2)
    prompts: DataSettings | None = None
    """The task's. By default those of the sweep's `data`, or else of its targets."""

    def content(self) -> dict[str, Any]:
        return {name: value for name, value in super().content().items() if name != "prompts"} | {"repair": True}


class Grpo(Train):
    """`batch_size` counts prompts."""

    algorithm = "grpo"

    steps: PositiveInt | None = 200
    schedule: Literal["cosine", "constant"] = "constant"
    warmup: float = Field(0.0, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    checkpoint_every: PositiveInt = 10

    group_size: int = Field(8, ge=2)
    mini_batch_size: PositiveInt = 64
    max_prompt_tokens: PositiveInt = 1024
    max_response_tokens: PositiveInt = 8192
    temperature: PositiveFloat = 1.0
    clip: PositiveFloat = 0.2
    dual_clip: float = Field(3.0, gt=1)
    kl: NonNegativeFloat = 0.0
    importance_cap: PositiveFloat = 2.0
    max_logprob_gap: PositiveFloat = 0.1
    reward: str | None = None
    """A grader's name or `module:function`; by default the training set's grader."""
    start: str | None = None
    """`sft` for this sweep's own SFT run of the method, or a checkpoint of the same method."""

    @property
    def updates_per_step(self) -> int:
        return math.ceil(self.batch_size / self.mini_batch_size)


ALGORITHMS: dict[str, type[Train]] = {kind.algorithm: kind for kind in (Sft, Grpo)}
