"""The kinds of question. A model either writes a reply to one, or scores text that is given.

A harness's questions are plain text with no chat template, and are tokenized as lm-evaluation-harness does it.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import Message

MARKS = "«", "»"
"""They surround the tokens that are trained on or scored."""

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Question(ABC):
    """A conversation that a model is asked to continue or to score."""

    messages: tuple[Message, ...]

    @abstractmethod
    def transcripts(self, renderer: Renderer) -> list[Transcript]:
        """All that the model reads. The spans are what it scores."""

    def tokens_past(self, limit: int, renderer: Renderer) -> int | None:
        """Its length, if that reaches the limit."""
        length = max(len(transcript.tokens) for transcript in self.transcripts(renderer))
        return length if length >= limit else None

    def shown(self, renderer: Renderer) -> str:
        return "\n".join(_marked(renderer, transcript) for transcript in self.transcripts(renderer))

    def as_prompt(self) -> tuple[Message, ...]:
        """A chat that ends with the user's last turn."""
        return self.messages[: max(place for place, turn in enumerate(self.messages) if turn.role == "user") + 1]

    def readable(self, response: str) -> str:
        """A stored response, for a person."""
        return response


@dataclass(frozen=True)
class ChatPrompt(Question):
    """The model writes the assistant's next turn."""

    bare_for_base: bool = False

    def prompt(self, renderer: Renderer) -> Tokens:
        return renderer.prompt(self.messages, self.bare_for_base)

    def stop(self, renderer: Renderer) -> Tokens:
        return renderer.stop

    def reply(self, renderer: Renderer, prompt: Tokens, tokens: Tokens) -> tuple[str, bool]:
        """Its text, and whether that reached an end which no stop token marks."""
        return renderer.reply(prompt, tokens), False

    def transcripts(self, renderer: Renderer) -> list[Transcript]:
        return [Transcript(self.prompt(renderer), ())]

    def tokens_past(self, limit: int, renderer: Renderer) -> int | None:
        return renderer.tokens_past(limit, self.messages, self.bare_for_base)


class TextPrompt(ChatPrompt):
    """The model goes on from plain text until it writes one of some marks."""

    @property
    def _until(self) -> list[str]:
        return list(filter(None, self.messages[0].fields().get("until", ())))

    def prompt(self, renderer: Renderer) -> Tokens:
        return _encoded(renderer.tokenizer, self.messages[0].content)

    def stop(self, renderer: Renderer) -> Tokens:
        """The ends of a text, and every token that holds a mark. One that spans tokens is cut later."""
        ends = {renderer.tokenizer.eos_token_id, *renderer.chat.declared_stops()} - {None}
        return tuple(sorted(ends.union(*(tokens_holding(renderer.tokenizer, mark) for mark in self._until))))

    def reply(self, renderer: Renderer, prompt: Tokens, tokens: Tokens) -> tuple[str, bool]:
        whole = text = renderer.tokenizer.decode(list(tokens), skip_special_tokens=True)
        for mark in self._until:
            text = text.partition(mark)[0]
        return text, text != whole

    tokens_past = Question.tokens_past

    def as_prompt(self) -> tuple[Message, ...]:
        return (Message("user", self.messages[0].content),)


class GivenReplies(Question):
    """The model scores the assistant's turns."""

    def transcripts(self, renderer: Renderer) -> list[Transcript]:
        return renderer.transcripts(self.messages)

    def texts(self, renderer: Renderer, last: Transcript, scores: Sequence[tuple[float, bool]]) -> tuple[str, str]:
        """The prompt and the response to store. Each score is a log-probability, and whether that text is greedy."""
        start = last.spans[-1][0]
        return renderer.decode(last.tokens[:start]), renderer.decode(last.tokens[start:])


class Continuations(GivenReplies):
    """The model scores each of some continuations of plain text."""

    @property
    def options(self) -> list[tuple[str, str]]:
        """Each is the rest of its context, and the text that is scored."""
        return self.messages[0].fields()["continuations"]

    def transcripts(self, renderer: Renderer) -> list[Transcript]:
        """The space at the end of a context belongs to what follows it."""
        tokenizer, transcripts = renderer.tokenizer, []
        for rest, continuation in self.options:
            text = self.messages[0].content + rest
            prompt = _encoded(tokenizer, text.rstrip())
            if text:
                reply = _encoded(tokenizer, text + continuation)[len(prompt) :]
            else:
                prompt = (_start(tokenizer),)
                reply = tuple(tokenizer.encode(continuation, add_special_tokens=False))
            transcripts.append(Transcript.of_reply(prompt, reply))
        return transcripts

    def texts(self, renderer: Renderer, last: Transcript, scores: Sequence[tuple[float, bool]]) -> tuple[str, str]:
        return self.messages[0].content, json.dumps(scores)

    def shown(self, renderer: Renderer) -> str:
        return self.messages[0].content + " or ".join(rest + ending.join(MARKS) for rest, ending in self.options)

    def as_prompt(self) -> tuple[Message, ...]:
        return (Message("user", self.messages[0].content),)

    def readable(self, response: str) -> str:
        scored = enumerate(zip(self.options, json.loads(response), strict=True))
        return "\n".join(f"option {place} ({score:.2f}): {''.join(x).strip()}" for place, (x, (score, _)) in scored)


def question_of(messages: tuple[Message, ...], gives_replies: bool = False, bare_for_base: bool = False) -> Question:
    """From the form in which questions are stored and hashed."""
    details = messages[0].fields() if messages[0].details else {}
    if "continuations" in details:
        return Continuations(messages)
    if "max_tokens" in details:
        return TextPrompt(messages)
    return GivenReplies(messages) if gives_replies else ChatPrompt(messages, bare_for_base)


def _start(tokenizer: Any) -> int:
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def _encoded(tokenizer: Any, text: str) -> Tokens:
    has_start = text.startswith(tokenizer.decode(_start(tokenizer)))
    return tuple(tokenizer.encode(text, add_special_tokens=not has_start)) or (_start(tokenizer),)


@cache
def _token_texts(tokenizer: Any) -> list[str]:
    return tokenizer.batch_decode([[token] for token in range(len(tokenizer))])


@cache
def tokens_holding(tokenizer: Any, mark: str) -> frozenset[int]:
    return frozenset(token for token, text in enumerate(_token_texts(tokenizer)) if mark in text)


def _marked(renderer: Renderer, transcript: Transcript) -> str:
    """Each part is cut from the decoded whole, since a tokenizer can drop the space that starts a part."""

    def text_up_to(place: int | None) -> str:
        return renderer.tokenizer.decode(list(transcript.tokens[:place]), clean_up_tokenization_spaces=False)

    text = text_up_to(None)
    for start, end in ((len(text_up_to(place)) for place in span) for span in reversed(transcript.spans)):
        text = text[:start] + text[start:end].join(MARKS) + text[end:]
    return text
