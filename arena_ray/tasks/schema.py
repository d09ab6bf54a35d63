"""A file's schema: what each of its columns is for. It is inferred once, and then applied to every row."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from typing import Any, Self

import regex

from arena_ray.errors import unknown
from arena_ray.models.instruction import SLOT
from arena_ray.models.message import Message
from arena_ray.tasks import names
from arena_ray.tasks.answers import AnswerColumn
from arena_ray.tasks.options import Options, lettered
from arena_ray.tasks.row import (
    BlankError,
    RejectedError,
    Row,
    RowError,
    TotalError,
    as_structure,
    as_text,
    fold,
    is_blank,
)
from arena_ray.tasks.task import TaskSettings
from arena_ray.tasks.turns import are_records, are_turns, read_history, read_tools, read_turns, reasoning_in

Columns = tuple[str, ...]
"""A row has one of them. There are several only where a file's rows differ."""
Conversation = tuple[tuple[Message, ...], str]
"""With all that the user asks in it."""

_GOOD = "true 1 +1 yes y up thumbs_up \N{THUMBS UP SIGN} good positive like correct accepted approved pass"
_BAD = "false 0 -1 no n down thumbs_down \N{THUMBS DOWN SIGN} bad negative dislike incorrect rejected fail"
TRUTH = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
"""The marks that say whether a row's reply is to be learnt."""


@dataclass(frozen=True)
class Schema:
    """Which of a file's columns hold the prompt, the reply, the answer and the rest."""

    chat: Columns
    prompt: Columns
    taught_prompt: Columns
    """verl's files have another prompt for SFT."""
    contexts: Columns
    history: Columns
    system: Columns
    tools: Columns
    reply: Columns
    answer: AnswerColumn
    keep: Columns
    """Whether a row's reply is one to learn, as in KTO's files."""
    groups: Columns
    ignored: Columns
    named: Mapping[str, str]
    """By role, the columns that the user or a class's name picked."""
    template: str | None
    """For the last user turn. `{column}` takes a cell, and `{prompt}` the row's own question."""
    is_users: bool
    """Then indentation is kept, and every column that can have a part in the chat gets it."""
    instruction: str | None = None
    """A system prompt for every row. A row's own follows it."""

    @classmethod
    def infer(cls, rows: Sequence[Row], settings: TaskSettings, template: str | None = None) -> Self:
        shapes = list({frozenset(row): row for row in rows}.values())
        is_users = settings.path is not None
        named = {str(role): str(column) for role, column in settings.columns.items()}
        for column in (*named.values(), *filter(None, [settings.group_by]), *settings.ignore):
            if not any(column in row for row in shapes):
                raise unknown(f"{rows[0].origin}: column", column, rows[0])

        def columns(usual: Sequence[str], role: str = "", other_than: Collection[str] = ()) -> Columns:
            free = [name for name in usual if name not in map(fold, (*settings.ignore, *other_than))]
            firsts = {next((name for name in free if name in row), None) for row in shapes}
            return (named[role],) if role in named else tuple(name for name in free if name in firsts)

        chat = () if "prompt" in named else columns(names.CHATS, "messages")
        is_all_chats = all(any(column in row for column in chat) for row in shapes)
        prompt = () if is_all_chats and template is None else columns(names.PROMPTS, "prompt", named.values())
        reply = columns((*names.RESPONSES, "extra_info.answer"), "response")
        keep = columns(("kto_tag", "label") if reply == ("completion",) else ("kto_tag",), "keep")
        if "keep" not in named and not all(str(row.any_of(*keep)).lower() in ("true", "false") for row in rows):
            keep = ()
        has_replies = chat or (reply and (prompt or template))  # a reply to nothing is one for `score` to grade
        if not (has_replies or columns((*names.OPTION_ANSWERS, "answers", "instruction_id_list"), "answer")):
            named.update(zip(["answer"], columns(names.CLASSES), strict=False))
        answers = columns((*names.OPTION_ANSWERS, "answers"), "answer", keep)
        options = Options.infer(rows, named.get("options"), answers) if is_users or columns(["options"]) else None
        answer = AnswerColumn(answers, options)
        if is_users:
            asking = (*prompt, *chat, *_slots_of(template))
            answer = AnswerColumn.infer(rows, answers, options, settings.grader, _some_questions(rows, asking))
        taken = {*map(fold, named.values()), *prompt[:1], *_slots_of(template)}
        return cls(
            chat=chat,
            prompt=prompt,
            taught_prompt=() if {"prompt", "messages"} & set(named) else columns(["extra_info.question"]),
            contexts=tuple(
                x for x in names.CONTEXTS if is_users and x not in taken and _holds_text(rows, columns([x]))
            ),
            history=columns(names.HISTORIES) if is_users else (),
            system=columns(names.SYSTEMS),
            tools=tuple(x for x in columns(("tools", "functions")) if any(are_records(row.get(x)) for row in rows)),
            reply=reply or (columns(["answer"]) if answers == ("answer_idx",) else ()),
            answer=answer,
            keep=keep,
            groups=(*filter(None, [settings.group_by]), *(x for x in names.CONVERSATION_IDS if columns([x]))),
            ignored=tuple(map(fold, settings.ignore)),
            named=named,
            template=template,
            is_users=is_users,
        )

    def asks_with(self) -> set[str]:
        """The columns that have a part in a row's question."""
        asked = self.prompt if self.template is None or "prompt" in _slots_of(self.template) else ()
        options = self.answer.options.columns if self.answer.options else ()
        around = *self.contexts, *self.history, *self.system, *self.tools, *self.keep
        return {*self.chat, *asked, *options, *around, *_slots_of(self.template)}

    def for_asking(self) -> dict[str, Any]:
        """Returns the settings of a task that decide a row's question."""
        columns = {role: column for role, column in self.named.items() if role in ("messages", "options")}
        if self.prompt and not self.chat:
            columns["prompt"] = self.prompt[0]
        return {"columns": columns, "ignore": list(self.ignored), "prompt": self.template}

    def template_of(self, rows: Sequence[Row]) -> str | None:
        """Returns the words that a model's user must put around their own text, with a `{column}` for that text."""
        if self.template is not None or not (self.contexts and self.prompt):
            return self.template
        prompts = {str(row.any_of(*self.prompt)).strip() for row in rows}
        opening = prompts.pop() if len(prompts) == 1 and len(rows) > 1 else f"{{{self.prompt[0]}}}"
        return "\n\n".join([opening, *(f"{{{column}}}" for column in self.contexts)])

    def for_grading(self, row: Row) -> Row:
        """With its answer and options as graders take them."""
        cells = {role: row.get(column) for role, column in self.named.items()}
        if options := self.answer.options:
            cells["options"] = options.listed(row)
        own = next((x for x in self.answer.columns if x in row), None)
        answer = self.answer.of(row)
        is_as_it_lies = own in ("answer_idx", *names.ANSWERS, "answers") and row[own] == answer
        if self.answer.columns and not is_as_it_lies:
            cells["answer_idx" if own == "answer_idx" else "answer"] = answer
        rivals = ("answer_idx", "target") if "answer" in self.named else ()
        return row.with_cells(cells, without=(*self.keep, *self.ignored, *rivals))

    def conversation(self, row: Row, with_reply: bool) -> Conversation:
        """It ends with the row's reply, if that is wanted and there is one, or else just before a reply."""
        if self.keep and with_reply and not _is_true(row.any_of(*self.keep)):
            raise RejectedError(f"its {self.keep[0]} is false")
        messages = self._instructed(self._turns(row, with_reply))
        for place, _ in takewhile(lambda turn: turn[1].role != "user", enumerate(messages)):
            if messages[place].is_target:  # a greeting, which answers nothing
                messages[place] = replace(messages[place], supervised=False)
        if with_reply and messages[-1].role != "assistant":
            messages += self._replies(row, has_replied=any(turn.role == "assistant" for turn in messages))
        if with_reply and messages[-1].role == "assistant" and not any(turn.is_target for turn in messages):
            raise RejectedError("all of its replies are marked as not to be trained on")
        while not with_reply and messages and messages[-1].role == "assistant":
            messages.pop()
        if not (asked := [place for place, message in enumerate(messages) if message.role == "user"]):
            raise RowError("its conversation has no user turn")
        questions = [messages[place].content for place in asked]
        content = messages[asked[-1]].content
        if self.template is not None:
            content, questions[-1] = self._filled(self.template, row, questions[-1])
        if self.is_users and not all(text in content for text in self._options(row).values()):
            content += self._listed(row)
        messages[asked[-1]] = Message("user", content)
        if tools := read_tools(row.any_of(*self.tools), row.file.pads_records):
            messages[0] = messages[0].changed(tools=tools)
        return tuple(messages), "\n".join(questions)

    def _instructed(self, turns: list[Message]) -> list[Message]:
        if self.instruction is None:
            return turns
        if turns[0].role != "system":
            return [Message("system", self.instruction), *turns]
        return [turns[0].changed(content=f"{self.instruction}\n\n{turns[0].content}"), *turns[1:]]

    def _text(self, value: Any, what: str) -> str:
        return as_text(value, what, indented=self.is_users)

    def _turns(self, row: Row, with_reply: bool) -> list[Message]:
        if with_reply and self.taught_prompt:
            return [Message("user", as_text(row.any_of(*self.taught_prompt), "question"))]
        how = (row.file.pads_records, self.is_users)
        prompt = row.any_of(*self.prompt)
        if any(column in row for column in self.chat) or (self.chat and prompt is None):
            turns = read_turns(as_structure(row.any_of(*self.chat)), *how)
        elif are_turns(asked := as_structure(prompt)):
            replies = as_structure(row.any_of(*self.reply))
            turns = read_turns(asked + replies if are_turns(replies) else asked, *how)
        elif self.template is not None and not (self.prompt and "prompt" in _slots_of(self.template)):
            turns = [Message("user", "")]
        else:
            turns = [Message("user", self._question(row, prompt if self.prompt else row.first(*names.PROMPTS)))]
        turns = [*read_history(row.any_of(*self.history), *how), *turns]
        if turns[0].role == "system" or is_blank(system := row.any_of(*self.system)):
            return turns
        return [Message("system", as_text(system, "system prompt")), *turns]

    def _replies(self, row: Row, has_replied: bool) -> Iterator[Message]:
        """Without a reply of its own, a row teaches its answer. A chat's label is about the replies that it has."""
        if self.reply:
            reply = row.any_of(*self.reply)
        elif self.answer.columns and not (has_replied and not self.history and "answer" not in row):
            reply = self.answer.as_reply(row)
        else:
            return
        is_json = isinstance(reply, dict) or (isinstance(reply, list) and all(isinstance(x, dict) for x in reply))
        text = json.dumps(reply, ensure_ascii=False) if is_json else self._text(reply, "response")
        yield Message.of("assistant", text, reasoning_content=reasoning_in(row) if self.is_users else None)

    def _question(self, row: Row, prompt: Any) -> str:
        """With its context and its options, unless the template places those itself."""
        question = self._text(prompt, "prompt")
        if self.answer.is_numeric and re.fullmatch(r"(?i)(grand |sub)?(totals?|sum):?", question):
            raise TotalError("it is a spreadsheet's total, and no question")
        for column in self.contexts:
            context = row.get(column)
            passages = context if isinstance(context, list) else [context]
            texts = [self._text(passage, column) for passage in passages if not is_blank(passage)]
            is_alpaca = column == "input" and "instruction" in self.prompt
            question += "".join(f"\n\n{text}" for text in texts if is_alpaca or text not in question)
        options = self.answer.options
        return question + ("" if not options or _slots_of(self.template) & {*options.columns} else self._listed(row))

    def _options(self, row: Row) -> dict[str, str]:
        listed = self.answer.options and self.answer.options.listed(row)
        return {} if is_blank(listed) else lettered(listed)

    def _listed(self, row: Row) -> str:
        return "".join(f"\n{letter}. {text}" for letter, text in self._options(row).items())

    def _filled(self, template: str, row: Row, question: str) -> tuple[str, str]:
        """The turn, and its bare question: `{prompt}`, or else all from the first cell to the last.

        LaTeX's braces stay.
        """
        filled: list[regex.Match[str]] = []

        def value(found: regex.Match[str]) -> str:
            command, column = found[1] or "", found[2]
            if column == "prompt" and question:
                return command + question
            if command and column not in row:
                return found[0]
            filled.append(found)
            if fold(column) in ("options", "choices") and self._options(row):
                return command + self._listed(row).lstrip()
            cell = row.first(self.named.get(column, column))
            if is_blank(cell) and fold(column) in self.prompt:
                raise BlankError("its prompt is empty")
            return command + ("" if is_blank(cell) else self._text(cell, column))

        text = SLOT.sub(value, template)
        part = text[filled[0].start() : len(text) - len(template) + filled[-1].end()] if filled else text
        return self._text(text, "prompt"), question if question and "{prompt}" in template else part


@lru_cache(64)
def _slots_of(template: str | None) -> set[str]:
    return {fold(column) for _, column in SLOT.findall(template or "")}


def _some_questions(rows: Sequence[Row], columns: Columns) -> list[str]:
    return [" ".join(str(row.get(column, "")) for column in columns) for row in rows[:1000]]


def _holds_text(rows: Sequence[Row], columns: Columns) -> bool:
    cells = (row.any_of(*columns) for row in rows if columns)
    parts = [part for cell in cells for part in (cell if isinstance(cell, list) else [cell])]
    return bool(parts) and not any(isinstance(part, list | dict) for part in parts)


def _is_true(cell: Any) -> bool:
    if (text := as_text(cell, "mark").casefold()) not in TRUTH:
        raise RowError(f"whether to keep it is marked by '{text[:40]}', which is neither true nor false")
    return TRUTH[text]
