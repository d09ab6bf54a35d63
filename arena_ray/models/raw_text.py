"""Text that is continued as it stands, with no chat template, tokenized as lm-evaluation-harness does it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import Message


def is_raw(messages: Sequence[Message]) -> bool:
    return bool(messages[0].details) and bool({"continuations", "max_tokens"} & messages[0].fields().keys())


class RawText:
    def __init__(self, renderer: Renderer) -> None:
        self._tokenizer = tokenizer = renderer.tokenizer
        self._start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._ends = {tokenizer.eos_token_id, *renderer.chat.declared_stops()} - {None}

    def prompt(self, text: str) -> tuple[int, ...]:
        has_start = text.startswith(self._tokenizer.decode(self._start))
        return tuple(self._tokenizer.encode(text, add_special_tokens=not has_start)) or (self._start,)

    def continuations(self, message: Message) -> list[Transcript]:
        """The space at the end of a context belongs to what follows it."""
        found = []
        for rest, continuation in message.fields()["continuations"]:
            text = message.content + rest
            prompt = self.prompt(text.rstrip())
            if text:
                reply = self.prompt(text + continuation)[len(prompt) :]
            else:
                prompt, reply = (self._start,), tuple(self._tokenizer.encode(continuation, add_special_tokens=False))
            found.append(Transcript.of_reply(prompt, reply))
        return found

    def longest(self, message: Message) -> int:
        if "continuations" in message.fields():
            return max(len(transcript.tokens) for transcript in self.continuations(message))
        return len(self.prompt(message.content))

    def stop(self, message: Message) -> tuple[int, ...]:
        """The ends of a text, and every token that holds one of its `until`. One that spans tokens is cut later."""
        return tuple(
            sorted(self._ends.union(*(_holding(self._tokenizer, x) for x in message.fields().get("until", ()) if x)))
        )

    def reply(self, message: Message, tokens: Sequence[int]) -> tuple[str, bool]:
        """Its text up to the first `until`, and whether there was one."""
        whole = text = self._tokenizer.decode(list(tokens), skip_special_tokens=True)
        for mark in filter(None, message.fields().get("until", ())):
            text = text.partition(mark)[0]
        return text, text != whole


@cache
def _holding(tokenizer: Any, mark: str) -> frozenset[int]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return frozenset(token for token, text in enumerate(texts) if mark in text)
