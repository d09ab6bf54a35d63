"""The words that every row of a task was asked with, and that the model's user must therefore send too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import regex

from arena_ray.models.message import Message

SLOT = regex.compile(r"(\\[a-zA-Z]+)?\{(\w[\w .-]*)\}")
"""A `{column}` in a prompt's template. After a LaTeX command, the braces may be that command's own."""


@dataclass(frozen=True)
class Instruction:
    """A system prompt and a template for the user's turn. A task may have either, both or neither."""

    system: str | None = None
    template: str | None = None

    @classmethod
    def of(cls, chats: Sequence[Sequence[Message]], template: str | None) -> Self:
        """A system prompt counts only if every chat has the same one."""
        systems = {chat[0].content if chat[0].role == "system" else None for chat in chats}
        return cls(systems.pop() if len(systems) == 1 else None, None if template == "{prompt}" else template)

    def __bool__(self) -> bool:
        return bool(self.system or self.template)

    @property
    def slots(self) -> list[str]:
        """The names of the places in the template that take the user's own text."""
        return [slot[2] for slot in SLOT.finditer(self.template or "{prompt}") if not slot[1] or slot[2] == "prompt"]

    def turns(self) -> list[dict[str, str]]:
        """Returns the chat to send, with a `{slot}` wherever the user's own text goes."""
        user = {"role": "user", "content": self.template or "{prompt}"}
        return [{"role": "system", "content": self.system}, user] if self.system else [user]

    def own_text(self, chat: Sequence[Message]) -> list[Message]:
        """Takes its words out of a chat, as far as they are there. What is left is the user's own."""
        turns = list(chat[1:] if self.system and chat[0] == Message("system", self.system) else chat)
        before, after = self._frame()
        text = turns[-1].content.removeprefix(before)
        return [*turns[:-1], turns[-1].changed(content=text.removesuffix(after))]

    def around(self, own_text: Sequence[Message]) -> list[Message]:
        """Puts its words around the user's own text, as the model card says to."""
        before, after = self._frame()
        last = own_text[-1]
        turns = [*own_text[:-1], last.changed(content=before + last.content + after)]
        if self.system and turns[0].role != "system":
            turns.insert(0, Message("system", self.system))
        return turns

    def _frame(self) -> tuple[str, str]:
        """Returns the template's words before its first slot and after its last."""
        template = self.template or ""
        slots = [f"{{{name}}}" for name in self.slots]
        if not slots:
            return "", ""
        return template.partition(slots[0])[0].lstrip(), template.rpartition(slots[-1])[2].rstrip()
