"""One turn of a conversation."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

CHARACTERS_A_TOKEN = 3.5
"""Costs are estimated by this, before any text is tokenized."""


@dataclass(frozen=True)
class Message:
    """One turn: who speaks, what is said, and whether it is trained on."""

    role: str
    content: str
    details: str = ""
    """What else a chat template takes, as JSON: `tool_calls`, `tool_call_id`, `name` and `reasoning_content`.

    A conversation's first turn also carries its `tools`.
    """
    supervised: bool = True
    """Whether an assistant's turn is trained on and scored."""

    @classmethod
    def of(cls, role: str, content: str, supervised: bool = True, **details: Any) -> "Message":
        given = {name: value for name, value in details.items() if value}
        return cls(role, content, json.dumps(given, ensure_ascii=False, default=str) if given else "", supervised)

    def fields(self) -> dict[str, Any]:
        """As a chat template takes it."""
        return {"role": self.role, "content": self.content, **json.loads(self.details or "{}")}

    def changed(self, **fields: Any) -> "Message":
        return Message.of(supervised=self.supervised, **self.fields() | fields)

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The `name` and `arguments` of each tool that it calls."""
        return [call["function"] for call in self.fields().get("tool_calls", ())]

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.supervised


def as_data(messages: Iterable[Message]) -> list[list[Any]]:
    """For keys and the store; `Message(*turn)` reads a turn back. One of plain text is just its role and content."""
    turns = []
    for turn in messages:
        data: list[Any] = [turn.role, turn.content]
        if turn.details or not turn.supervised:
            data += [turn.details, turn.supervised]
        turns.append(data)
    return turns


def without_reply(chat: Sequence[Message]) -> tuple[Message, ...]:
    return tuple(chat[: max(place for place, turn in enumerate(chat) if turn.role != "assistant") + 1])


def last_question(chat: Sequence[Message]) -> str:
    """Returns the user's last turn."""
    return next(turn.content for turn in reversed(chat) if turn.role == "user")
