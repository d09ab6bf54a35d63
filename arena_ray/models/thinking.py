"""Reasoning: the block that a prompt may end with, and the one that a reply may start with."""

import re
from dataclasses import dataclass

OPEN, CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Marks:
    """What a model writes around its reasoning, and around its answer."""

    open: str = OPEN
    close: str = CLOSE
    lead: str = ""
    trail: str = ""

    def standardised(self, reply: str) -> str:
        """With think tags around any reasoning, and nothing around the answer."""
        reasoning, closed, said = reply.replace(self.open, OPEN).rpartition(self.close)
        if self.lead.strip() and CLOSE not in self.lead and said.lstrip().startswith(self.lead.strip()):
            said = said.lstrip().removeprefix(self.lead.strip())
        return reasoning + CLOSE * bool(closed) + said.removesuffix(self.trail)

    def opening_in(self, prompt: str) -> str:
        """The empty block that a prompt ends with: left open as by R1's template, or closed as by Qwen3's."""
        opens = re.escape(self.open)
        closes = re.escape(self.close)
        opening = re.search(rf"(?:{opens}\s*(?:{closes}\s*)?|{CLOSE}\s*)\Z", prompt[-64:])
        return opening[0] if opening else ""


KNOWN = (
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>", "<|return|>"),
)
"""For text that comes without its model, and for templates that drop reasoning. Any other template shows its own."""


def _standardised(text: str) -> str:
    present = (marks for marks in KNOWN if any(x and x in text for x in (marks.open, marks.close, marks.lead)))
    return next(present, Marks()).standardised(text)


def split_thinking(reply: str, is_open: bool = False) -> tuple[str, str]:
    """A training reply's reasoning, and what it says after that. `is_open` if its prompt has opened the block."""
    reasoning, closed, said = _standardised(reply).partition(CLOSE)
    if not closed or not (is_open or reasoning.lstrip().startswith(OPEN)):
        return "", reply
    return reasoning.strip().removeprefix(OPEN).strip(), said.lstrip("\n")


def after_thinking(response: str) -> str:
    """What a model says between its last closed block of reasoning and any that it leaves open."""
    _, closed, said = _standardised(response).rpartition(CLOSE)
    said = said.partition(OPEN)[0]
    return said.lstrip() if closed else said
