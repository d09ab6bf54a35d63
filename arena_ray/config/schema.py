"""The sweep file, once its layers are merged."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from arena_ray.settings import Settings
from arena_ray.tasks.task import BenchmarkSettings, DataSettings

Benchmarks = Annotated[tuple[BenchmarkSettings, ...], Field(min_length=1)]


class Subject(Settings):
    """The top-level fields that can be grid axes."""

    model: str
    domain: str
    algorithm: Literal["sft", "grpo"] = "sft"
    seed: int = 0


class Domain(Settings):
    data: DataSettings | None = None
    target: tuple[BenchmarkSettings, ...] = ()


class ChatSettings(Settings):
    template: str | None = None
    """Jinja text, a file of it, or `plain` for `Question: ...` and `Answer:`."""
    system: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    tokenizer: str | None = None


class Evaluation(Settings):
    limit: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    samples: PositiveInt | None = None
    max_length: PositiveInt = 16384
    seed: int = 0
    shard_size: PositiveInt = 256
    max_drop: NonNegativeFloat | None = None
    max_drop_of: Literal["estimate", "bound"] = "estimate"
    """Which must keep each `max_drop`: a change's estimate, or the lower end of its interval."""
    tolerance: NonNegativeFloat = 1.0
    race: bool = False
    probabilities: bool = True
    probe_prompts: NonNegativeInt = 32
    probe_tokens: PositiveInt = 32


class LessonSettings(Settings):
    """The text on which anchors and repairs are taught."""

    count: PositiveInt = 2048
    """The most conversations that a teacher writes or reads."""
    prompt_tokens: PositiveInt = 128
    """Of a prompt that the base writes."""
    reply_tokens: PositiveInt = 256
    top_k: PositiveInt = 32
    """So many of the teacher's likeliest tokens are stored at each position."""


class Analysis(Settings):
    spectra: bool = True
    layers: tuple[NonNegativeInt, ...] | None = None
    modules: tuple[str, ...] | None = None


class Resources(Settings):
    gpu: bool = False
    """Whether each worker and engine takes one."""
    cpus: PositiveFloat | None = None
    """For each worker and engine; by default half a node's."""
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    zero: Literal[0, 2, 3] = 0
    trials: PositiveInt = 2
    engines: PositiveInt = 2
    graders: PositiveInt = 1


class OutsideCheckpoint(Settings):
    path: str
    name: str | None = None
    base: str | None = None
    algorithm: Literal["sft", "grpo"] | None = None
    trajectory: bool = False
    """For a Trainer's output folder: score each earlier `checkpoint-N` too."""


class Sweep(Settings):
    """The fields that are typed as `Any` can hold grid axes, and are checked as they are expanded."""

    name: str = Field(pattern=r"^\w[\w.-]{0,99}$")
    model: Any
    domain: Any
    algorithm: Any = "sft"
    seed: Any = 0
    methods: tuple[dict[str, Any], ...] = ()
    sft: dict[str, Any] = Field(default_factory=dict)
    grpo: dict[str, Any] = Field(default_factory=dict)
    variants: tuple[dict[str, Any], ...] = Field(({"name": "interpolate"},), min_length=1)
    checkpoints: tuple[OutsideCheckpoint, ...] = ()
    repair: bool | dict[str, Any] = False
    lessons: LessonSettings = LessonSettings()
    search: Literal["grid", "optuna"] = "grid"
    trials: PositiveInt | None = None

    domains: dict[str, Domain] = Field(default_factory=dict)
    data: DataSettings | None = None
    target: tuple[BenchmarkSettings, ...] | None = None
    general: Benchmarks
    chat: ChatSettings = ChatSettings()
    protocol: Literal["arena", "release"] = "arena"
    """`release` takes the prompts, the grading and the loss weighting of the paper's own code."""
    revisions: dict[str, str] = Field(default_factory=dict)
    """By Hub id, the commit or tag at which a model or a dataset is read."""
    engine: Literal["transformers", "vllm"] = "transformers"
    engine_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    eval: Evaluation = Evaluation()
    analysis: Analysis = Analysis()
    resources: Resources = Resources()
    published: bool = False
    """Whether the report shows the paper's own figures beside this sweep's."""

    @property
    def has_own_target(self) -> bool:
        return self.target is not None or bool(self.data and self.data.holdout)

    def stand_in_targets(self, domain: str) -> str | None:
        """A warning, if it trains on a user's data and is scored on a domain's own benchmarks."""
        if not (self.data and self.data.path) or self.has_own_target or domain not in self.domains:
            return None
        names = ", ".join(str(settings.name or settings.path) for settings in self.domains[domain].target)
        return (
            f"The target is not your task: this sweep trains on {self.data.path} and scores the profile's {names}. "
            "To score your own task, add `holdout: 300` to `data`, or name a `target`."
        )

    @property
    def searches(self) -> bool:
        return self.search == "optuna"
