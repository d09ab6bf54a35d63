"""The settings of a training run. The defaults are the paper's."""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from arena_ray.settings import Settings
from arena_ray.tasks.graders.kinds import reward_name
from arena_ray.tasks.task import DataSettings, EnvironmentSettings

Schedule = Literal["cosine", "constant", "wsd"]
Warmup = Annotated[float, Field(ge=0, lt=1)] | PositiveInt

CPU_PASS_TOKENS = 1024
PILOT_SCHEDULE = {"schedule": "wsd", "warmup": 4}
"""Under it a run's first steps do not depend on its length, so a longer run goes on from a shorter one."""


class Use(NamedTuple):
    """How a run reads its training set."""

    is_rewarded: bool = False
    reward: str | None = None
    validation_rows: int = 0
    environment: EnvironmentSettings | None = None


class Anchor(Settings):
    """A second term of the loss, which holds the model to what the base does on general text."""

    kind: Literal["kl", "replay"] = "kl"
    """`kl` matches the base's next-token distribution. `replay` trains on the text itself."""
    weight: NonNegativeFloat = 1.0
    """Multiplies the anchor's mean loss per token, which is added to the task's. At 0 the run has no anchor."""
    rows: PositiveInt | None = None
    """How many rows of general text join each batch, beside the short ones of `lessons.near`. By default an eighth of
    `batch_size`."""
    data: DataSettings | None = None
    """Prompts or conversations. The base answers prompts that have no reply. By default it writes both."""

    def rows_beside(self, batch_size: int) -> int:
        return self.rows or math.ceil(batch_size / 8)


class Train(Settings):
    """What SFT and GRPO have in common."""

    algorithm: ClassVar[str]
    row_limit_name: ClassVar[str]
    """The setting that `row_limit` comes from, as a user writes it."""
    has_dropout: ClassVar[bool] = False
    """A run that starts from a sampler's or a teacher's probabilities must compute the same ones, and so has none."""

    lr: PositiveFloat | Literal["auto"] | None = None
    """AdamW's learning rate. In a sweep that names its `data` it is by default `auto`. Otherwise it is the
    paper's: 2e-4 for SFT and 1e-5 for GRPO; for full fine-tuning, 5e-5 and 1e-6."""
    batch_size: PositiveInt = 256
    """Rows in each step, or prompts for GRPO. An epoch's last partial batch is dropped."""
    steps: PositiveInt | Literal["auto"] | None = None
    """How many steps to train for. In a sweep that names its `data` it is by default `auto`."""
    epochs: PositiveInt | None = None
    """How many epochs to train for. If one file gives both, `steps` wins."""
    schedule: Schedule = "cosine"
    """How the learning rate changes after the warm-up. `wsd` holds it, and lowers it over the last fifth of the steps.
    With `steps: auto` or `halving`, that is the default."""
    warmup: Warmup = 0.1
    """The share of the steps over which the learning rate rises, or their number. With `steps: auto` or `halving`,
    4 by default."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's first beta."""
    beta2: float = Field(0.95, ge=0, lt=1)
    """AdamW's second beta."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of the frozen weights and of the arithmetic. It is by default `bfloat16` where the hardware has that.
    Trainable weights are always fp32."""
    anchor: Anchor | None = None
    """A second loss against forgetting: `none`, `kl`, `replay`, or a mapping. In a sweep that names its `data` it is by
    default `kl`."""
    validation_rows: NonNegativeInt = 0
    """Where `data` has no `holdout`: keep so many rows out of training for validation, and at most a fifth. With an
    `auto` setting or `halving`, 64 by default."""

    eval_steps: tuple[PositiveInt, ...] = ()
    """Earlier steps whose checkpoints are kept and scored too."""
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """The most tokens in one forward and backward pass. `auto` is 1,024 on a CPU, and on a GPU from 512 to 8,192, as
    its free memory allows."""
    compile: bool | Literal["auto"] = "auto"
    """Fuse each layer's small operations with `torch.compile`. `auto` does so on a GPU, if the run is long enough to
    repay it. Only [some methods and models](gpus.md#a-compiled-step) are ever compiled."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """`auto` recomputes as few layers as a GPU's memory allows, and none on a CPU."""
    checkpoint_every: PositiveInt = 50
    """Steps between the saved states from which a stopped run resumes."""
    keep_checkpoints: PositiveInt = 1
    """How many of those states are kept. All are deleted when the run ends."""

    MECHANICS: ClassVar[tuple[str, ...]] = (
        "eval_steps",
        "micro_batch_tokens",
        "compile",
        "gradient_checkpointing",
        "checkpoint_every",
        "keep_checkpoints",
        "max_logprob_gap",
        "kept_groups",
    )
    """They change how a run is carried out, not what it computes."""

    def content(self) -> dict[str, Any]:
        """What the run computes. Where `steps` is given, `epochs` has no say.

        An anchor's data and the rows that are left to train on count by their content.
        """
        left_out = (*self.MECHANICS, "validation_rows")
        content = {name: value for name, value in super().content().items() if name not in left_out}
        if self.steps:
            content["epochs"] = None
        if self.anchor:
            rows = self.anchor.rows_beside(self.batch_size)
            content["anchor"] = {"kind": self.anchor.kind, "weight": float(self.anchor.weight), "rows": rows}
        return content

    @property
    def use(self) -> Use:
        raise NotImplementedError

    @property
    def row_limit(self) -> int:
        """A row of more tokens is dropped."""
        raise NotImplementedError

    @property
    def sample_tokens(self) -> int:
        """The longest reply that the run samples, or 0 if it samples none."""
        return 0

    @property
    def starts_alike_at_any_length(self) -> bool:
        """Whether the learning rate before its decay is the same in a run of any length."""
        return self.schedule == "wsd" and not 0 < self.warmup < 1

    @property
    def is_quantised(self) -> bool:
        return getattr(self, "quantize", "none") != "none"

    def pass_tokens(self, auto: int = CPU_PASS_TOKENS) -> int:
        return auto if self.micro_batch_tokens == "auto" else self.micro_batch_tokens

    def with_smaller_passes(self) -> Self:
        """The same run in less memory: passes of half as many tokens, and every layer recomputed."""
        tokens = max(1, self.pass_tokens() // 2)
        return self.model_copy(update={"micro_batch_tokens": tokens, "gradient_checkpointing": True})

    def total_steps(self, rows: int) -> int:
        assert self.steps != "auto"
        return self.steps or (self.epochs or 1) * (rows // self.batch_size)

    def stable_steps(self, total: int) -> int:
        """Those before the decay of `wsd`. A longer run takes the very same ones."""
        return total - math.ceil(total / 5)

    @property
    def updates_per_step(self) -> int:
        return 1

    def rate(self, step: int, total: int) -> float:
        """The rate of a step counted from 1. No step is spent at rate 0: cosine would reach it one step later."""
        assert self.lr is not None and self.lr != "auto"
        warmup = int(self.warmup if self.warmup >= 1 else self.warmup * total)
        if step <= warmup:
            return self.lr * step / warmup
        if self.schedule == "wsd":
            return self.lr * min(1, (total + 1 - step) / (total + 1 - self.stable_steps(total)))
        progress = (step - 1 - warmup) / (total - warmup) if self.schedule == "cosine" else 0
        return self.lr * (1 + math.cos(math.pi * progress)) / 2


class Sft(Train):
    """The settings of supervised fine-tuning."""

    algorithm = "sft"
    row_limit_name = "train.max_length"
    has_dropout = True

    epochs: PositiveInt | None = 4
    max_length: PositiveInt = 8192
    """Rows of more tokens are dropped and counted, and never cut. For a file of yours it is by default the model's
    context, and a sweep stops if over a tenth of the rows would go."""
    quantize: Literal["none", "nf4"] = "none"
    """`nf4` is QLoRA: the frozen base is held in four bits. Points are merged into the unquantised base."""
    loss: Literal["tokens", "pairs"] = "tokens"
    """`tokens` averages over the batch's tokens. `pairs` first averages within each pair of rows, as the paper's code
    does."""

    @property
    def use(self) -> Use:
        return Use(validation_rows=self.validation_rows)

    @property
    def row_limit(self) -> int:
        return self.max_length


class Repair(Sft):
    """Further training of a checkpoint, towards its own replies on the task and the base's on general text."""

    algorithm = "repair"
    has_dropout = False

    steps: PositiveInt | None = 96
    batch_size: PositiveInt = 8
    anchor: Anchor | None = Anchor(weight=0.2, rows=2)
    """How the base teaches on general text."""
    prompts: DataSettings | None = None
    """The task's prompts. By default those of the sweep's `data`, or else of its targets."""

    def content(self) -> dict[str, Any]:
        return {name: value for name, value in super().content().items() if name != "prompts"} | {"repair": True}


class Grpo(Train):
    """The settings of GRPO, in which `batch_size` counts prompts."""

    algorithm = "grpo"
    row_limit_name = "grpo.max_prompt_tokens"

    steps: PositiveInt | Literal["auto"] | None = 200
    schedule: Schedule = "constant"
    warmup: Warmup = 0.0
    beta2: float = Field(0.999, ge=0, lt=1)
    checkpoint_every: PositiveInt = 10

    group_size: int = Field(8, ge=2)
    """Samples for each prompt."""
    mini_batch_size: PositiveInt = 64
    """Prompts for each update."""
    max_prompt_tokens: PositiveInt = 1024
    """Longer prompts are dropped."""
    max_response_tokens: PositiveInt = 8192
    """The longest sample, in tokens. In an episode, the tools' results count too."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. There is no top-p or top-k, because the trainer could not match them."""
    clip: PositiveFloat = 0.2
    """PPO's clipping range for the probability ratio."""
    clip_high: PositiveFloat | None = None
    """Another range above 1, as in DAPO. By default `clip`."""
    scale_rewards: bool = True
    """Divide each advantage by its group's standard deviation. Dr. GRPO does not."""
    divisor: Literal["tokens", "reply", "constant"] = "tokens"
    """What divides the summed loss. `tokens` is the update's tokens. `reply` first averages within each reply, as the
    original GRPO does. `constant` is the replies times `max_response_tokens`, as in Dr. GRPO."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` clips the geometric mean of a reply's probability ratios, as in GSPO. It takes one more pass."""
    mask_truncated: bool = False
    """Leave replies that reached `max_response_tokens` out of the loss. They still count in their group's mean."""
    dual_clip: float = Field(3.0, gt=1)
    """The cap on that ratio where the advantage is negative."""
    kl: NonNegativeFloat = 0.0
    """The weight of a k3 KL term against the policy before the first update."""
    importance_correction: bool | Literal["auto"] = "auto"
    """Weight each token's loss by the trainer's probability over the engine's. `auto` does so with a `lag`, and
    with an engine in 16 bits unless the protocol is `release`."""
    importance_cap: PositiveFloat = 2.0
    """The cap on that weight."""
    max_logprob_gap: PositiveFloat = 0.1
    """The run stops if the engine's and the trainer's log-probabilities differ by more than this on average."""
    reward: str | tuple[str, ...] | None = None
    """A grader's name, `module:function` or `file.py:function`, or a list of them to add up. By default the training
    set's grader."""
    reward_weights: tuple[float, ...] | None = None
    """A weight for each reward. By default all are 1."""
    environment: EnvironmentSettings | None = None
    """A class in TRL's shape, in which each prompt is played as an episode with tools. Any `reward` is added to
    its own."""
    lag: NonNegativeInt = 0
    """Sample each step's episodes so many steps early, with the weights of that time, so that engines on GPUs of their
    own can work while the model trains."""
    start: str | None = None
    """`sft` for this sweep's own SFT run of the method, a checkpoint of the same method and settings, or `null` for the
    base. In a sweep that names its `data` it is by default `auto`, which is `sft` if the base never earns a reward."""
    kept_groups: NonNegativeInt = 4
    """How many of each step's groups are stored and shown, with their replies and rewards."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"there are {len(self.reward_weights)} reward_weights for {len(self.rewards)} rewards")
        if self.lag and self.importance_correction is False:
            raise ValueError("a lag needs importance_correction, since older weights write the replies")
        return self

    @property
    def rewards(self) -> tuple[str, ...]:
        return (self.reward,) if isinstance(self.reward, str) else self.reward or ()

    @property
    def use(self) -> Use:
        reward = reward_name(self.rewards, self.reward_weights) if self.rewards else None
        return Use(is_rewarded=True, reward=reward, validation_rows=self.validation_rows, environment=self.environment)

    @property
    def row_limit(self) -> int:
        return self.max_prompt_tokens

    @property
    def sample_tokens(self) -> int:
        return self.max_response_tokens

    @property
    def updates_per_step(self) -> int:
        return math.ceil(self.batch_size / self.mini_batch_size)


ALGORITHMS: dict[str, type[Train]] = {kind.algorithm: kind for kind in (Sft, Grpo)}
