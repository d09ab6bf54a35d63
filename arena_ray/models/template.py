"""A chat template, and what it is found to do when it is given marked turns. Nothing here knows a model's family."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from arena_ray.errors import InputError
from arena_ray.models.message import Message
from arena_ray.models.thinking import CLOSE, KNOWN, Marks

PLAIN = "plain"
TEMPLATE_DATE = date(2024, 7, 26)  # what Llama 3's template says when it has no clock
MARK, REASONING = "@reply@", "@reasoning@"
PLAIN_FORMS = {"system": "{}\n\n", "user": "Question: {}\n", "assistant": "Answer: {}\n\n"}

Turn = dict[str, Any]
_ASK, _REPLY = {"role": "user", "content": "@question@"}, {"role": "assistant", "content": MARK}


class Template:
    """A tokenizer's chat template, with the marks and tokens that it is found to write."""

    def __init__(
        self, tokenizer: Any, source: str | None, system: str | None, arguments: Mapping[str, Any], ends: Sequence[int]
    ) -> None:
        """`source` is Jinja text or `plain`, and by default the tokenizer's. `ends` are the model's own stop tokens."""
        self._tokenizer = tokenizer
        self._source = source
        self._system = system
        self._arguments = arguments
        self.is_plain, self._ends = source == PLAIN or not (source or tokenizer.chat_template), ends
        self.takes_parts = False
        """Whether a turn's content must be a list of parts."""
        self.takes_parts = _ASK["content"] not in self._tried([_ASK], True)

    def text(self, messages: Sequence[Message], open_turn: bool = True, thinking: bool = False) -> str:
        """A chat is refused if the template would leave out a part of it."""
        turns = [message.fields() | {"content": self.cleaned(message.content)} for message in messages]
        tools = turns[0].pop("tools", None)
        if self._system is not None and messages[0].role != "system":
            turns.insert(0, {"role": "system", "content": self._system})
        roles = {turn["role"] for turn in turns}
        used = {"question": True, "system prompt": "system" in roles, "tools": tools, "tool results": "tool" in roles}
        used["tool calls"] = any(message.calls for message in messages)
        for part in (part for part, is_used in used.items() if is_used and part not in self._shown):
            raise InputError(f"the chat template leaves out its {part}: set chat.template to one that shows it")
        return self._rendered(turns, open_turn, thinking, tools)

    def cleaned(self, content: str) -> str:
        """Without the start and end tokens that a file put around it. The template writes its own."""
        if not any(token in content for token in self.control_tokens):
            return content
        tokens = "|".join(map(re.escape, self.edge_tokens))
        bare = re.sub(rf"\A(?:(?:{tokens}) ?)+|(?:\s?(?:{tokens}))+\Z", "", content)
        for token in (token for token in self.control_tokens if token in bare):
            raise InputError(f"it holds {token}, which the model reads as a part of its chat format: give plain turns")
        return bare

    def defused(self, text: str) -> str:
        """For text that is quoted to the model: a token of its chat format is split by a space."""
        for token in self.control_tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    @cached_property
    def edge_tokens(self) -> tuple[str, ...]:
        ids = {self._tokenizer.bos_token_id, *self._ends, self.closing_token} - {None}
        return tuple(sorted(filter(str.strip, (self._tokenizer.decode([token]) for token in ids))))

    @cached_property
    def control_tokens(self) -> tuple[str, ...]:
        written = self._tried([_ASK, _REPLY], False)
        marks = "".join(vars(self.marks).values())
        special = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        return *self.edge_tokens, *(token for token in special if token in written and token not in marks)

    @cached_property
    def added_after_a_reply(self) -> list[int]:
        """The added tokens that follow a last reply."""
        return self._added_in(self._tried([_ASK, _REPLY], False).partition(MARK)[2])

    @cached_property
    def closing_token(self) -> int | None:
        """Where nothing follows a last reply, it is the next turn's opening that ends it."""
        if not (after := self.added_after_a_reply):
            later = self._added_in(self._tried([_ASK, _REPLY, _ASK], True).partition(MARK)[2])
            return next((token for token in later[:1] if token in self._ends), None)
        return next((token for token in after if token in self._ends), after[0])

    def _added_in(self, text: str) -> list[int]:
        added = self._tokenizer.added_tokens_decoder
        return [token for token in self._tokenizer.encode(text, add_special_tokens=False) if token in added]

    @cached_property
    def marks(self) -> Marks:
        if self.is_plain:
            return Marks()
        prompt = self._tried([_ASK], True)
        (before, _, after) = self._tried([_ASK, _REPLY], False).partition(MARK)
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        closing = "" if self.closing_token is None else self._tokenizer.decode([self.closing_token])
        own_marks = Marks(lead=lead, trail=after.partition(closing)[0] if closing and closing in after else "")
        prompt = self._tried([_ASK], True, thinking=True)
        whole = self._tried([_ASK, _REPLY | {"reasoning_content": REASONING}], False, thinking=True)
        opens, _, rest = whole.removeprefix(prompt).partition(REASONING)
        if rest and opens.strip() and whole.startswith(prompt) and CLOSE not in rest:
            return replace(own_marks, open=opens.strip(), close=rest.partition(MARK)[0].removesuffix(lead).strip())
        source = str(self._source or self._tokenizer.chat_template)
        return next((replace(own_marks, open=x.open, close=x.close) for x in KNOWN if x.open in source), own_marks)

    @property
    def has_a_thinking_switch(self) -> bool:
        return self._tried([_ASK], True) != self._tried([_ASK], True, thinking=True)

    @cached_property
    def _shown(self) -> set[str]:
        """The parts of a chat that it shows. Many templates leave some out without a word."""
        tool = {"name": "the_offer", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call12345", "type": "function", "function": {"name": "the_call", "arguments": {}}}
        turns: list[Turn] = [
            _ASK,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "the_result", "tool_call_id": call["id"], "name": "the_call"},
        ]
        text = self._rendered([_ASK], True) + self._tried([{"role": "system", "content": "the_system"}, _ASK], True)
        text += "" if self.is_plain else self._tried(turns, True, tools=[{"type": "function", "function": tool}])
        marks = {"question": _ASK["content"], "system prompt": "the_system"}
        marks |= {"tools": "the_offer", "tool calls": "the_call", "tool results": "the_result"}
        return {part for part, mark in marks.items() if mark in text}

    def _tried(self, turns: Sequence[Turn], open_turn: bool, thinking: bool = False, tools: Any = None) -> str:
        """Empty where the template refuses."""
        with suppress(InputError):
            return self._rendered(turns, open_turn, thinking, tools)
        return ""

    def _rendered(self, turns: Sequence[Turn], open_turn: bool, thinking: bool = False, tools: Any = None) -> str:
        if self.is_plain:
            text = "".join(PLAIN_FORMS[turn["role"]].format(turn["content"]) for turn in turns)
            return f"{text}Answer:" if open_turn else text
        # Some templates call reasoning `thinking`.
        turns = [x | {"thinking": x["reasoning_content"]} if "reasoning_content" in x else x for x in turns]
        if self.takes_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        arguments = {"enable_thinking": False, "strftime_now": TEMPLATE_DATE.strftime, **self._arguments}
        arguments |= ({"enable_thinking": True} if thinking else {}) | ({"tools": tools} if tools else {})
        try:
            return self._tokenizer.apply_chat_template(
                turns, chat_template=self._source, add_generation_prompt=open_turn, tokenize=False, **arguments
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template failed: {error}") from error
