"""The one renderer that makes the tokens for SFT, for rollouts and for evaluation."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from arena_ray.errors import InputError, cause
from arena_ray.models.message import Message
from arena_ray.models.release_prompts import framing_of, release_prompt
from arena_ray.models.source import Source, matching, read_json
from arena_ray.models.thinking import CLOSE, OPEN, split_thinking, think_opening
from arena_ray.store.keys import key_of

PLAIN = "plain"
TEMPLATE_DATE = date(2024, 7, 26)  # what Llama 3's template says when it has no clock
MARK = "@reply@"


@dataclass(frozen=True)
class Transcript:
    """Token ids, and the half-open spans of them that the assistant wrote."""

    tokens: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of_reply(cls, prompt: tuple[int, ...], reply: tuple[int, ...]) -> "Transcript":
        return cls(prompt + reply, ((len(prompt), len(prompt) + len(reply)),))

    @property
    def supervised(self) -> list[int]:
        return [position for start, end in self.spans for position in range(start, end)]


@dataclass(frozen=True)
class Chat:
    """All that decides how messages become tokens."""

    tokenizer: Source
    model: Source
    template: str | None = None
    """Jinja text or `plain`; None takes the tokenizer's."""
    system: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        return key_of(
            self.tokenizer.tokenizer_digest(), self.declared_stops(), self.template, self.system, self.arguments
        )

    def declared_stops(self) -> list[int]:
        """From the first that has any: the tokenizer's folder, then the model's."""
        for source in (self.tokenizer, self.model):
            for name in ("generation_config.json", "config.json"):
                path = source.folder(weights=False) / name
                if path.exists() and (ids := read_json(path).get("eos_token_id")) is not None:
                    return ids if isinstance(ids, list) else [ids]
        return []

    @cached_property
    def think_opening(self) -> str:
        """What its prompts end with. Most templates know of no thinking, which shows without loading a tokenizer."""
        files = matching(self.tokenizer.folder(weights=False), ("chat_template.jinja", "tokenizer_config.json"))
        texts = [self.template] if self.template else [file.read_text(encoding="utf-8") for file in files]
        return (
            think_opening(Renderer(self).text([Message("user", "?")]))
            if any(CLOSE in x or OPEN in x for x in texts)
            else ""
        )

    def revision_for(self, conversations: Iterable[Sequence[Message]]) -> tuple[str, ...]:
        """Joins the key of whatever is made from their transcripts, if the first release gave those a wrong block."""
        if not self.think_opening:
            return ()
        thinks = any("think>" in turn.content for turns in conversations for turn in turns if turn.is_target)
        return ("one think block",) if thinks or CLOSE not in self.think_opening else ()


class Renderer:
    def __init__(self, chat: Chat) -> None:
        from transformers import AutoTokenizer

        self.chat = chat
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(chat.tokenizer.folder(weights=False))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the tokenizer of {chat.tokenizer.location}: {cause(error)}") from error
        self._plain = chat.template == PLAIN or not (chat.template or self.tokenizer.chat_template)
        own = [token for token in (self.tokenizer.eos_token_id, *chat.declared_stops()) if token is not None]
        if not own:
            raise InputError(f"{chat.tokenizer.location} names no end-of-sequence token")
        closing = self._closing_token()
        # A base model never learned its template's closing token, and a frozen head cannot learn it either.
        self.instruct = closing in own
        self.end: int = closing if closing is not None and self.instruct else own[0]
        self.stop = tuple(sorted({*own, closing if closing is not None else self.end}))

    def prompt(self, messages: Sequence[Message], bare_for_base: bool = False) -> tuple[int, ...]:
        if framing_of(messages):
            return release_prompt(messages, self.tokenizer, self.text)
        if bare_for_base and not self.instruct:
            return tuple(self.tokenizer.encode(messages[-1].content))
        return self._encode(self.text(messages))

    def opening_of_a_chat(self, words: str = "") -> tuple[int, ...]:
        """What comes before the user's words, and the first token of any that are given."""
        before = self.text([Message("user", MARK)]).partition(MARK)[0]
        opening = self._encode(before.rstrip(" "))
        return self._encode(before + words)[: len(opening) + 1] if words else opening

    def opening_of_a_text(self) -> tuple[int, ...]:
        """A model that has no start token saw its documents one after another, with an end token between."""
        return (self.end if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id,)

    def tokens_past(self, limit: int, messages: Sequence[Message], bare_for_base: bool = False) -> int | None:
        """The length of a prompt, or of a whole conversation, if it reaches the limit."""
        if messages[-1].role == "assistant":
            length = max(len(transcript.tokens) for transcript in self.transcripts(messages))
        elif 2 * len(self.text(messages).encode()) < limit:  # far too short to need counting
            return None
        else:
            length = len(self.prompt(messages, bare_for_base))
        return length if length >= limit else None

    def transcripts(self, messages: Sequence[Message]) -> list[Transcript]:
        """Every supervised turn after exactly the prompt that it would be generated from, with its stop token.

        Turns share a transcript for as long as the template leaves the earlier ones as they were.
        """
        found: list[Transcript] = []
        for turn, message in enumerate(messages):
            if message.is_target:
                prompt, reply = self._turn(messages[:turn], message)
                continues = found and prompt[: len(found[-1].tokens)] == found[-1].tokens
                spans = found.pop().spans if continues else ()
                found.append(Transcript(prompt + reply, (*spans, (len(prompt), len(prompt) + len(reply)))))
        return found

    def decode(self, tokens: Sequence[int]) -> str:
        """Without the stop token. Other special tokens stay, as think tags may be among them."""
        text = tokens[:-1] if tokens and tokens[-1] in self.stop else tokens
        return self.tokenizer.decode(list(text), clean_up_tokenization_spaces=False)

    def reply(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text to grade. Where the template opened the think tag, the reply is shown as having opened it."""
        thinks = self.tokenizer.decode(list(prompt[-16:])).rstrip().endswith(OPEN)
        return OPEN * thinks + self.decode(tokens)

    def _turn(self, history: Sequence[Message], message: Message) -> tuple[tuple[int, ...], tuple[int, ...]]:
        text, answer, end = self.text(history), message.content, self.end
        if message.details or think_opening(text):
            text, answer, end = self._as_the_template_writes(history, message, text)
        prompt, joined = self._encode(text), self._encode(text + " " * self._plain + answer)
        if joined[: len(prompt)] == prompt:
            reply = joined[len(prompt) :]
        else:  # a token spans the boundary, which no model could generate after this prompt
            reply = tuple(self.tokenizer.encode(answer, add_special_tokens=False))
        reply += (end,)
        if _visible(self.decode(reply)) != _visible(answer):
            raise InputError(f"the reply {answer[:60]!r} changes when the tokenizer encodes and decodes it")
        return prompt, reply

    def _as_the_template_writes(
        self, history: Sequence[Message], message: Message, prompt: str
    ) -> tuple[str, str, int]:
        """The prompt, the reply and its stop token, for a turn with tool calls or a think block. It has at most one."""
        inline, said = split_thinking(message.content, think_opening(prompt).strip() == OPEN)
        reasoning = "\n\n".join(filter(None, [message.fields().get("reasoning_content"), inline]))
        if reasoning:
            prompt = self.text(history, enable_thinking=True)
        opening = think_opening(prompt)
        start, is_open = prompt.removesuffix(opening), bool(opening) and CLOSE not in opening
        turn, end = message.changed(content=said, reasoning_content=None), self.end
        if message.calls:
            said, end = self._written(history, turn, start, thinking=bool(reasoning))
            said = re.sub(rf"\A\s*(?:{OPEN}\s*)?{CLOSE}\s*", "", said)
        if not reasoning and OPEN in said and opening:  # it has a block of its own, in some other place
            return start, said, end
        if not reasoning:
            return prompt, f"\n{CLOSE}\n\n" * is_open + said, end
        whole, _ = self._written(history, turn.changed(reasoning_content=reasoning), start, thinking=True)
        if reasoning not in whole:  # many templates drop it, as they are written for a conversation's past turns
            whole = f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{said}"
        return (prompt, whole.lstrip().removeprefix(OPEN).lstrip(), end) if is_open else (start, whole, end)

    def _written(self, history: Sequence[Message], turn: Message, start: str, thinking: bool) -> tuple[str, int]:
        """What the template writes for a turn after the prompt `start`, up to the token that stops it."""
        if self._plain:
            return turn.content, self.end
        arguments = {"enable_thinking": True} if thinking else {}
        whole = self.text([*history, turn], open_turn=False, **arguments)
        if not whole.startswith(start):  # it lays out the earlier turns differently once a reply follows them
            start = self.text([*history, Message("assistant", MARK)], open_turn=False, **arguments).partition(MARK)[0]
            if not whole.startswith(start := start.removesuffix(think_opening(start))):
                raise InputError("the chat template does not write this reply after the prompt that it would follow")
        written = whole[len(start) :]
        stops = [(written.find(text), stop) for stop in self.stop if (text := self.tokenizer.decode([stop])) in written]
        place, stop = min(stops, default=(len(written.rstrip()), self.end))
        return written[:place], stop if self.instruct else self.end

    def text(self, messages: Sequence[Message], open_turn: bool = True, **arguments: Any) -> str:
        turns = [message.fields() for message in messages]
        tools = turns[0].pop("tools", None)
        if self.chat.system is not None and messages[0].role != "system":
            turns.insert(0, {"role": "system", "content": self.chat.system})
        used = {"tools": tools, "tool calls": any(message.calls for message in messages)}
        used["tool results"] = any(message.role == "tool" for message in messages)
        for part in (part for part, is_used in used.items() if is_used and part not in self._tool_parts):
            raise InputError(f"the chat template leaves out its {part}: set chat.template to one that shows them")
        return _plain_text(turns) if self._plain else self._templated(turns, tools, open_turn, arguments)

    @cached_property
    def _tool_parts(self) -> set[str]:
        """Those that it shows. A template that knows nothing of tools leaves them out without a word."""
        tool = {"name": "the_offer", "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "call12345", "type": "function", "function": {"name": "the_call", "arguments": {}}}
        turns: list[dict[str, Any]] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "the_result", "tool_call_id": call["id"], "name": "the_call"},
        ]
        text = "" if self._plain else self._templated(turns, [{"type": "function", "function": tool}], True, {})
        marks = {"tools": "the_offer", "tool calls": "the_call", "tool results": "the_result"}
        return {part for part, mark in marks.items() if mark in text}

    def _templated(self, turns: list[dict[str, Any]], tools: Any, open_turn: bool, arguments: dict[str, Any]) -> str:
        for turn in turns:
            if "reasoning_content" in turn:
                turn["thinking"] = turn["reasoning_content"]  # as some templates call it
        fixed = {"enable_thinking": False, "strftime_now": TEMPLATE_DATE.strftime}
        try:
            return self.tokenizer.apply_chat_template(
                turns,
                chat_template=self.chat.template,
                add_generation_prompt=open_turn,
                tokenize=False,
                **fixed | self.chat.arguments | arguments | ({"tools": tools} if tools else {}),
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template failed: {error}") from error

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=self._plain))  # a template writes its own BOS

    def _closing_token(self) -> int | None:
        if self._plain:
            return None
        text = self.text([Message("user", "?"), Message("assistant", MARK)], open_turn=False)
        after = self._encode(text.rpartition(MARK)[2])
        return next((token for token in after if token in self.tokenizer.added_tokens_decoder), None)


def _plain_text(turns: Sequence[dict[str, Any]]) -> str:
    forms = {"system": "{}\n\n", "user": "Question: {}\n", "assistant": "Answer: {}\n\n"}
    return "".join(forms[turn["role"]].format(turn["content"]) for turn in turns) + "Answer:"


def _visible(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())
