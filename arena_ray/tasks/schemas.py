"""The layouts that rows come in: chat messages, ShareGPT, Alpaca, verl's, and prompt and response columns."""

import re
from collections.abc import Mapping
from typing import Any

from arena_ray.models.chat import Message
from arena_ray.tasks.graders.choice import options_in
from arena_ray.tasks.row import Row, RowError, as_structure, as_text, is_blank

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input")
RESPONSES = ("response", "completion", "output", "solution")
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


def conversation(row: Row, template: str | None, with_reply: bool) -> tuple[tuple[Message, ...], str]:
    """The row's messages, ending with a reply or just before one, and its bare question."""
    messages = _messages(row, template, with_reply)
    if with_reply and messages[-1].role != "assistant":
        if any(column in row for column in (*RESPONSES, "extra_info.answer", "answer")):
            messages.append(
                Message("assistant", as_text(row.first(*RESPONSES, "extra_info.answer", "answer"), "response"))
            )
        elif not any(message.role == "assistant" for message in messages):
            raise RowError(f"it has no reply: no assistant turn and no column 'response', only {', '.join(row)}")
    while not with_reply and messages and messages[-1].role == "assistant":
        messages.pop()
    asked = [place for place, message in enumerate(messages) if message.role == "user"]
    if not asked or any(message.role == "assistant" for message in messages[: asked[0]]):
        raise RowError("its conversation does not start with a user's turn")
    question = messages[asked[-1]].content
    if template is not None:
        content, question = _fill(template, row, question)
        messages[asked[-1]] = Message("user", content)
    return tuple(messages), question


def _messages(row: Row, template: str | None, with_reply: bool) -> list[Message]:
    if with_reply and "extra_info.question" in row:
        return [Message("user", as_text(row["extra_info.question"], "question"))]
    system = [] if is_blank(row.get("system")) else [Message("system", as_text(row["system"], "system prompt"))]
    if any(column in row for column in CHATS):
        turns = _turns(as_structure(row.first(*CHATS)))
        return turns if turns[0].role == "system" else system + turns
    if template is not None and not any(column in row for column in PROMPTS):
        return [*system, Message("user", "")]
    prompt = row.first(*PROMPTS)
    if (
        isinstance(turns := as_structure(prompt), list)
        and turns
        and isinstance(turns[0], Mapping)
        and "role" in turns[0]
    ):
        reply = as_structure(row.get("completion"))
        return _turns(turns + reply if isinstance(reply, list) else turns)
    question = as_text(prompt, "prompt")
    if prompt is row.get("instruction") and not is_blank(row.get("input")):
        question += "\n\n" + as_text(row["input"], "input")
    if not is_blank(row.get("options")):
        question += "".join(f"\n{letter}. {text}" for letter, text in options_in(row).items())
    return [*system, Message("user", question)]


def _turns(turns: Any) -> list[Message]:
    if is_blank(turns) or turns == []:
        as_text(None, "conversation")
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise RowError("its conversation is not a list of turns")
    messages = []
    for turn in map(Row, turns):
        if (role := str(turn.first("role", "from")).lower()) not in ROLES or turn.get("tool_calls"):
            raise RowError(f"it has a turn of role '{role}' or a tool call; the roles are system, user and assistant")
        content = turn.first("content", "value")
        if ROLES[role] != "system" or not is_blank(content):
            messages.append(Message(ROLES[role], as_text(content, f"{role} turn")))
    if not messages:
        raise RowError("its conversation has no turns")
    return messages


def _fill(template: str, row: Row, question: str) -> tuple[str, str]:
    """The turn, and its bare question: `{prompt}`, or else all from the first cell to the last.

    `{column}` takes a cell, and `{prompt}` the row's own question. LaTeX's braces stay.
    """
    filled: list[re.Match[str]] = []

    def value(found: re.Match[str]) -> str:
        command, column = found[1] or "", found[2]
        if column == "prompt" and question:
            return command + question
        if command and column not in row:
            return found[0]
        filled.append(found)
        cell = row.first(column)
        return command + ("" if is_blank(cell) else as_text(cell, column))

    text = re.sub(r"(\\[a-zA-Z]+)?\{(\w[\w .-]*)\}", value, template)
    part = text[filled[0].start() : len(text) - len(template) + filled[-1].end()] if filled else text
    return as_text(text, "prompt"), question if question and "{prompt}" in template else part
