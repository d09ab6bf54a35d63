"""The sweep file, once its layers are merged."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from arena_ray.engines.vllm_engine import OWN_OPTIONS, PARALLEL_OPTIONS
from arena_ray.settings import Settings
from arena_ray.tasks.task import BenchmarkSettings, DataSettings
from arena_ray.training.settings import Grpo, Train

Benchmarks = Annotated[tuple[BenchmarkSettings, ...], Field(min_length=1)]


def _a_duration(given: Any) -> Any:
    if not re.fullmatch(r"\d+(\.\d+)? ?(s|m|min|h)", str(given)):
        raise ValueError("give a time with its unit, such as 90s, 30m or 2h")
    return given


def _not_our_own(options: dict[str, Any]) -> dict[str, Any]:
    if parallel := sorted(PARALLEL_OPTIONS.intersection(options)):
        raise ValueError(f"{parallel[0]} cannot be set here: for an engine on several GPUs, set resources.engine_gpus")
    if own := sorted(OWN_OPTIONS.intersection(options)):
        raise ValueError(f"{own[0]} follows from the sweep's other settings, and cannot be set here")
    return options


class Subject(Settings):
    """The top-level fields that can be grid axes."""

    model: str
    domain: str
    algorithm: Literal["sft", "grpo"] = "sft"
    seed: int = 0


class Domain(Settings):
    """A task: the data to train on, and the benchmarks that measure the gain."""

    data: DataSettings | None = None
    target: tuple[BenchmarkSettings, ...] = ()


class ChatSettings(Settings):
    """How conversations are turned into the model's tokens."""

    template: str | None = None
    """Jinja text, a file of it, or `plain` for `Question: ...` and `Answer:`. By default the tokenizer's, or else
    `plain`."""
    system: str | None = None
    """A system prompt for the rows that have none."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Passed to the template. By default `enable_thinking` is true only if the training data teaches thinking."""
    tokenizer: str | None = None
    """A folder or Hub id to take the tokenizer from. By default the model's."""


class Evaluation(Settings):
    """How points are scored, and how the best is chosen."""

    limit: PositiveInt | None = None
    """The most questions to take from each benchmark, other than held-out rows and the everyday prompts."""
    max_tokens: PositiveInt | None = None
    """The longest reply to a target or to a file, in tokens. Shipped general benchmarks keep their own limits."""
    samples: PositiveInt | None = None
    """The most replies to sample for each question."""
    max_length: PositiveInt = 16384
    """The engines' context length, if the model's own is longer. On a GPU that cannot hold so much, it is by default
    4,096 or 8,192, whichever the questions need."""
    seed: int = 0
    """The seed of sampled replies."""
    shard_size: PositiveInt = 256
    """How many questions are stored together. A race starts with one such shard of each benchmark."""
    everyday: bool = True
    """Also ask the built-in everyday prompts, and some that only look like the task, to see whether replies break."""
    rivals: bool = False
    """Also score what needs no fine-tune: a lookup among the training rows, and the base with examples in its prompt.
    A sweep that names its `data` does so by default."""
    task_only: bool = False
    """Only the task matters: recommend the point that gains most, whatever it forgets."""
    max_drop: NonNegativeFloat | None = None
    """How much general score the recommended point may lose, in percentage points. Gains offset no losses."""
    max_drop_of: Literal["estimate", "bound"] = "bound"
    """`bound` holds each `max_drop` with 90% confidence. `estimate` holds only the measured loss, on any number of
    questions."""
    tolerance: NonNegativeFloat = 1.0
    """Losses that differ by less than this count as equal in a race, in percentage points."""
    race: bool = False
    """Stop scoring a point as soon as it is ruled out. A sweep that names its `data` does so by default."""
    probabilities: bool = True
    """For labels and options, also record the probability of the right answer. A sweep that names its `data` does not
    by default."""
    probe_prompts: NonNegativeInt = 32
    """How many prompts the probe uses to measure drift from the base. 0 turns it off."""
    probe_tokens: PositiveInt = 32
    """How many tokens of the base's reply follow each of those prompts."""


class Demo(Settings):
    """What keeps the shipped tasks short. None of it reaches a file of yours, and a sweep's own settings win."""

    limit: PositiveInt | None = None
    """The most questions from a shipped or harness benchmark. The built-in general ones have sizes of their own."""
    max_tokens: PositiveInt | None = None
    """The longest reply to a shipped or harness target."""
    sft: dict[str, Any] = Field(default_factory=dict)
    """SFT's settings on a shipped training set."""
    grpo: dict[str, Any] = Field(default_factory=dict)
    """GRPO's settings on a shipped training set."""


class LessonSettings(Settings):
    """The text on which anchors and repairs are taught."""

    count: PositiveInt = 2048
    """The most conversations that a teacher writes or reads. The base writes only as many as training takes, and
    with `near` rows, which are short, up to twice as many."""
    near: NonNegativeInt = 7
    """For each conversation that the base starts from nothing, so many short ones lie near the task. They are
    everyday prompts, or start like a prompt of the task."""
    prompt_tokens: PositiveInt = 128
    """The longest prompt that the base writes, in tokens."""
    reply_tokens: PositiveInt = 256
    """The longest reply that the base writes, in tokens. In a repair, the tuned model may write as much as on the
    target."""
    top_k: PositiveInt = 32
    """How many of the teacher's likeliest tokens are stored at each position."""


class AskedModel(Settings):
    """A model that is not under study, and that a sweep sends texts to."""

    role: ClassVar[str]

    model: str
    """A folder or a Hub id to run on the sweep's own engines, or with `url` the model's name there."""
    url: str | None = None
    """An OpenAI-compatible endpoint, such as `http://127.0.0.1:8000/v1`. Your texts are sent to it."""
    key_variable: str | None = None
    """The environment variable that holds the endpoint's key. By default `OPENAI_API_KEY` goes to OpenAI's own
    endpoint, or to the one in `OPENAI_BASE_URL`, and no key goes to any other."""
    max_tokens: PositiveInt
    at_once: PositiveInt = 8
    """How many requests an endpoint is sent at a time."""

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        """Settings are stored and shown, so the error repeats neither value."""
        is_plain = self.url is None or re.fullmatch(r"https?://[^@?#\s]+", self.url)
        is_a_name = self.key_variable is None or re.fullmatch(r"[A-Z_][A-Z\d_]*", self.key_variable)
        if not (is_plain and is_a_name):
            raise ValueError(
                "`url` must be a plain address, and `key_variable` a variable's name: neither may hold a key"
            )
        return self


class JudgeSettings(AskedModel):
    """The model that grades replies."""

    role = "judge"

    max_tokens: PositiveInt = 256
    """The longest verdict with its reason. A judge that reasons first needs more."""


class TeacherSettings(AskedModel):
    """The model that writes the answers to a file of prompts."""

    role = "teacher"

    max_tokens: PositiveInt = 1024
    """The longest answer, with any reasoning. A row whose answer is cut off is dropped."""
    instruction: str | None = None
    """A system prompt for the teacher alone, which describes the task. For an export, by default its own."""


class After(Settings):
    """The model that a sweep goes on from."""

    model: str
    """A stored sweep, which stands for its recommended point, or one of its points, or a model's folder or Hub id."""
    data: tuple[DataSettings, ...] = ()
    """The files of the tasks that it has learnt, in their order. A stored sweep needs none. Prompts are enough."""


class Analysis(Settings):
    """Which weights' spectra and activations are measured."""

    spectra: bool = True
    """Take the spectra of each checkpoint's update. A sweep that names its `data` does not by default."""
    layers: tuple[int, ...] | None = None
    """The layers to analyse. 0 is the first and -1 the last. By default the spectra take all, and the probe four."""
    modules: tuple[str, ...] | None = None
    """Such as `[q_proj, down_proj]`. By default the spectra take all, and the probe takes `down_proj`."""


class Resources(Settings):
    """What trainers, engines and analysis tasks may use, and how many run at once."""

    gpu: bool = False
    """Whether each training worker, engine and analysis task takes a GPU. The profiles `gpu` and `paper` set it."""
    gpu_memory: PositiveFloat | None = None
    """The GiB of each GPU, against which trials are checked. By default that of the GPUs at hand."""
    price: PositiveFloat | None = None
    """What one GPU costs for an hour, in any currency. `plan` then says what the sweep costs."""
    cpus: PositiveFloat | None = None
    """The CPUs that each of them takes. By default half a node's, and at most 8."""
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    """The workers of one training job. A range such as `[2, 8]` makes an adapter's job elastic. Full fine-tuning takes
    the larger number."""
    zero: Literal[0, 2, 3] = 0
    """DeepSpeed's stage for full fine-tuning, or 0 for none. Adapters use plain data parallelism."""
    trials: PositiveInt = 2
    """The most trials that train at once."""
    engines: PositiveInt = 2
    """The most engines that score at once."""
    engine_gpus: PositiveInt = 1
    """How many GPUs of one node each vLLM engine spans. By default the fewest that hold the model."""
    rollout_engines: NonNegativeInt | None = None
    """How many engines on GPUs of their own sample for each GRPO trial. With 0, each worker's GPU samples and trains in
    turn. That is the default, unless the trial has a `grpo.lag` or `engine_gpus` is above 1: then it is `workers`."""
    graders: PositiveInt = 1
    """How many processes grade replies, on the driver's node."""

    @property
    def most_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]

    @property
    def samples_apart(self) -> bool:
        """Whether no rollout engine may share a GPU with its trainer."""
        return bool(self.rollout_engines) or self.engine_gpus > 1

    def engines_beside(self, train: Train) -> int:
        """Returns how many engines on GPUs of their own a run would have."""
        if not isinstance(train, Grpo):
            return 0
        if self.rollout_engines is not None:
            return self.rollout_engines
        return self.most_workers if train.lag or self.samples_apart else 0

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        if self.rollout_engines == 0 and self.engine_gpus > 1:
            raise ValueError("an engine on several GPUs cannot share a worker's: raise rollout_engines")
        return self


class CheckpointSettings(Settings):
    """A checkpoint that was trained elsewhere, to be scored beside the sweep's own."""

    path: str
    """A folder or a Hub id. A `*` matches several."""
    name: str | None = None
    """What tables call it."""
    base: str | None = None
    """The model that it was tuned from. It is needed for a full model, or if an adapter's base has moved."""
    algorithm: Literal["sft", "grpo"] | None = None
    """How it was trained. This only labels it."""
    trajectory: bool = False
    """For a Trainer's output folder: also score each earlier `checkpoint-N`."""


class Sweep(Settings):
    """The fields that are typed as `Any` can hold grid axes, and are checked as they are expanded."""

    name: str = Field(pattern=r"^\w[\w.-]{0,99}$")
    """The name that its results are stored under. By default the file's name."""
    model: Any
    """The base model, as a folder or a Hub id. The profile gives a default."""
    domain: Any
    """Which of `domains` to train and score on. The profiles define `math` and `medical`."""
    algorithm: Any = "sft"
    """`sft` or `grpo`."""
    seed: Any = 0
    """The seed of initialisation, data order, dropout and rollouts."""
    methods: tuple[dict[str, Any], ...] = ()
    """The methods to train. Each is a name, or a mapping of its `name`, its settings, and its own `train`
    and `variants`. A sweep that names its `data` has by default `lora` with no dropout."""
    sft: dict[str, Any] = Field(default_factory=dict)
    """Training settings for SFT only."""
    grpo: dict[str, Any] = Field(default_factory=dict)
    """Training settings for GRPO only."""
    variants: tuple[dict[str, Any], ...] = Field(({"name": "interpolate"},), min_length=1)
    """The ways in which each checkpoint is rewound before it is scored. `interpolate` also takes `alpha: auto`,
    which is the default in a sweep that names its `data`."""
    checkpoints: tuple[CheckpointSettings, ...] = ()
    """Models that were trained elsewhere, to score beside the trials."""
    repair: bool | dict[str, Any] = False
    """`true` repairs every trial and checkpoint. A mapping also sets how."""
    lessons: LessonSettings = LessonSettings()
    """The general text that anchors and repairs train on."""
    search: Literal["grid", "optuna"] = "grid"
    """`grid` runs every combination. `optuna` searches among them."""
    trials: PositiveInt | None = None
    """How many trials a search runs."""
    budget: Annotated[str, BeforeValidator(_a_duration)] | None = None
    """How long the sweep may take, such as `30m` or `2h`. Pilots, alphas, questions and a search are cut to fit."""
    halving: bool = False
    """Drop the worse half of the trials after a few steps, again and again, and train only the best to its end."""
    unanchored_run: bool = False
    """If every trial has an anchor, also train for 16 steps without one, to show what the anchor keeps."""

    domains: dict[str, Domain] = Field(default_factory=dict)
    """Named pairs of `data` and `target`, to compare several tasks in one sweep."""
    data: DataSettings | None = None
    """The training set. It replaces the domain's."""
    target: tuple[BenchmarkSettings, ...] | None = None
    """The benchmarks of your task. They replace the domain's."""
    instruction: str | None = Field(None, pattern=r"\S")
    """A system prompt for the data and the targets alone. Without it, an anchored model answers as the base does."""
    general: Benchmarks
    """The benchmarks that should not get worse, and any files of prompts alone. The profile gives a default."""
    judge: JudgeSettings | None = None
    """The model that grades for `grader: judge`."""
    teacher: TeacherSettings | None = None
    """The model that writes the answers of `data`. Its name alone is enough for one of your own."""
    after: After | None = None
    """The model to go on from, whose tasks are then kept and measured. Its name alone is enough for a stored sweep."""
    stages: tuple[dict[str, Any], ...] = ()
    """Tasks to learn in turn. Each is a file, or a mapping of the settings that differ for it, such as `data` and
    `instruction`. Every entry of `methods` goes through them all."""
    chat: ChatSettings = ChatSettings()
    """How conversations become text."""
    protocol: Literal["arena", "release"] = "arena"
    """`release` takes the prompts, the grading and the loss weighting of the paper's own code."""
    revisions: dict[str, str] = Field(default_factory=dict)
    """For each Hub id, the commit or tag at which that model or dataset is read."""
    engine: Literal["transformers", "vllm", "auto"] = "transformers"
    """The library that generates and scores replies. `auto` is vLLM where that is installed, unless every reply is
    limited to 64 tokens. A stored sweep keeps its engine."""
    engine_options: Annotated[dict[str, JsonValue], AfterValidator(_not_our_own)] = Field(default_factory=dict)
    """Arguments of `vllm.LLM`, such as `max_num_seqs`. One that may change a reply has the points scored again."""
    engine_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The dtype in which points are scored. It is by default `bfloat16` where the hardware has that."""
    eval: Evaluation = Evaluation()
    """How points are scored, and how the best is chosen."""
    demo: Demo = Demo()
    """A profile's caps on the shipped tasks."""
    analysis: Analysis = Analysis()
    """Which weights are analysed."""
    resources: Resources = Resources()
    """What the sweep asks of Ray. None of it changes a result's name."""
    published: bool = False
    """Show the paper's own tables beside this sweep's."""

    @property
    def has_own_target(self) -> bool:
        return self.target is not None or bool(self.data and self.data.holdout)

    @property
    def budget_seconds(self) -> float:
        amount, unit = re.findall(r"([\d.]+) ?(.)", self.budget)[0] if self.budget else ("inf", "s")
        return float(amount) * {"s": 1, "m": 60, "h": 3600}[unit]

    @property
    def searches_alpha(self) -> bool:
        return any(variant.get("alpha") == "auto" for variant in self.variants)

    @property
    def searches(self) -> bool:
        return self.search == "optuna"
