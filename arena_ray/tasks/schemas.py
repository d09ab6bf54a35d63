"""The layouts that rows come in: chat messages, ShareGPT, Alpaca, verl's, and prompt and response columns."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from arena_ray.models.message import Message
from arena_ray.tasks.names import CHATS, CONTEXTS, PROMPTS, RESPONSES
from arena_ray.tasks.options import options_in
from arena_ray.tasks.row import BlankError, Row, RowError, as_structure, as_text, fold, is_blank
from arena_ray.tasks.turns import read_tools, read_turns, reasoning_in

REPLIES = (*RESPONSES, "extra_info.answer", "answer")
_LABELS = ("label", "target", "answer_idx")
"""These are the reply only where a row has no other."""
_SLOT = re.compile(r"(\\[a-zA-Z]+)?\{(\w[\w .-]*)\}")


class NoReplyError(RowError):
    pass


@dataclass(frozen=True)
class RowReader:
    template: str | None
    """For the last user turn. `{column}` takes a cell, and `{prompt}` the row's own question."""
    as_typed: bool
    """For a user's file: indentation is kept, and every column that can have a part in the chat gets it."""

    def conversation(self, row: Row, with_reply: bool) -> tuple[tuple[Message, ...], str]:
        """The row's messages, ending with a reply or just before one, and all that the user asks in them."""
        messages = self._messages(row, with_reply)
        for place, _ in takewhile(lambda turn: turn[1].role != "user", enumerate(messages)):
            if messages[place].is_target:  # a greeting, which answers nothing
                messages[place] = replace(messages[place], supervised=False)
        if with_reply and messages[-1].role != "assistant":
            has_replied = any(message.role == "assistant" for message in messages)
            columns = [column for column in REPLIES + _LABELS * (not has_replied) if row.sources(column)]
            if any(column in row or column in row.file.columns for column in columns):
                messages.append(self._reply(row))
            elif not has_replied:
                raise NoReplyError(
                    f"it has no reply: no assistant turn and no column 'response', only {', '.join(row)}"
                )
        if with_reply and not any(message.is_target for message in messages):
            raise BlankError("all of its replies are marked as not to be trained on")
        while not with_reply and messages and messages[-1].role == "assistant":
            messages.pop()
        asked = [place for place, message in enumerate(messages) if message.role == "user"]
        if not asked:
            raise RowError("its conversation has no user turn")
        questions = [messages[place].content for place in asked]
        if self.template is not None:
            content, questions[-1] = self._fill(self.template, row, questions[-1])
            messages[asked[-1]] = Message("user", content)
        if self.as_typed and _lacks_options(messages[asked[-1]].content, row):
            messages[asked[-1]] = Message("user", messages[asked[-1]].content + _listed(row))
        if tools := read_tools(row):
            messages[0] = messages[0].changed(tools=tools)
        return tuple(messages), "\n".join(questions)

    def _text(self, value: Any, what: str) -> str:
        return as_text(value, what, indented=self.as_typed)

    def _reply(self, row: Row) -> Message:
        reply = row.first(*REPLIES, *_LABELS)
        text = json.dumps(reply, ensure_ascii=False) if isinstance(reply, dict) else self._text(reply, "response")
        return Message.of("assistant", text, reasoning_content=reasoning_in(row) if self.as_typed else None)

    def _messages(self, row: Row, with_reply: bool) -> list[Message]:
        if with_reply and "extra_info.question" in row:
            return [Message("user", as_text(row["extra_info.question"], "question"))]
        if any(column in row for column in CHATS) or _lacks_the_files_chat(row):
            column = next((column for column in CHATS if column in row), "")
            turns = read_turns(as_structure(row.first(*CHATS)), row, column, self.as_typed)
        elif self.template is not None and not self._reads_a_prompt(row):
            turns = [Message("user", "")]
        elif _are_turns(prompt := as_structure(row.first(*PROMPTS))):
            reply = as_structure(row["completion"]) if _are_turns(as_structure(row.peek("completion"))) else []
            turns = read_turns(prompt + reply, row, "prompt", self.as_typed)
        else:
            turns = [Message("user", self._question(row))]
        if turns[0].role == "system" or is_blank(row.get("system")):
            return turns
        return [Message("system", as_text(row["system"], "system prompt")), *turns]

    @cached_property
    def _slots(self) -> set[str]:
        return {fold(column) for _, column in _SLOT.findall(self.template or "")}

    def _reads_a_prompt(self, row: Row) -> bool:
        """A template without `{prompt}` takes the place of the row's own question, unless that is a chat."""
        prompt = row.peek(*PROMPTS)
        return any(column in row for column in PROMPTS) and (
            "prompt" in self._slots or _are_turns(as_structure(prompt))
        )

    def _question(self, row: Row) -> str:
        """With its context and its options, unless the template places those itself."""
        question = self._text(row.first(*PROMPTS), "prompt")
        taken = {*row.sources(next(column for column in PROMPTS if column in row)), *self._slots}
        taken.update(source for role in ("response", "answer") for source in row.sources(role))
        for column in CONTEXTS if self.as_typed else ():
            passages = context if isinstance(context := row.peek(column), list) else [context]
            if column not in taken and not any(is_blank(x) or isinstance(x, list | dict) for x in passages):
                row.read.add(column)
                texts = [self._text(passage, column) for passage in passages]
                is_alpaca = column == "input" and "instruction" in taken
                question += "".join(f"\n\n{text}" for text in texts if is_alpaca or text not in question)
        if not self._slots.intersection(row.sources("options")) and not is_blank(row.get("options")):
            question += _listed(row)
        return question

    def _fill(self, template: str, row: Row, question: str) -> tuple[str, str]:
        """The turn, and its bare question: `{prompt}`, or else all from the first cell to the last.

        LaTeX's braces stay.
        """
        filled: list[re.Match[str]] = []

        def value(found: re.Match[str]) -> str:
            command, column = found[1] or "", found[2]
            if column == "prompt" and question:
                return command + question
            if command and column not in row:
                return found[0]
            filled.append(found)
            if fold(column) in ("options", "choices") and not is_blank(row.peek("options")):
                return command + _listed(row).lstrip()
            cell = row.first(column)
            if is_blank(cell) and fold(column) == next((name for name in PROMPTS if name in row), None):
                raise BlankError("its prompt is empty")
            return command + ("" if is_blank(cell) else self._text(cell, column))

        text = _SLOT.sub(value, template)
        part = text[filled[0].start() : len(text) - len(template) + filled[-1].end()] if filled else text
        return self._text(text, "prompt"), question if question and "{prompt}" in template else part


def _lacks_the_files_chat(row: Row) -> bool:
    return bool(row.file.columns.intersection(CHATS)) and not any(column in row for column in PROMPTS)


def _are_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def _lacks_options(question: str, row: Row) -> bool:
    """A chat or a template need not have listed them."""
    options = as_structure(row.peek("options"))
    return isinstance(options, list | Mapping) and not all(text in question for text in options_in(row).values())


def _listed(row: Row) -> str:
    return "".join(f"\n{letter}. {text}" for letter, text in options_in(row).items())
