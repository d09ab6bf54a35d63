"""From a sweep file's few lines to a training set or a benchmark."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from arena_ray.errors import InputError, unknown
from arena_ray.models.message import Message, as_data
from arena_ray.models.thinking import split_thinking
from arena_ray.store.keys import key_of
from arena_ray.tasks.catalog import BENCHMARKS, SIZES
from arena_ray.tasks.graders import BEHAVIOUR, LIKELIHOOD, OF_BARE_ANSWERS, Grader
from arena_ray.tasks.graders.batch import answer_in, weight_of
from arena_ray.tasks.graders.inference import grader_for
from arena_ray.tasks.holdout import groups_of, hold_out, rows_to_hold_out
from arena_ray.tasks.names import ANSWERS, CHATS, CLASSES, CONVERSATION_IDS, PROMPTS, RESPONSES
from arena_ray.tasks.options import with_options
from arena_ray.tasks.row import BlankError, Row, RowError, as_structure, fold, is_blank
from arena_ray.tasks.schemas import NoReplyError, RowReader
from arena_ray.tasks.sources import Locations, RowSource
from arena_ray.tasks.task import Benchmark, BenchmarkSettings, Caps, DataSettings, Example, TaskSettings, TrainingSet

T = TypeVar("T")

BARE_ANSWER_TOKENS, REASONING_TOKENS, MOST_TOKENS = 32, 512, 8192

# Columns that would otherwise be read in place of one that the user has named.
_RIVALS: dict[str, tuple[str, ...]] = {
    "prompt": (*CHATS, "extra_info"),
    "messages": ("extra_info",),
    "response": ("completion",),
    "answer": ("answer_idx", "target"),
    "options": (),
}
_GOLD_COLUMNS = (*ANSWERS, "answers", "answer_idx", "instruction_id_list")


class Task:
    def __init__(self, settings: TaskSettings, locations: Locations, of_release: bool = False) -> None:
        """`of_release` asks and grades a benchmark as the paper's release does."""
        self._of_release, self._odd = of_release, list[str]()
        self.settings, self._source = settings, RowSource(settings, locations)
        self.name = settings.name or Path(str(settings.path)).name.partition(".")[0]
        self._entry, self._holdout = self._source.entry, getattr(settings, "holdout", None)
        self._release_turn = self._entry.release_turn if of_release and not settings.prompt else None
        self._reader = RowReader(settings.prompt or self._entry.prompt, as_typed=settings.path is not None)
        if settings.grader:
            Grader.named(settings.grader)

    @property
    def revisions(self) -> dict[str, str]:
        """Of what it has read from the Hub."""
        return self._source.revisions

    def fetch(self) -> int:
        """Copy it into the data folder. Returns its number of rows."""
        self._source.fetch()
        return len(self.rows())

    def rows(self) -> list[Row]:
        """With their columns under the usual names."""
        if not (rows := self._source.rows()):
            raise InputError(f"{self.settings.path or self.name} has no rows")
        named: dict[str, str] = {str(role): column for role, column in self.settings.columns.items()}
        for column in named.values():
            if not any(column in row for row in rows):
                raise unknown(f"{rows[0].origin}: column", column, rows[0])
        columns = {*rows[0].file.columns, *named}
        has_answers = columns.intersection((*_GOLD_COLUMNS, *RESPONSES, *CHATS, "reward_model", "extra_info"))
        if not has_answers and (classes := [column for column in CLASSES if column in columns]):
            named["answer"] = classes[0]
        if named:
            rows = [_renamed(row, named) for row in rows]
        return with_options(rows) if self.settings.path else rows

    def training_set(self, rewarded: bool, reward: str | None = None) -> TrainingSet:
        rows = self.rows()
        held, grader = self._held_out(rows), None
        if rewarded:
            rows, grader = self._graded(rows, reward)
            if grader is None:
                raise InputError(
                    f"GRPO needs a reward, and {self.name} has no answers: set grpo.reward to module:function"
                )
        kept = [row for place, row in enumerate(rows) if place not in held]
        examples, unused = self._examples(kept, grader, drops_odd_answers=True)
        if 2 * len(self._odd) > len(kept):
            raise InputError(self._odd[0])
        dropped, validation = len(kept) - len(examples), []
        if held and not rewarded:
            validation = sample(self._examples([rows[place] for place in sorted(held)], None)[0], None)
        if self.settings.limit:
            examples = sample(examples, self.settings.limit)
        return TrainingSet(
            self.name,
            tuple(examples),
            grader,
            dropped,
            unused,
            tuple(validation),
            tuple(self._odd),
            self._source.revisions,
        )

    def benchmark(self, caps: Caps) -> Benchmark:
        """Its own settings win over the sweep's caps. Of `data`, it is the held-out rows."""
        rows, entry, settings = self.rows(), self._entry, self.settings
        held = self._held_out(rows)
        rows, grader = self._graded(rows)
        limit = caps.limit or (None if settings.path or caps.takes_all else entry.limit or caps.default_limit)
        if isinstance(settings, DataSettings):
            settings, limit = BenchmarkSettings(name=f"{self.name}_holdout"), None
            rows = [rows[place] for place in sorted(held)]
        assert isinstance(settings, BenchmarkSettings)
        examples, unused = self._examples(rows, grader)
        if self.settings.path or self._holdout:
            max_tokens = caps.max_tokens or self._room_for_a_reply(rows, examples, grader, caps.longest_taught)
        else:
            max_tokens = min(entry.max_tokens, caps.max_tokens or entry.max_tokens)
        if grader and self._of_release:
            grader = Grader.named(grader.name, of_release=True)
        ordered = sample(examples, None)
        questions = ordered[: settings.limit or limit]
        temperature = entry.temperature if settings.temperature is None else settings.temperature
        if (settings.samples or 1) > 1 and not temperature:
            raise InputError(f"{self.name}: {settings.samples} samples at temperature 0 would all be the same")
        return Benchmark(
            settings.name or self.name,
            tuple(questions),
            weights_of(questions),
            grader or Grader.named(LIKELIHOOD),
            settings.samples or (min(entry.samples, caps.samples or entry.samples) if temperature else 1),
            temperature,
            settings.max_tokens or max_tokens,
            entry.bare_for_base,
            entry.synthetic,
            len(rows) - len(examples),
            unused,
            settings.max_drop,
            tuple(ordered[len(questions) :]),
            None if self.settings.path or self._holdout else SIZES.get(self.name),
            self._source.revisions,
        )

    def _room_for_a_reply(
        self, rows: Sequence[Row], questions: Sequence[Example], grader: Grader | None, longest_taught: int
    ) -> int:
        """A power of two that holds the longest answer or reply. No text has more tokens than bytes."""
        if grader is None:
            return REASONING_TOKENS
        if grader.name == BEHAVIOUR:
            return BENCHMARKS["everyday"].max_tokens
        replies = [turn for _, (chat, _) in _usable(rows, self._conversation) for turn in chat if turn.is_target]
        answers = [answer_in(question.gold) or "" for question in questions]
        longest = max(longest_taught, *map(size_of, replies), *(len(answer.encode()) for answer in answers))
        least = BARE_ANSWER_TOKENS if grader.name in OF_BARE_ANSWERS else REASONING_TOKENS
        return min(MOST_TOKENS, max(least, 2 ** longest.bit_length()))

    def conversations(self) -> list[Example]:
        """The rows that are not held out, in a shuffled order. Each has its reply, if it has one."""
        rows = self.rows()
        held, chats = self._held_out(rows), _usable(rows, self._conversation)
        examples = [Example(chat, {}, asked, rows[place].origin) for place, (chat, asked) in chats if place not in held]
        return sample(examples, self.settings.limit)

    def _conversation(self, row: Row) -> tuple[tuple[Message, ...], str]:
        try:
            return self._reader.conversation(row, with_reply=True)
        except NoReplyError:  # it can still be a prompt
            return self._reader.conversation(row, with_reply=False)

    def _examples(
        self, rows: Sequence[Row], grader: Grader | None, drops_odd_answers: bool = False
    ) -> tuple[list[Example], tuple[str, ...]]:
        """With a grader they end before the reply; without one they hold it. Also gives a file's unused fields."""

        def example(row: Row) -> Example:
            of_replies = grader is not None and not row.sources("tool_calls")
            messages, question = self._reader.conversation(row, with_reply=grader is None or of_replies)
            if grader and of_replies:
                messages = messages[: _graded_turn(messages, grader.name == "tool_call")]
            if grader and self._release_turn:
                messages = (self._release_turn(row),)
            group = row[self._entry.group_by] if self._entry.group_by else ""
            try:
                return Example(messages, grader.gold(row) if grader else {}, question, row.origin, group)
            except RowError as error:
                if isinstance(error, BlankError) or not drops_odd_answers:
                    raise
                self._odd.append(f"{row.origin}: {error}")
                raise BlankError(str(error)) from error

        self._odd.clear()
        for row in rows:  # what is unused is what this reading leaves
            row.read.clear()
            row.read.update(CONVERSATION_IDS if self._holdout else ())
        usable = dict(_usable(rows, example))
        return list(usable.values()), _unused([rows[place] for place in usable]) if self.settings.path else ()

    def _graded(self, rows: list[Row], name: str | None = None) -> tuple[list[Row], Grader | None]:
        """The grader, and the rows with all that it needs. In a file with no answers, the replies can be those."""
        name = name or self.settings.grader or self._entry.grader
        if of_replies := self._takes_replies_as_answers(rows, name):
            answered = dict(_usable(rows, self._with_reply_as_answer))
            rows = [answered.get(place, row.with_cell("answer", None, ())) for place, row in enumerate(rows)]
        if not name and not self._holdout and _are_prompts_alone(rows):
            name = BEHAVIOUR
        if (name := name or grader_for(rows, of_replies)) == LIKELIHOOD:
            return rows, None
        grader = Grader.named(name)
        return list(grader.completed(rows)), grader

    def _takes_replies_as_answers(self, rows: Sequence[Row], grader: str | None) -> bool:
        if (
            ":" in (grader or "")
            or grader in (LIKELIHOOD, BEHAVIOUR, "instruction")
            or (grader == "math" and "solution" in rows[0])
        ):
            return False
        if not any(column in row for row in rows for column in _GOLD_COLUMNS):
            return bool(self._holdout or grader or any(row.peek("tools", "functions") for row in rows))
        # Held-out rows test what training teaches, and a label that the replies do not give is about something else.
        replied = [row for row in rows if row.peek(*RESPONSES, *CHATS) and not is_blank(row.peek("label"))]
        given = sum(fold(str(row.peek("label"))) in fold(str(row.peek(*RESPONSES, *CHATS))) for row in replied)
        has_only_labels = not any(column in row for row in rows for column in _GOLD_COLUMNS if column != "label")
        return bool(self._holdout and not grader and has_only_labels and 2 * given < len(replied))

    def _with_reply_as_answer(self, row: Row) -> Row:
        messages, _ = self._reader.conversation(row, with_reply=True)
        row = row.with_cell("tool_calls", messages[_graded_turn(messages, True)].calls, ())
        reply = split_thinking(messages[_graded_turn(messages, False)].content, is_open=True)[1]
        return row.with_cell("answer", reply, [column for column in RESPONSES if column in row][:1])

    def _held_out(self, rows: Sequence[Row]) -> set[int]:
        """Their places. They are the same for SFT, for GRPO and for the benchmark."""
        if not self._holdout:
            return set()
        usable = dict(_usable(rows, self._conversation))
        places, (chats, questions) = list(usable), zip(*usable.values(), strict=True)
        if (count := rows_to_hold_out(self._holdout, len(places))) >= len(places):
            raise InputError(f"data.holdout is {count}, and {self.name} has only {len(places)} usable rows")
        ids = [
            [(x, str(rows[place].peek(x))) for x in CONVERSATION_IDS if not is_blank(rows[place].peek(x))]
            for place in places
        ]
        if not (held := hold_out(groups_of(chats, questions, ids), count)):
            raise InputError(
                f"data.holdout: each row of {self.name} repeats, or shares a conversation with, {count} others "
                "or more, so none can be set aside; raise it, or name a `target`"
            )
        return {places[number] for number in held}


def _usable(rows: Sequence[Row], read: Callable[[Row], T]) -> Iterator[tuple[int, T]]:
    """What is read of each row, with its place. One with an empty cell is left out; any other fault is an error."""
    first_blank, found = "", False
    for place, row in enumerate(rows):
        try:
            yield place, read(row)
            found = True
        except BlankError as error:
            first_blank = first_blank or f"{row.origin}: {error}"
        except RowError as error:
            raise InputError(f"{row.origin}: {error}") from error
    if not found:
        raise InputError(f"no row can be used; {first_blank}")


def _are_prompts_alone(rows: Sequence[Row]) -> bool:
    """Any other column, bar an id or a system prompt, could be an answer under a name that is not known."""
    chats = (as_structure(row.peek(*CHATS, "prompt")) for row in rows)
    last_turns = (chat[-1] for chat in chats if isinstance(chat, list) and chat and isinstance(chat[-1], dict))
    has_replies = any(turn.get("role", turn.get("from")) not in ("user", "human") for turn in last_turns)
    others = {source for row in rows for column in row for source in row.sources(column)}
    others -= {*PROMPTS, *CHATS, *rows[0].sources("prompt"), *rows[0].sources("messages"), "system"}
    return not has_replies and all(re.fullmatch(r"(.*_)?(id|index|key|no)", column) for column in others)


def size_of(turn: Message) -> int:
    """In bytes, with its reasoning and its calls."""
    return len((turn.content + turn.details).encode())


def _renamed(row: Row, named: dict[str, str]) -> Row:
    view = row
    for role, column in named.items():
        view = view.with_cell(role, row.peek(column), [column if column in list(row) else fold(column)], _RIVALS[role])
    return view


def _graded_turn(messages: Sequence[Message], by_calls: bool) -> int:
    """The place of the last supervised turn; `by_calls`, of the last that calls a tool if any does."""
    targets = [place for place, message in enumerate(messages) if message.is_target]
    return max(targets, key=lambda place: (by_calls and bool(messages[place].calls), place))


def _unused(rows: Sequence[Row]) -> tuple[str, ...]:
    return tuple(sorted({*(field for row in rows for field in row.unused()), *rows[0].file.unnamed}))


def weights_of(questions: Sequence[Example]) -> tuple[float, ...]:
    """Every group counts the same."""
    sizes = Counter(question.group for question in questions)
    return tuple(weight_of(x.gold) / sizes[x.group] for x in questions)


def sample(examples: Sequence[Example], limit: int | None) -> list[Example]:
    """A shuffle that depends on the content alone and takes from each group in turn."""
    seen: Counter[str] = Counter()
    turns = []
    for example in sorted(examples, key=lambda example: key_of(as_data(example.messages))):
        turns.append((seen[example.group], example))
        seen[example.group] += 1
    return [example for _, example in sorted(turns, key=lambda turn: turn[0])][:limit]
