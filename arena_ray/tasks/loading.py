"""From a sweep file's few lines to a training set or a benchmark."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from arena_ray.errors import InputError, unknown
from arena_ray.store.keys import key_of
from arena_ray.tasks import schemas
from arena_ray.tasks.catalog import BENCHMARKS, TRAINING_SETS, Entry
from arena_ray.tasks.files import SUFFIXES, read_rows, suffix_of
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.batch import weight_of
from arena_ray.tasks.graders.verdict import ANSWERS
from arena_ray.tasks.hub import Hub
from arena_ray.tasks.row import BlankError, Row, RowError, is_blank
from arena_ray.tasks.task import Benchmark, BenchmarkSettings, DataSettings, Example, TrainingSet

LIKELIHOOD = "likelihood"

# Columns that would otherwise be read in place of one that the user has named.
_RIVALS: dict[str, tuple[str, ...]] = {
    "prompt": (*schemas.CHATS, "extra_info"),
    "messages": ("extra_info",),
    "response": ("completion",),
    "answer": ("answer_idx", "target"),
    "options": (),
}


@dataclass(frozen=True)
class Locations:
    """Where relative paths are looked for."""

    folders: tuple[Path, ...] = ()
    data_dir: Path | None = None

    def find(self, path: str) -> Path | None:
        folders = (*self.folders, Path.cwd(), *filter(None, [self.data_dir]))
        return next((found for folder in folders if (found := folder / Path(path).expanduser()).exists()), None)


class Task:
    """A task whose name or path is known to be good. Its rows are read on request."""

    def __init__(self, settings: DataSettings, locations: Locations) -> None:
        self.settings, self._data_dir = settings, locations.data_dir
        training = not isinstance(settings, BenchmarkSettings)
        catalog, kind = (TRAINING_SETS, "training set") if training else (BENCHMARKS, "benchmark")
        self.name = settings.name or Path(str(settings.path)).name.partition(".")[0]
        self._copy: str | None = None  # its place in a data folder that `fetch` has filled
        if (path := settings.path) is None:
            if self.name not in catalog:
                raise unknown(kind, self.name, catalog)
            self.entry = catalog[self.name]
            self._copy = None if self.entry.synthetic else f"{self.name}.{'train' if training else 'test'}"
        elif found := locations.find(path):
            self.entry = Entry(lambda: read_rows(found), None, max_tokens=512)
        elif suffix_of(Path(path)) not in SUFFIXES and re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
            split = settings.split or ("train" if training else "test")
            hub = Hub(path, split, settings.config, settings.file, revision=settings.revision)
            self.entry, self._copy = Entry(hub.rows, None, max_tokens=512), f"{path}.{key_of(vars(hub))[:8]}"
        else:
            nearby = [file.name for file in Path(path).parent.glob("*") if suffix_of(file) in SUFFIXES]
            raise (
                unknown(f"{kind} file", path, nearby) if nearby else InputError(f"{kind} file '{path}' does not exist")
            )
        if settings.grader not in (None, LIKELIHOOD):
            Grader.named(str(settings.grader))

    def _at_hand(self) -> Iterable[Row] | None:
        if not (self._data_dir and self._copy):
            return None
        copy = self._data_dir / "datasets" / f"{self._copy}.jsonl"
        return read_rows(copy) if copy.exists() else self.entry.local(self._data_dir)

    def fetch(self) -> None:
        """Copy it from the Hub into the data folder, unless it is there."""
        if self._data_dir and self._copy and self._at_hand() is None:
            copy = self._data_dir / "datasets" / f"{self._copy}.jsonl"
            lines = [json.dumps(dict(row), default=str) + "\n" for row in self.entry.source()]
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.with_suffix(".part").write_text("".join(lines))
            copy.with_suffix(".part").replace(copy)

    def rows(self) -> list[Row]:
        rows = list(self.entry.complete(self._at_hand() or self.entry.source()))
        if not rows:
            raise InputError(f"{self.settings.path or self.name} has no rows")
        if not self.settings.columns:
            return rows
        for column in self.settings.columns.values():
            if column not in rows[0]:
                raise unknown(f"{rows[0].origin}: column", column, rows[0])
        rivals = {rival for role in self.settings.columns for rival in _RIVALS[role]}
        named = self.settings.columns.items()
        kept = ({k: v for k, v in row.items() if k not in rivals} | {k: row.get(v) for k, v in named} for row in rows)
        return [Row(cells, row.origin) for cells, row in zip(kept, rows, strict=True)]

    def _examples(self, rows: Sequence[Row], grader: Grader | None) -> tuple[list[Example], int]:
        """With a grader the examples end before the reply; without one they hold it."""
        examples, blank = [], ""
        for row in rows:
            try:
                messages, question = schemas.conversation(
                    row, self.settings.prompt or self.entry.prompt, grader is None
                )
                group = row[self.entry.group_by] if self.entry.group_by else ""
                examples.append(Example(messages, grader.gold(row) if grader else {}, question, row.origin, group))
            except BlankError as error:
                blank = blank or f"{row.origin}: {error}"
            except RowError as error:
                raise InputError(f"{row.origin}: {error}") from error
        if not examples:
            raise InputError(f"no row can be used; {blank}")
        return examples, len(rows) - len(examples)

    def _grader(self, rows: Sequence[Row], name: str | None = None) -> Grader | None:
        name = name or self.settings.grader or self.entry.grader or _grader_for(rows)
        return None if name == LIKELIHOOD else Grader.named(name)

    def training_set(self, rewarded: bool, reward: str | None = None) -> TrainingSet:
        rows = self.rows()
        grader = self._grader(rows, reward) if rewarded else None
        if rewarded and grader is None:
            raise InputError(f"GRPO needs a reward, and {self.name} has no answers: set grpo.reward to module:function")
        examples, dropped = self._examples(rows, grader)
        if self.settings.limit:
            examples = _sample(examples, self.settings.limit)
        return TrainingSet(self.name, tuple(examples), grader, dropped)

    def benchmark(
        self, limit: int | None = None, max_tokens: int | None = None, samples: int | None = None
    ) -> Benchmark:
        """The arguments cap the task's defaults; its own settings win over both."""
        settings, entry, rows = self.settings, self.entry, self.rows()
        assert isinstance(settings, BenchmarkSettings)
        grader = self._grader(rows)
        examples, dropped = self._examples(rows, grader)
        questions = _sample(examples, settings.limit or limit)
        temperature = entry.temperature if settings.temperature is None else settings.temperature
        if (settings.samples or 1) > 1 and not temperature:
            raise InputError(f"{self.name}: {settings.samples} samples at temperature 0 would all be the same")
        default_tokens = (max_tokens or entry.max_tokens) if settings.path else entry.max_tokens
        return Benchmark(
            self.name,
            tuple(questions),
            weights_of(questions),
            grader,
            settings.samples or (min(entry.samples, samples or entry.samples) if temperature else 1),
            temperature,
            settings.max_tokens or min(default_tokens, max_tokens or default_tokens),
            entry.bare_for_base,
            entry.synthetic,
            dropped,
        )


def weights_of(questions: Sequence[Example]) -> tuple[float, ...]:
    """Every group counts the same."""
    sizes = Counter(question.group for question in questions)
    return tuple(weight_of(x.gold) / sizes[x.group] for x in questions)


def _sample(examples: Sequence[Example], limit: int | None) -> list[Example]:
    """A shuffle that depends on the content alone and takes from each group in turn."""
    seen: Counter[str] = Counter()
    turns = []
    for example in sorted(examples, key=lambda example: key_of(example.messages)):
        turns.append((seen[example.group], example))
        seen[example.group] += 1
    return [example for _, example in sorted(turns, key=lambda turn: turn[0])][:limit]


def _grader_for(rows: Sequence[Row]) -> str:
    """What the columns imply. The choice is shown with the plan and in the report."""
    if "instruction_id_list" in rows[0]:
        return "ifeval"
    if "options" in rows[0] or "answer_idx" in rows[0]:
        return "choice"
    if not (column := next((column for column in (*ANSWERS, "answers") if column in rows[0]), None)):
        return LIKELIHOOD
    answers = [str(row.get(column)).strip() for row in rows if not is_blank(row.get(column))]
    if all(re.fullmatch(r"[A-J]", answer) for answer in answers):
        return "choice"
    mathematical = sum(
        bool(re.search(r"^[-+$\d.,/%\s]+([eE][-+]?\d+)?$|####|\\[a-z]{2,}", answer)) for answer in answers
    )
    return "math" if 2 * mathematical > len(answers) else "nq"
