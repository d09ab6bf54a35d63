"""What a sweep file says of a task, and what a loaded task is."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from arena_ray.errors import InputError
from arena_ray.models.instruction import SLOT, Instruction
from arena_ray.models.message import Message, as_data
from arena_ray.models.questions import ChatPrompt, Question, question_of
from arena_ray.models.release_prompts import framing_of
from arena_ray.models.thinking import split_thinking
from arena_ray.settings import Settings
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.environment import MAX_TURNS, TOOL_SECONDS
from arena_ray.tasks.graders.kinds import reward_name, terms_of
from arena_ray.tasks.overlap import asking
from arena_ray.tasks.shapes import are_labels, are_uneven

VALIDATION_ROWS = 64

ColumnRole = Literal["prompt", "response", "answer", "messages", "options", "keep"]


class EnvironmentSettings(Settings):
    """An environment with its limits. Its name alone stands for it with the defaults."""

    name: str
    """`module:Class` or `file.py:Class`."""
    max_turns: PositiveInt = MAX_TURNS
    """The most replies of the model in one episode. The calls of the last one are still made."""
    tool_seconds: PositiveFloat = TOOL_SECONDS
    """A tool that takes longer is interrupted, and the model is told so."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    def with_rewards(self, grader: str | None) -> str:
        """Returns the name of the grader that adds these rewards to the environment's own."""
        if ":" not in self.name:
            raise InputError(f"environment: '{self.name}' must be module:Class or file.py:Class")
        terms, weights = zip((self.name, 1), *(terms_of(grader) if grader else ()), strict=True)
        return reward_name(terms, weights)


class TaskSettings(Settings):
    """Where a task's rows are, and how they are read and graded."""

    name: str | None = None
    """A shipped task. With `path`, it is only a label."""
    path: str | tuple[str, ...] | None = None
    """A Parquet, JSON, CSV or Excel file, or a Hub id. A folder, a pattern or a list names the shards of one table.
    `reasoning-gym:TASK` makes problems up."""
    config: str | None = None
    """For a Hub id: the dataset's configuration. For `reasoning-gym`: its options, as in `max_terms=3,size=500`."""
    split: str | None = None
    """For a Hub id: the split. By default `train` for training data, and `test` for a benchmark."""
    file: str | None = None
    """For a Hub id: one file of the repository."""
    revision: str | None = None
    """For a Hub id: a commit or a tag."""
    columns: dict[ColumnRole, str | tuple[str, ...]] = {}  # noqa: RUF012
    """Which column is the `prompt`, `response`, `answer`, `messages` or `options`, or says whether to `keep` a row's
    reply. A dot reaches into a record. A list of columns for the `prompt` joins them under their names."""
    ignore: tuple[str, ...] = ()
    """Columns that mean nothing here, whatever their names."""
    group_by: str | None = None
    """A column whose value the rows that belong together share, such as a customer's or a document's id."""
    prompt: str | None = None
    """A template for the user's turn. `{column}` takes a cell, and `{prompt}` the row's own question."""
    grader: str | None = None
    """A grader's name, `module:function` or `file.py:function`. By default it is chosen from the answers."""
    environment: EnvironmentSettings | None = None
    """Each row is played as an episode in it, and any `grader` is added to its reward. For a file that is the `data` or
    a `target`, it is by default `grpo.environment`."""
    rubric: str | None = None
    """When a reply passes, in plain words. It implies `grader: judge`. By default it must agree with the file's own."""
    limit: PositiveInt | None = None
    """Take a sample of so many rows. The sample depends only on their content."""

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    def with_columns(self, columns: Mapping[str, Any]) -> Self:
        """Adds these to its own. Several columns that ask are short for a template, and become one."""
        merged = dict(self.columns.items()) | dict(columns)
        if isinstance(merged.get("prompt", ""), str):
            return self.model_copy(update={"columns": merged}) if columns else self
        asking = merged.pop("prompt")
        if not (asking and all(SLOT.fullmatch(f"{{{name}}}") for name in asking)):
            raise InputError(f"columns.prompt: to be joined, {list(asking)} need names of letters, digits and spaces")
        joined = "\n".join(f"{name}: {{{name}}}" for name in asking)
        template = (self.prompt or "{prompt}").replace("{prompt}", joined)
        return self.model_copy(update={"columns": merged, "prompt": template})

    @model_validator(mode="after")
    def _is_somewhere(self) -> Self:
        if not (self.name or self.path or getattr(self, "harness", None)):
            raise ValueError("give the name of a shipped task, or a path")
        if any(role != "prompt" and not isinstance(column, str) for role, column in self.columns.items()):
            raise ValueError("of the `columns`, only `prompt` can be several")
        return self


class DataSettings(TaskSettings):
    """A task to train on."""

    holdout: PositiveInt | Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = None
    """Set so many rows aside, or this share of them. They become a target benchmark, and give a validation loss.
    `auto`, the default for a file with no `target`, takes a fifth and at most 512."""
    balance: bool = True
    """If the replies are uneven labels, SFT repeats the rare ones' rows: twice for a label that is four times as rare
    as the commonest, and so on by the square root."""


class BenchmarkSettings(TaskSettings):
    """A task to score on."""

    samples: PositiveInt | None = None
    """Replies for each question. For a file, 1 by default."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature. For a file, 0 by default."""
    max_tokens: PositiveInt | None = None
    """The longest reply. For a file, `eval.max_tokens` by default, or else what its longest answer needs."""
    max_drop: NonNegativeFloat | None = None
    """How much the recommended point may lose on this benchmark, in percentage points."""
    harness: str | None = None
    """In place of `path`: a task or group of lm-evaluation-harness, or the path of its YAML."""
    shots: NonNegativeInt | None = None
    """For a harness task: how many examples precede each question."""
    metric: str | None = None
    """For a harness task: which of its metrics is the score. By default the first that fits."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        of_files = [
            key
            for key in ("path", "config", "split", "file", "revision", "columns", "prompt", "grader")
            if getattr(self, key)
        ]
        if self.harness and (given := of_files + [key for key in ("samples", "temperature") if getattr(self, key)]):
            raise ValueError(f"`{given[0]}` cannot be set with `harness`, because the harness's task decides it")
        if not self.harness and (self.shots is not None or self.metric):
            raise ValueError("`shots` and `metric` are for a `harness` task")
        return self


def selection_half(questions: int, groups: Sequence[int] | None) -> int:
    """So many of the first questions choose between points. The halves part at the nearest end of a group."""
    half = (questions + 1) // 2
    return min(set(groups or ()) - {0} or {half}, key=lambda start: abs(start - half))


@dataclass(frozen=True)
class Caps:
    """What a sweep allows a benchmark whose own settings are silent."""

    limit: int | None = None
    max_tokens: int | None = None
    samples: int | None = None
    default_limit: int | None = None
    """For a shipped benchmark that has no size of its own."""
    takes_all: bool = False
    """Whether only `limit` may leave questions out, as a `max_drop` needs them all."""
    longest_taught: int = 0
    """The longest reply that the models were trained to write, in bytes."""
    is_target: bool = False
    """A target is graded on what the model writes. A general file of long replies is scored by their likelihood."""


@dataclass(frozen=True)
class Example:
    """One row as a conversation, with what its grader needs."""

    messages: tuple[Message, ...]
    gold: dict[str, Any]
    """What its grader needs."""
    question: str
    """Without the words that the task's prompt adds."""
    origin: str
    stratum: str = ""
    """A benchmark's score is the mean over its strata, such as BBH's tasks."""
    group: str = ""
    """The key that it shares with the rows that it is not independent of, if there are any."""
    answer: str = ""
    """For a user's file: its own answer, as a reply."""
    taught: str = ""
    """The reply that training teaches for such a row."""

    @property
    def calls_tools(self) -> bool:
        return self.gold.keys() == {"calls"} and bool(self.gold["calls"])


@dataclass(frozen=True)
class TrainingSet:
    """The rows to train on, with those that were held out or dropped."""

    name: str
    rows: tuple[Example, ...]
    grader: Grader | None
    dropped: tuple[tuple[str, str], ...]
    """For each row that was left out: why, in words that follow a count, and where it is."""
    unused: tuple[str, ...] = ()
    """The file's fields that have no part in it."""
    validation: tuple[Example, ...] = ()
    """The rows that were held out."""
    is_users: bool = False
    revisions: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What was guessed in reading its files."""
    template: str | None = None
    """How a row's cells become the user's turn, where that is more than one cell."""
    repeated: int = 0
    """How many of its rows are repeats of those with a rare label."""

    def apart_from(self, questions: Iterable[str]) -> "TrainingSet":
        asked = asking(questions, (row.question for row in self.rows))
        dropped = tuple(("that ask a scored question", self.rows[place].origin) for place in sorted(asked))
        if 2 * len(asked) > len(self.rows):
            raise InputError(
                f"{len(asked):,} of the {len(self.rows):,} training rows ask a question that is scored, such as "
                f"{dropped[0][1]}: score other rows, or leave out `target` to have some held out"
            )
        kept = tuple(row for place, row in enumerate(self.rows) if place not in asked)
        return replace(self, rows=kept, dropped=self.dropped + dropped)

    def balanced(self) -> "TrainingSet":
        """A model that seldom sees a label learns never to give it."""
        replies = [row.taught for row in self.rows]
        if not (are_labels(replies) and are_uneven(replies)):
            return self
        counts = Counter(replies)
        repeats = {label: round(math.sqrt(max(counts.values()) / count)) for label, count in counts.items()}
        extra = tuple(row for row in self.rows for _ in range(repeats[row.taught] - 1))
        return replace(self, rows=self.rows + extra, repeated=len(extra))

    def held_out(self) -> "TrainingSet":
        """Returns the rows that give a validation loss."""
        return replace(self, rows=self.validation[:VALIDATION_ROWS], validation=())

    @cached_property
    def digest(self) -> str:
        return key_of([key_of(as_data(row.messages), row.gold) for row in self.rows])

    @cached_property
    def instruction(self) -> Instruction:
        return Instruction.of([row.messages for row in self.rows], self.template)

    @cached_property
    def teaches_thinking(self) -> bool:
        """In most of its rows."""
        lasts = [row.messages[-1] for row in self.rows]
        return 2 * sum("reasoning_content" in x.details or bool(split_thinking(x.content)[0]) for x in lasts) > len(
            lasts
        )

    @cached_property
    def mean_characters(self) -> float:
        return sum(len(turn.content) + len(turn.details) for row in self.rows for turn in row.messages) / len(self.rows)


@dataclass(frozen=True)
class Benchmark:
    """Questions, with how they are asked, graded and weighted."""

    name: str
    questions: tuple[Example, ...]
    """In a seeded order that follows from their content. The first half is the selection part."""
    weights: tuple[float, ...]
    grader: Grader
    samples: int
    temperature: float
    max_tokens: int
    bare_for_base: bool
    """A base model gets the prompt without a chat template."""
    synthetic: bool
    dropped: int
    unused: tuple[str, ...] = ()
    max_drop: float | None = None
    spare: tuple[Example, ...] = ()
    """The rows that its `limit` left out."""
    size: int | None = None
    """How many questions its name stands for."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """By Hub id, the commit that it was read at."""
    has_own_size: bool = False
    """Whether `eval.limit` leaves it alone."""
    is_held_out: bool = False
    is_taught: bool = False
    """Whether its answers are a teacher's."""
    learnt_before: int = 0
    """How many held-out rows were left out because an earlier stage has trained on their prompts."""
    too_long: int = 0
    """How many held-out rows were left out because they do not fit the model's context."""
    notes: tuple[str, ...] = ()
    """What was guessed in reading its files."""
    template: str | None = None
    """How a row's cells become the user's turn, where that is more than one cell."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """The settings with which another file of its layout is asked in the same way."""

    def posed(self, example: Example) -> Question:
        return question_of(example.messages, self.grader.kind.is_likelihood, self.bare_for_base)

    @property
    def measure(self) -> str:
        """What a user calls its score."""
        measure = "balanced accuracy" if self.is_balanced else self.grader.kind.measure
        if self.is_taught:
            return f"agreement with the teacher ({measure})" if measure else "agreement with the teacher"
        return measure

    @property
    def is_balanced(self) -> bool:
        """Whether its labels are uneven, so that each counts the same. A cut would then lose the rare ones."""
        return self.grader.kind.of_labels and any(question.stratum for question in self.questions)

    @property
    def is_a_greedy_chat(self) -> bool:
        is_chat = type(self.posed(self.questions[0])) is ChatPrompt and not framing_of(self.questions[0].messages)
        return is_chat and not (self.temperature or self.bare_for_base or self.grader.environment)

    @property
    def groups(self) -> list[int] | None:
        """For each question, the place of its group's first. None if all are independent."""
        firsts: dict[str, int] = {}
        places = [firsts.setdefault(x.group, place) if x.group else place for place, x in enumerate(self.questions)]
        return places if len(set(places)) < len(places) else None

    @property
    def size_warning(self) -> str | None:
        if self.size in (None, loaded := len(self.questions) + len(self.spare) + self.dropped):
            return None
        return f"This copy of {self.name} has {loaded:,} questions, not {self.size:,}, so it is another benchmark."
