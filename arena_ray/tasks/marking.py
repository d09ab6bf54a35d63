"""How a file's rows are graded: by which grader, and against their column of answers or their own replies."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from arena_ray.errors import InputError
from arena_ray.models.message import Message
from arena_ray.tasks import gym, names
from arena_ray.tasks.graders import BEHAVIOUR, LIKELIHOOD, Grader, kind_of
from arena_ray.tasks.graders.inference import grader_for
from arena_ray.tasks.graders.users import UsersGrader
from arena_ray.tasks.row import Row, RowError, as_structure, as_text, fold, is_blank
from arena_ray.tasks.schema import Schema
from arena_ray.tasks.shapes import are_short
from arena_ray.tasks.task import EnvironmentSettings, Example
from arena_ray.tasks.turns import are_turns

SHARE_OF_CALLS = 0.1
"""Beside free text, so many rows that call tools make that the task. Fewer are each graded by their calls."""
_OWN_COLUMNS = ("instruction_id_list", "kwargs", "tool_calls", "wrong", "topic", "pattern", "other_topics", gym.ENTRY)

Purpose = Literal["holdout", "target", "general", "reward"]
"""What a file's rows are graded for."""


@dataclass(frozen=True)
class Marking:
    """A file's grader, with the right answer that it is given for each row."""

    grader: Grader
    rows: Sequence[Row]
    schema: Schema
    replied: Mapping[int, Row]
    """Where the replies are the answers: each row with its reply as its answer, and its calls."""
    shared: Mapping[str, Any]
    """What the grader needs to know of the whole file, such as its labels."""

    @property
    def of_replies(self) -> bool:
        return bool(self.replied)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that it reads."""
        of_answers = self.schema.answer.columns
        if not of_answers and self.grader.name == "math":
            of_answers = ("solution",)
        own = _OWN_COLUMNS if self.grader.kind.needs_own_columns else ()
        return own if self.of_replies else of_answers + own

    def asked(self, chat: Sequence[Message]) -> tuple[Message, ...]:
        return tuple(chat[: graded_turn(chat, by_calls=True)])

    def gold(self, place: int) -> tuple[dict[str, Any], str]:
        """With the answer as a reply. A row that calls a tool is graded by its calls, whatever the others are."""
        row = self.replied[place] if self.of_replies else self.schema.for_grading(self.rows[place])
        if self.grader.kind.needs_whole_row:
            return self.grader.gold(row.with_cells(self.shared)), ""
        if self.grader.name == "tool_call" or (self.of_replies and row["tool_calls"]):
            return Grader.named("tool_call").gold(row), ""
        gold = self.grader.gold(row.with_cells(self.shared))
        if not (self.schema.is_users and self.grader.kind.needs_answers):
            return gold, ""
        if self.of_replies or not self.schema.answer.columns:
            return gold, as_text(row.first("answer", "solution"), "answer")
        cell = self.schema.answer.as_reply(self.rows[place])
        return gold, as_text(cell, "answer")

    @cached_property
    def labels(self) -> dict[int, tuple[str, ...]]:
        """Each row's labels by its place, if the answers are labels. A row that cannot be read is told of elsewhere."""
        labels = {}
        if "label_set" in self.shared:
            for place in self.replied or range(len(self.rows)):
                with suppress(RowError, KeyError):
                    gold, _ = self.gold(place)
                    labels[place] = tuple(gold["set"]) if "set" in gold else (gold["answer"],)
        return labels


def graded_turn(chat: Sequence[Message], by_calls: bool) -> int | None:
    """The place of the last supervised turn; `by_calls`, of the last that calls a tool if any does."""
    targets = [place for place, turn in enumerate(chat) if turn.is_target]
    return max(targets, key=lambda x: (by_calls and bool(chat[x].details and chat[x].calls), x), default=None)


def marking_of(
    rows: Sequence[Row],
    schema: Schema,
    name: str | None,
    use: Purpose,
    chats: Callable[[], Mapping[int, Example]],
    environment: EnvironmentSettings | None = None,
) -> Marking:
    """`name` is the grader, if the sweep names one."""
    if environment:
        name = environment.with_rewards(name)
    is_named, is_held_out = name is not None, use == "holdout"
    replied = {}
    if _takes_replies(rows, schema, name, use):
        for place, example in chats().items():
            if (turn := graded_turn(example.messages, by_calls=True)) is not None:
                calls = example.messages[turn].calls if example.messages[turn].details else []
                replied[place] = rows[place].with_cells(
                    {"answer": example.taught, "tool_calls": calls}, without=("answer_idx", "target")
                )
    graded = [row for row in replied.values() if not row["tool_calls"]] if replied else _for_grading(rows, schema)
    if name is None and replied:
        name = _grader_of_replies(graded, [chats()[place] for place in replied], is_held_out)
    elif name is None:
        is_alone = not is_held_out and _are_prompts_alone(rows, schema, chats)
        name = BEHAVIOUR if is_alone else grader_for(graded, schema.answer)
        if is_held_out and not _is_long_text(name) and schema.answer.columns:
            _require_variety([str(row.any_of(*names.OPTION_ANSWERS, "answers")) for row in graded], rows[0].origin)
    if use == "general" and not is_named and _is_long_text(name):
        name = LIKELIHOOD
    has_chats = bool(schema.chat) or are_turns(as_structure(rows[0].any_of(*schema.prompt)))
    grader = Grader.named(name).for_file((graded or rows)[0], has_chats)
    if isinstance(grader, UsersGrader) and environment:
        grader = grader.in_environment(environment.max_turns, environment.tool_seconds)
    elif isinstance(grader, UsersGrader):
        grader.require_no_environment()
    return Marking(grader, rows, schema, replied, grader.of_the_file(graded))


def _is_long_text(grader: str) -> bool:
    return kind_of(grader).is_like_its_answer or kind_of(grader).is_likelihood


def _for_grading(rows: Sequence[Row], schema: Schema) -> list[Row]:
    """A row that cannot be read is told of when its turn comes."""
    graded = []
    for row in rows:
        with suppress(RowError):
            graded.append(schema.for_grading(row))
    return graded


def _takes_replies(rows: Sequence[Row], schema: Schema, grader: str | None, use: Purpose) -> bool:
    if (grader and not kind_of(grader).needs_answers) or (grader == "math" and schema.reply == ("solution",)):
        return False
    if not schema.answer.columns:
        has_own = any(column in rows[0] for column in ("instruction_id_list", "tool_calls"))
        return bool((use in ("holdout", "target") or grader or schema.tools) and not has_own)
    # Held-out rows test what training teaches, and a label that the replies do not give is about something else.
    pairs = [(row.get("label"), row.any_of(*schema.reply, *schema.chat)) for row in rows[:1000]]
    is_given = [fold(str(label)) in fold(str(reply)) for label, reply in pairs if reply and not is_blank(label)]
    return use == "holdout" and not grader and schema.answer.columns == ("label",) and 2 * sum(is_given) < len(is_given)


def _grader_of_replies(texts: Sequence[Row], chats: Sequence[Example], is_held_out: bool) -> str:
    """`texts` are the rows that call no tool."""
    name = grader_for(texts, None)
    share_of_calls = 1 - len(texts) / len(chats)
    if share_of_calls >= (SHARE_OF_CALLS if _is_long_text(name) else 0.5 if name == "exact" else 1):
        return "tool_call"
    last = [row["answer"] for row in texts]
    if is_held_out and last and (are_short(last) or not _is_long_text(name)):
        earlier = {turn.content for x in chats for turn in x.messages[:-1] if turn.is_target}
        if name == "label" and len(earlier) > max(len(chats) / 2, len(set(last))):
            last = last[:1] * len(last)  # a few sign-offs, after replies that differ
        _require_variety(last, chats[0].origin)
    return name


def _require_variety(answers: Sequence[str], origin: str) -> None:
    if len(answers) > 1 and len({answer.strip().casefold() for answer in answers}) == 1:
        raise InputError(
            f"{origin}: the rows end with a constant answer, such as {answers[0][:80]!r}, so a model that says only "
            "that would score full marks. Remove a sign-off, or set `grader: chrf` to score every reply"
        )


def _are_prompts_alone(rows: Sequence[Row], schema: Schema, chats: Callable[[], Mapping[int, Example]]) -> bool:
    """Any other column, bar an id, could be an answer under a name that is not known."""
    others = {column for row in rows for column in row} - set(map(fold, schema.asks_with()))
    if not all(re.fullmatch(names.IDS, column) for column in others):
        return False
    return all(example.messages[-1].role != "assistant" for example in chats().values())
