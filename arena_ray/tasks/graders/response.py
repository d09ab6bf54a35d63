"""A reply as a user's function gets it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from arena_ray.models.message import CHARACTERS_A_TOKEN
from arena_ray.models.thinking import after_thinking

CRASHED = "the environment crashed: "


@dataclass
class Played:
    """What happened in an episode with an environment."""

    turns: list[dict[str, Any]] = field(default_factory=list)
    """Those after the prompt, as a chat template takes them."""
    tool_errors: int = 0
    values: dict[str, Any] = field(default_factory=dict)
    """By its label, the score and the fields of each reward that was read from the environment."""
    files: dict[str, str] = field(default_factory=dict)
    """The data files that the environment has read, each with its digest."""
    crash: str | None = None

    @classmethod
    def from_json(cls, text: str | None) -> "Played | None":
        return cls(**json.loads(text)) if text else None

    def to_json(self) -> str:
        return json.dumps(vars(self), ensure_ascii=True, default=str)

    def counts(self) -> dict[str, int]:
        """Returns its figures, under the names of their curves."""
        roles = [turn["role"] for turn in self.turns]
        return {
            "turns": roles.count("assistant"),
            "tool_calls": roles.count("tool"),
            "tool_errors": self.tool_errors,
            "environment_crashes": int(self.crash is not None),
        }

    def shown(self) -> str:
        """Returns the turns for a person to read."""
        lines = []
        for turn in self.turns:
            lines.append(f"[result] {turn['content']}" if turn["role"] == "tool" else turn["content"])
            for call in (call["function"] for call in turn.get("tool_calls", ())):
                arguments = ", ".join(f"{name}={value!r}" for name, value in call["arguments"].items())
                lines.append(f"[call] {call['name']}({arguments})")
        return "\n".join(filter(None, lines)).encode(errors="replace").decode()


class Response(str):
    """The text of a reply, which also says how it was written."""

    whole: str
    """All of it, with any reasoning."""
    token_ids: Sequence[int]
    tokens: int
    is_cut_off: bool
    """Whether it reached the token limit."""
    step: int
    steps: int
    """In training, how many steps have been taken, and of how many. A reply that is scored counts as after the last."""
    played: Played | None
    """For an episode in an environment, of which this is the model's last reply."""

    @classmethod
    def of(
        cls,
        text: str,
        token_ids: Sequence[int] | None = None,
        is_cut_off: bool = False,
        step: int = 1,
        steps: int = 1,
        played: Played | None = None,
    ) -> "Response":
        """Text that no model wrote, such as a constant reply, gets as many zeros as it may have tokens."""
        response = cls(text)
        response.whole = str(text)
        response.token_ids = [0] * math.ceil(len(text) / CHARACTERS_A_TOKEN) if token_ids is None else token_ids
        response.tokens = len(response.token_ids)
        response.is_cut_off = is_cut_off
        response.step = step
        response.steps = steps
        response.played = played
        return response

    @property
    def turns(self) -> list[dict[str, Any]]:
        """Every turn after the prompt, with any tool calls and their results."""
        return self.played.turns if self.played else [{"role": "assistant", "content": self.whole}]

    @property
    def answer(self) -> str:
        """What it says after any reasoning."""
        return after_thinking(self.whole)

    def showing(self, text: str) -> "Response":
        """Returns the same reply, with a part of it as its text."""
        part = Response(text)
        vars(part).update(vars(self))
        return part
