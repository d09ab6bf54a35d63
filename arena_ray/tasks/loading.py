"""From a sweep file's few lines to a training set or a benchmark. A task reads its rows once, for all its uses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from heapq import nlargest
from typing import Any

from arena_ray.errors import InputError
from arena_ray.models.message import Message
from arena_ray.models.questions import ChatPrompt
from arena_ray.models.thinking import split_thinking
from arena_ray.store.keys import key_of
from arena_ray.tasks import gym
from arena_ray.tasks.catalog import BENCHMARKS, SIZES
from arena_ray.tasks.files import name_of
from arena_ray.tasks.graders import JUDGE, Grader
from arena_ray.tasks.graders.environment import tools_of
from arena_ray.tasks.graders.judge import with_question
from arena_ray.tasks.groups import groups_of, hold_out, rows_to_hold_out
from arena_ray.tasks.guessing import guess_columns
from arena_ray.tasks.marking import Marking, Purpose, graded_turn, marking_of
from arena_ray.tasks.names import REASONING
from arena_ray.tasks.open_ended import with_all_references, with_earlier_replies
from arena_ray.tasks.ordering import balanced, sample, weights_of
from arena_ray.tasks.row import BlankError, FileFacts, Row, RowError, is_blank, with_progress
from arena_ray.tasks.schema import Schema
from arena_ray.tasks.shapes import are_labels, are_uneven
from arena_ray.tasks.sources import Locations, RowSource
from arena_ray.tasks.task import (
    Benchmark,
    BenchmarkSettings,
    Caps,
    DataSettings,
    EnvironmentSettings,
    Example,
    TaskSettings,
    TrainingSet,
)
from arena_ray.tasks.unused import require_idle, unused_in

BARE_ANSWER_TOKENS, REASONING_TOKENS, MOST_TOKENS = 32, 512, 8192
TEACHERS_COLUMN = "teachers_answer"

Examples = dict[int, Example]
"""By their rows' places."""
Dropped = list[tuple[str, str]]


class Task:
    """A file or a shipped task, which can serve as a training set and as a benchmark."""

    def __init__(
        self,
        settings: TaskSettings,
        locations: Locations,
        of_release: bool = False,
        guesses: bool = False,
        instruction: str | None = None,
    ) -> None:
        """`of_release` asks and grades as the paper's release does. `guesses` finds columns by what they hold."""
        self._guesses = guesses and settings.path is not None
        self.settings = settings.with_columns({})
        self._instruction = instruction
        self._markings: dict[tuple[str | None, Purpose, EnvironmentSettings | None], Marking] = {}
        self._source = RowSource(self.settings, locations)
        self._locations = locations
        self._of_release = of_release
        self._is_taught = False
        self.name = settings.name or name_of(settings.paths[0].removeprefix(gym.PREFIX))
        self._entry = self._source.entry
        self._holdout = getattr(settings, "holdout", None)
        if settings.grader:
            Grader.named(settings.grader)

    @property
    def revisions(self) -> dict[str, str]:
        """Of what it has read from the Hub."""
        return self._source.revisions

    def fetch(self) -> int:
        """Copy it into the data folder. Returns its number of rows."""
        self._source.fetch()
        return len(self.rows)

    @cached_property
    def rows(self) -> list[Row]:
        if not (rows := self._source.rows()):
            raise InputError(f"{', '.join(self.settings.paths) or self.name} has no rows")
        return rows

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed in reading its files."""
        files = dict.fromkeys(row.file for row in self.rows)
        return tuple(note for file in files for note in file.notes)

    @cached_property
    def schema(self) -> Schema:
        schema = Schema.infer(self.rows, self.settings, self.settings.prompt or self._entry.prompt)
        if self._guesses and (guessed := guess_columns(self.rows, schema, self.settings)):
            self.settings = self.settings.with_columns(guessed)
            schema = Schema.infer(self.rows, self.settings, self.settings.prompt)
        if schema.is_users:
            self._require_like_files(schema)
        return replace(schema, instruction=self._instruction)

    def taught(self, replies: Mapping[tuple[Message, ...], str], settings: TaskSettings) -> "Task":
        """Returns this file of prompts with a teacher's replies, under these settings. A row with none goes."""
        chats, _ = self._chats
        own = {name: getattr(self.settings, name) for name in ("columns", "prompt")}
        settings = settings.model_copy(update=own).with_columns({"response": TEACHERS_COLUMN})
        task = Task(settings, self._locations, self._of_release, instruction=self._instruction)
        answered = [(place, replies[chat.messages]) for place, chat in chats.items() if chat.messages in replies]
        task.rows = [self.rows[place].with_cells({TEACHERS_COLUMN: reply}) for place, reply in answered]
        task._is_taught = True
        return task

    def conversations(self) -> list[Example]:
        """The rows that are not held out, in a shuffled order. Each has its reply, if it has one."""
        return sample([x for place, x in self._chats[0].items() if place not in self._held_out], self.settings.limit)

    @cached_property
    def longest_replies(self) -> list[str]:
        """The few that have the most bytes, each with its reasoning and its calls. The longest is first."""
        turns = (turn for example in self._chats[0].values() for turn in example.messages if turn.is_target)
        return nlargest(16, (turn.content + turn.details for turn in turns), key=lambda text: len(text.encode()))

    @property
    def longest_reply(self) -> int:
        """In bytes."""
        return len("".join(self.longest_replies[:1]).encode())

    def training_set(
        self, rewarded: bool, reward: str | None = None, environment: EnvironmentSettings | None = None
    ) -> TrainingSet:
        marking = self._marking(reward, "reward", environment) if rewarded else None
        validation = []
        if marking and marking.grader.kind.is_likelihood:
            raise InputError(f"GRPO needs a reward, and {self.name} has no answers: give --reward file.py:function")
        if marking:
            places = [place for place in range(len(self.rows)) if place not in self._held_out]
            examples, dropped = self._questions(places, marking, drops_odd_answers=True)
            validation = self._held_out_prompts(marking)
        else:
            examples, dropped = self._with_replies()
            validation = sample([examples[place] for place in self._held_out], None)
            examples = {place: example for place, example in examples.items() if place not in self._held_out}
        rows = self._asked(examples.values(), marking) if marking else list(examples.values())
        rows = sample(rows, self.settings.limit) if self.settings.limit else rows
        grader = marking.grader if marking else None
        unused = self._unused(examples, marking)
        return TrainingSet(
            name=self.name,
            rows=tuple(rows),
            grader=grader,
            dropped=tuple(dropped),
            unused=unused,
            validation=tuple(validation),
            is_users=self.schema.is_users,
            revisions=self.revisions,
            notes=self.notes,
            template=self.schema.template_of(self.rows),
        )

    def _held_out_prompts(self, marking: Marking) -> list[Example]:
        if not self._held_out:
            return []
        examples, _ = self._questions(sorted(self._held_out), marking, drops_odd_answers=True)
        return sample(self._asked(examples.values(), marking), None)

    def benchmark(self, caps: Caps) -> Benchmark:
        """Its own settings win over the sweep's caps. Of `data`, it is the held-out rows."""
        entry = self._entry
        settings = self.settings
        marking = self._marking(None, "target" if caps.is_target else "general")
        limit = caps.limit or (None if settings.path or caps.takes_all else entry.limit or caps.default_limit)
        places: Sequence[int] = range(len(self.rows))
        if isinstance(settings, DataSettings):
            settings = BenchmarkSettings(name=f"{self.name}_holdout")
            limit = None
            places = sorted(self._held_out)
        assert isinstance(settings, BenchmarkSettings)
        if (grader := marking.grader).kind.is_likelihood:
            chats, _ = self._with_replies()
            examples = {place: chats[place] for place in places if place in chats}
        else:
            examples, _ = self._questions(places, marking)
        if self.schema.is_users or self._holdout:
            has_replies = self._holdout or marking.of_replies or self.schema.reply
            longest = max(caps.longest_taught, self.longest_reply if has_replies else 0)
            max_tokens = caps.max_tokens or _room_for_a_reply(examples.values(), grader, longest)
        else:
            max_tokens = min(entry.max_tokens, caps.max_tokens or entry.max_tokens)
        groups = self._held_out or (_keys_of(self._groups(examples)) if self.schema.is_users else {})
        asked = self._asked((replace(x, group=groups.get(place, "")) for place, x in examples.items()), marking)
        ordered = sample(with_all_references(asked) if grader.kind.is_like_its_answer else asked, None)
        if caps.is_target and grader.kind.of_labels and are_uneven([x for own in marking.labels.values() for x in own]):
            ordered = balanced(ordered)
        questions = ordered[: settings.limit or limit]
        temperature = entry.temperature if settings.temperature is None else settings.temperature
        if (settings.samples or 1) > 1 and not temperature:
            raise InputError(f"{self.name}: {settings.samples} samples at temperature 0 would all be the same")
        return Benchmark(
            name=settings.name or self.name,
            questions=tuple(questions),
            weights=weights_of(questions),
            grader=(self._of_release and grader.counterpart()) or grader,
            samples=settings.samples or (min(entry.samples, caps.samples or entry.samples) if temperature else 1),
            temperature=temperature,
            max_tokens=settings.max_tokens or max_tokens,
            bare_for_base=entry.bare_for_base,
            synthetic=entry.synthetic,
            dropped=len(places) - len(examples),
            unused=self._unused(examples, None if grader.kind.is_likelihood else marking),
            max_drop=settings.max_drop,
            spare=tuple(ordered[len(questions) :]),
            size=None if self.schema.is_users or self._holdout else SIZES.get(self.name),
            revisions=self.revisions,
            has_own_size=bool(self._holdout or settings.limit),
            is_held_out=bool(self._holdout),
            is_taught=self._is_taught,
            notes=self.notes,
            template=self.schema.template_of(self.rows),
            reading=self.schema.for_asking(),
        )

    @cached_property
    def _chats(self) -> tuple[Examples, Dropped]:
        """Each row with its reply, if it has one."""

        def read(place: int) -> Example:
            row = self.rows[place]
            chat, question = self.schema.conversation(row, with_reply=True)
            turn = graded_turn(chat, by_calls=False)
            taught = "" if turn is None else split_thinking(chat[turn].content, is_open=True)[1]
            if self.settings.environment:
                chat = _with_tools(chat, tools_of(self.settings.environment.name))
                question = _as_a_problem(question, row)
            return Example(chat, {}, question, row.origin, taught=taught)

        return self._read(range(len(self.rows)), read)

    def _with_replies(self) -> tuple[Examples, Dropped]:
        for place, example in self._chats[0].items():
            if not any(turn.is_target for turn in example.messages):
                problem = "it has no reply: no assistant turn and no column 'response'"
                raise InputError(f"{example.origin}: {problem}, only {', '.join(self.rows[place])}")
        return self._chats

    def _marking(self, reward: str | None, purpose: Purpose, environment: EnvironmentSettings | None = None) -> Marking:
        name = reward or self.settings.grader or (JUDGE if self.settings.rubric else self._entry.grader)
        purpose = "holdout" if self._holdout else purpose
        environment = environment or self.settings.environment
        key = name, purpose, environment
        if key not in self._markings:
            self._markings[key] = marking_of(self.rows, self.schema, name, purpose, lambda: self._chats[0], environment)
        return self._markings[key]

    def _questions(
        self, places: Sequence[int], marking: Marking, drops_odd_answers: bool = False
    ) -> tuple[Examples, Dropped]:
        """They end before the reply, and have what the grader needs."""
        entry = self._entry
        odd: list[str] = []

        def read(place: int) -> Example:
            row = self.rows[place]
            chats = self._chats[0] if self._holdout or marking.of_replies else {}
            if marking.of_replies and place not in chats:
                raise BlankError("its reply is empty")
            if marking.of_replies:
                messages = marking.asked(chats[place].messages)
                question = chats[place].question
            else:
                messages, question = self.schema.conversation(row, with_reply=False)
            if marking.grader.environment:
                messages = _with_tools(ChatPrompt(tuple(messages)).as_prompt(), marking.grader.environment.tools)
                question = _as_a_problem(self.schema.conversation(row, with_reply=False)[1], row)
            if self._of_release and entry.release_turn and not self.settings.prompt:
                messages = (entry.release_turn(row),)
            try:
                gold, answer = marking.gold(place)
            except RowError as error:
                if isinstance(error, BlankError) or not drops_odd_answers:
                    raise
                odd.append(f"{row.origin}: {error}")
                raise _OddAnswerError(str(error)) from error
            gold = marking.grader.with_exchange(gold, messages, partial(self._reply_of, place))
            taught = chats[place].taught if place in chats else ""
            stratum = row[entry.stratum] if entry.stratum else ""
            return Example(messages, gold, question, row.origin, stratum, answer=answer, taught=taught)

        examples, dropped = self._read(places, read)
        if 2 * len(odd) > len(places):
            raise InputError(odd[0])
        return examples, dropped

    def _reply_of(self, place: int) -> str:
        chats, _ = self._chats
        return chats[place].taught if place in chats else ""

    def _asked(self, questions: Iterable[Example], marking: Marking) -> list[Example]:
        """Free text is asked for at every turn of a chat, and a judge is told the question."""
        if marking.grader.kind.of_free_text and marking.of_replies:
            questions = (turn for question in questions for turn in with_earlier_replies(question))
        if not marking.grader.kind.needs_a_judge:
            return list(questions)
        rubric = self.settings.rubric
        return [replace(x, gold=with_question(x.gold, x.messages, rubric)) for x in questions if not x.calls_tools]

    def _read(self, places: Sequence[int], read: Callable[[int], Example]) -> tuple[Examples, Dropped]:
        """A row with an empty cell is left out, and any other fault is an error."""
        examples, dropped = {}, []
        for place in with_progress(places, f"reading {self.name}"):
            try:
                examples[place] = read(place)
            except BlankError as error:
                dropped.append((error.cause, f"{self.rows[place].origin}: {error}"))
            except RowError as error:
                raise InputError(f"{self.rows[place].origin}: {error}") from error
        if not examples:
            raise InputError(f"no row can be used; {dropped[0][1]}")
        return examples, dropped

    def _require_like_files(self, schema: Schema) -> None:
        """Several files are read as one table, so each must have a column that asks and one that answers."""
        files: dict[FileFacts, list[Row]] = defaultdict(list)
        for row in self.rows:
            files[row.file].append(row)
        if len(files) == 1:
            return
        for columns in ((*schema.chat, *schema.prompt), (*schema.chat, *schema.reply, *schema.answer.columns)):
            for rows in files.values():
                if columns and not any(column in row for row in rows for column in columns):
                    raise InputError(
                        f"{rows[0].origin}: this file has the columns {', '.join(rows[0])}, and another has "
                        f"`{columns[0]}`. The files are read as one table, so give their columns the same names"
                    )

    def _unused(self, examples: Examples, marking: Marking | None) -> tuple[str, ...]:
        schema = self.schema
        rows = [self.rows[place] for place in examples]
        if not schema.is_users or (marking and marking.grader.kind.needs_whole_row):
            return ()
        used = {*schema.asks_with(), *schema.groups}
        if marking:
            used.update(marking.columns)
        if marking is None or marking.of_replies:
            used |= {*schema.taught_prompt, *(schema.reply or schema.answer.columns * (not schema.chat)), *REASONING}
        unused = unused_in(rows, used)
        open_to_doubt = set(unused) - set(schema.ignored)
        require_idle(sorted(open_to_doubt), schema, list(zip(rows, examples.values(), strict=True)))
        return unused

    def _groups(self, examples: Examples) -> dict[str, list[int]]:
        places = list(examples)
        rows = [self.rows[place] for place in examples]
        ids = [[(x, str(row[x])) for x in self.schema.groups if not is_blank(row.get(x))] for row in rows]
        compared = list(examples.values())
        if self.settings.environment:  # rows with one prompt may be other problems, by what `reset` is given
            names = [_as_a_problem("", row) for row in rows]
            compared = [Example((Message("user", name),), {}, name, "") for name in names]
        groups = groups_of(compared, ids)
        return {key: [places[number] for number in group] for key, group in groups.items()}

    @cached_property
    def _held_out(self) -> dict[int, str]:
        """Their places, each with its group. They are the same for SFT, for GRPO and for the benchmark."""
        if not self._holdout:
            return {}
        chats, _ = self._chats
        if (count := rows_to_hold_out(self._holdout, len(chats))) >= len(chats):
            raise InputError(f"data.holdout is {count}, and {self.name} has only {len(chats)} usable rows")
        groups = self._groups(chats)
        labels = self._marking(None, "holdout").labels
        held = _keys_of(hold_out(groups, count, {place: labels[place] for place in chats if place in labels}))
        if 2 * len(held) < count:
            largest = max(groups.values(), key=len)
            raise InputError(
                f"data.holdout: {count} rows of {self.name} cannot be set aside, as most rows are near-duplicates "
                f"or belong together in larger groups, such as the {len(largest)} with {chats[largest[0]].origin}. "
                "Raise it, or name a `target`"
            )
        return held


class _OddAnswerError(BlankError):
    """A row's answer cannot be read as the others are."""

    cause = "whose answer cannot be read"


def _with_tools(chat: Sequence[Message], tools: list[dict[str, Any]]) -> tuple[Message, ...]:
    return chat[0].changed(tools=tools), *chat[1:]


def _as_a_problem(question: str, row: Row) -> str:
    """In an environment, two rows ask the same only if all their cells are equal."""
    return f"{question}\n{key_of({name: str(cell) for name, cell in row.items()})}"


def _keys_of(groups: dict[str, list[int]]) -> dict[int, str]:
    return {place: key if len(group) > 1 else "" for key, group in groups.items() for place in group}


def _room_for_a_reply(questions: Iterable[Example], grader: Grader, longest_taught: int) -> int:
    """A power of two that holds the longest answer or reply. No text has more tokens than bytes."""
    if grader.kind.shows_behaviour:
        return BENCHMARKS["everyday"].max_tokens
    sizes = (len(question.answer.encode()) for question in questions)
    least = BARE_ANSWER_TOKENS if grader.kind.of_bare_answers else REASONING_TOKENS
    return min(MOST_TOKENS, max(least, 2 ** max(longest_taught, *sizes).bit_length()))


def with_validation(data: TrainingSet, count: int) -> TrainingSet:
    """So many rows, and at most a fifth, are kept out of training in whole groups."""
    groups = groups_of(data.rows, [()] * len(data.rows))
    replies = [row.taught for row in data.rows]
    labels = {place: [reply] for place, reply in enumerate(replies)} if are_labels(replies) else {}
    if not (held := _keys_of(hold_out(groups, min(count, len(data.rows) // 5), labels))):
        raise InputError(f"{data.name} has too few distinct rows to validate on: set train.lr and train.steps")
    rows = tuple(row for place, row in enumerate(data.rows) if place not in held)
    return replace(data, rows=rows, validation=tuple(data.rows[place] for place in held))
