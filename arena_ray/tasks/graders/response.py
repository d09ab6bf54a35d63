"""A reply as a user's function gets it."""

import math
from collections.abc import Sequence

from arena_ray.models.chat import CHARACTERS_A_TOKEN
from arena_ray.models.thinking import after_thinking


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

    @classmethod
    def of(
        cls, text: str, token_ids: Sequence[int] | None = None, is_cut_off: bool = False, step: int = 1, steps: int = 1
    ) -> "Response":
        """Text that no model wrote, such as a constant reply, gets as many zeros as it may have tokens."""
        response = cls(text)
        response.whole = str(text)
        response.token_ids = [0] * math.ceil(len(text) / CHARACTERS_A_TOKEN) if token_ids is None else token_ids
        response.tokens = len(response.token_ids)
        response.is_cut_off = is_cut_off
        response.step = step
        response.steps = steps
        return response

    @property
    def answer(self) -> str:
        """What it says after any reasoning."""
        return after_thinking(self.whole)

    def showing(self, text: str) -> "Response":
        """Returns the same reply, with a part of it as its text."""
        part = Response(text)
        vars(part).update(vars(self))
        return part
