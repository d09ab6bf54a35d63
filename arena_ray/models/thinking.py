"""Think blocks: the one that a prompt may end with, and the one that a reply may start with."""

import re

OPEN, CLOSE = "<think>", "</think>"


def think_opening(prompt: str) -> str:
    """The empty block that a template has ended its prompt with: left open as by R1's, or closed as by Qwen3's."""
    found = re.search(rf"(?:{OPEN}\s*(?:{CLOSE}\s*)?|{CLOSE}\s*)\Z", prompt[-64:])
    return found[0] if found else ""


def split_thinking(reply: str, is_open: bool = False) -> tuple[str, str]:
    """A training reply's reasoning, and what it says after that. `is_open` if its prompt has opened the block."""
    reasoning, closed, said = reply.partition(CLOSE)
    if not closed or not (is_open or reasoning.lstrip().startswith(OPEN)):
        return "", reply
    return reasoning.strip().removeprefix(OPEN).strip(), said.lstrip("\n")


def after_thinking(response: str) -> str:
    """What a model says between its last closed think block and any that it leaves open."""
    _, closed, said = response.rpartition(CLOSE)
    said = said.partition(OPEN)[0]
    return said.lstrip() if closed else said
