"""The one renderer that makes the tokens for SFT, for rollouts and for evaluation."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from arena_ray.errors import InputError, cause
from arena_ray.models.source import Source, read_json
from arena_ray.store.keys import key_of

PLAIN = "plain"
TEMPLATE_DATE = date(2024, 7, 26)  # what Llama 3's template says when it has no clock


class Message(NamedTuple):
    role: str
    content: str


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
        if bare_for_base and not self.instruct:
            return tuple(self.tokenizer.encode(messages[-1].content))
        return self._encode(self._text(messages))

    def transcripts(self, messages: Sequence[Message]) -> list[Transcript]:
        """Every assistant turn after exactly the prompt that it would be generated from, with its stop token.

        Turns share a transcript for as long as the template leaves the earlier ones as they were.
        """
        found: list[Transcript] = []
        for turn, message in enumerate(messages):
            if message.role == "assistant":
                prompt, reply = self._turn(messages[:turn], message.content)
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
        thinks = self.tokenizer.decode(list(prompt[-16:])).rstrip().endswith("<think>")
        return "<think>" * thinks + self.decode(tokens)

    def _turn(self, history: Sequence[Message], answer: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        text = self._text(history)
        prompt, joined = self._encode(text), self._encode(text + " " * self._plain + answer)
        if joined[: len(prompt)] == prompt:
            reply = joined[len(prompt) :]
        else:  # a token spans the boundary, which no model could generate after this prompt
            reply = tuple(self.tokenizer.encode(answer, add_special_tokens=False))
        reply += (self.end,)
        if _visible(self.decode(reply)) != _visible(answer):
            raise InputError(f"the tokenizer does not give back the reply {answer[:60]!r}")
        return prompt, reply

    def _text(self, messages: Sequence[Message], open_turn: bool = True) -> str:
        if self.chat.system is not None and messages[0].role != "system":
            messages = [Message("system", self.chat.system), *messages]
        if self._plain:
            forms = {"system": "{}\n\n", "user": "Question: {}\n", "assistant": "Answer: {}\n\n"}
            return "".join(forms[role].format(content) for role, content in messages) + "Answer:"
        try:
            return self.tokenizer.apply_chat_template(
                [message._asdict() for message in messages],
                chat_template=self.chat.template,
                add_generation_prompt=open_turn,
                tokenize=False,
                **{"enable_thinking": False, "strftime_now": TEMPLATE_DATE.strftime, **self.chat.arguments},
            )
        except TemplateError as error:
            raise InputError(f"the chat template failed: {error}") from error

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=self._plain))  # a template writes its own BOS

    def _closing_token(self) -> int | None:
        if self._plain:
            return None
        text = self._text([Message("user", "?"), Message("assistant", "@reply@")], open_turn=False)
        after = self._encode(text.rpartition("@reply@")[2])
        return next((token for token in after if token in self.tokenizer.added_tokens_decoder), None)


def _visible(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())
