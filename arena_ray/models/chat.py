"""The one renderer that makes the tokens for SFT, for rollouts and for evaluation."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from arena_ray.errors import InputError, cause
from arena_ray.models.message import Message
from arena_ray.models.release_prompts import framing_of, release_prompt
from arena_ray.models.source import Source, read_json
from arena_ray.models.template import MARK, Template
from arena_ray.models.thinking import CLOSE, OPEN, Marks, split_thinking
from arena_ray.store.keys import key_of

EMPTY_BLOCK_END = f"\n{CLOSE}\n\n"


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


class _Form(NamedTuple):
    """What keys need to know of a tokenizer and its template."""

    is_simple: bool = True
    """Whether a reply is its bare text and its stop token, after a prompt to which the tokenizer appends nothing."""
    think_opening: str = ""
    edge_tokens: tuple[str, ...] = ()
    has_a_thinking_switch: bool = False


@dataclass(frozen=True)
class Chat:
    """All that decides how messages become tokens."""

    tokenizer: Source
    model: Source
    template: str | None = None
    """Jinja text or `plain`; None takes the tokenizer's."""
    system: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    thinks: bool = False
    """Whether prompts ask for reasoning, since the data teaches it. A training row's prompt follows its own reply."""

    @cached_property
    def key(self) -> str:
        return key_of(self.training_key, "thinks") if self.thinks else self.training_key

    @cached_property
    def training_key(self) -> str:
        parts = self.tokenizer.tokenizer_digest(), self.declared_stops(), self.template, self.system, self.arguments
        if self.form.is_simple:
            return key_of(*parts)
        return key_of(*parts, "the template's own text")

    def settings(self) -> dict[str, Any]:
        """What a checkpoint's manifest and a plan record of it."""
        thinks = {"thinks": True} if self.thinks else {}
        return {"template": self.template, "system": self.system, "arguments": self.arguments} | thinks

    def declared_stops(self) -> list[int]:
        """From the first that has any: the tokenizer's folder, then the model's."""
        for source in (self.tokenizer, self.model):
            for name in ("generation_config.json", "config.json"):
                path = source.folder(weights=False) / name
                if path.exists() and (ids := read_json(path).get("eos_token_id")) is not None:
                    return ids if isinstance(ids, list) else [ids]
        return []

    @cached_property
    def form(self) -> _Form:
        if not self.tokenizer.has_tokenizer():
            return _Form()
        renderer = Renderer(self)
        template = renderer.template
        is_bare = template.marks in (Marks(), Marks(lead=EMPTY_BLOCK_END)) and not template.takes_parts
        is_simple = is_bare and template.closing_token == next(iter(template.added_after_a_reply), None)
        is_simple &= tuple(renderer.tokenizer.encode("?")) == renderer.encode_text("?")
        opening = template.marks.opening_in(template.text([Message("user", "?")]))
        return _Form(is_simple, opening, template.edge_tokens, template.has_a_thinking_switch)

    def revision_for(self, conversations: Iterable[Sequence[Message]], with_replies: bool = True) -> tuple[str, ...]:
        """Joins the key of what is made from them, if an earlier release gave them other tokens."""
        turns = [x for chat in conversations for x in chat]
        opening = self.form.think_opening
        edges = self.form.edge_tokens
        revisions = []
        if (
            opening
            and with_replies
            and (CLOSE not in opening or any("think>" in x.content for x in turns if x.is_target))
        ):
            revisions.append("one think block")
        if any(turn.content.startswith(edges) or turn.content.endswith(edges) for turn in turns):
            revisions.append("one start and one end")
        return tuple(revisions)


class Renderer:
    """Turns conversations into token ids by a model's chat template, and replies back into text."""

    def __init__(self, chat: Chat) -> None:
        from transformers import AutoTokenizer

        self.chat = chat
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(chat.tokenizer.folder(weights=False))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the tokenizer of {chat.tokenizer.location}: {cause(error)}") from error
        own = [token for token in (self.tokenizer.eos_token_id, *chat.declared_stops()) if token is not None]
        if not own:
            raise InputError(f"{chat.tokenizer.location} names no end-of-sequence token")
        self.template = Template(self.tokenizer, chat.template, chat.system, chat.arguments, own)
        closing = self.template.closing_token
        # A base model never learned its template's closing token, and a frozen head cannot learn it either.
        self.instruct = closing in own
        self.end: int = closing if closing is not None and self.instruct else own[0]
        self.stop = tuple(sorted({*own, closing if closing is not None else self.end}))
        whole = self.tokenizer.encode("?")
        bare = self._encode_bare("?")
        self.start = tuple(whole[: whole.index(bare[0])])
        """What the tokenizer puts before any text."""

    def text(self, messages: Sequence[Message]) -> str:
        return self.template.text(messages, thinking=self.chat.thinks)

    def prompt(self, messages: Sequence[Message], bare_for_base: bool = False) -> tuple[int, ...]:
        if framing_of(messages):
            return release_prompt(messages, self.tokenizer, self.text)
        if bare_for_base and not self.instruct:
            return self.encode_text(self.template.cleaned(messages[-1].content))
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
        rendered: list[Transcript] = []
        for turn, message in enumerate(messages):
            if message.is_target:
                prompt, reply = self._turn(messages[:turn], message)
                continues = rendered and prompt[: len(rendered[-1].tokens)] == rendered[-1].tokens
                spans = rendered.pop().spans if continues else ()
                rendered.append(Transcript(prompt + reply, (*spans, (len(prompt), len(prompt) + len(reply)))))
        return rendered

    def after_calls(self, results: Sequence[tuple[str, str]]) -> tuple[int, ...]:
        """Returns the tokens between a reply that called tools and the next reply. Each result has its tool's name.

        They are cut from a chat with stand-in calls, so the model's own turns are never rendered again.
        """
        calls, turns = [], []
        for number, (name, result) in enumerate(results):
            call_id = f"call{number:05}"
            name = self.template.defused(name)
            calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": {"x": MARK}}})
            turns.append(Message.of("tool", self.template.defused(result), tool_call_id=call_id, name=name))
        whole = self.text([Message("user", "?"), Message.of("assistant", "", tool_calls=calls), *turns])
        rest = whole.split(MARK, len(calls))[-1]
        stops = (self.tokenizer.decode([stop]) for stop in self.stop)
        ends = [rest.find(stop) + len(stop) for stop in stops if stop in rest]
        if not ends:
            raise InputError("the chat template does not end a turn that calls a tool with a stop token")
        return self._encode_bare(rest[min(ends) :].encode(errors="replace").decode())

    def decode(self, tokens: Sequence[int]) -> str:
        """Without the stop token. Other special tokens stay, as think tags may be among them."""
        text = tokens[:-1] if tokens and tokens[-1] in self.stop else tokens
        return self.tokenizer.decode(list(text), clean_up_tokenization_spaces=False)

    def reply(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text to grade, with think tags for the model's own marks. A block that the prompt opened is opened."""
        marks = self.template.marks
        thinks = self.tokenizer.decode(list(prompt[-32:])).rstrip().endswith(marks.open)
        return OPEN * thinks + marks.standardised(self.decode(tokens))

    def _turn(self, history: Sequence[Message], message: Message) -> tuple[tuple[int, ...], tuple[int, ...]]:
        text, answer, end = self._written_after_its_prompt(history, message)
        prompt = self._encode(text)
        joined = self._encode(text + answer)
        # Where a token spans the boundary, no model could generate it after this prompt.
        reply = (joined[len(prompt) :] if joined[: len(prompt)] == prompt else self._encode_bare(answer)) + (end,)
        if _visible(self.decode(reply)) != _visible(answer):
            raise InputError(f"the reply {answer[:60]!r} changes when the tokenizer encodes and decodes it")
        return prompt, reply

    def _written_after_its_prompt(self, history: Sequence[Message], message: Message) -> tuple[str, str, int]:
        """The prompt, the reply and its stop token. They are the template's own text wherever that can be generated.

        Many templates write a past turn without the reasoning, or the empty block, that it was generated with. Those
        are put back.
        """
        template, marks = self.template, self.template.marks
        prompt = template.text(history)
        content = template.cleaned(message.content)
        content = marks.standardised(content) if marks.close in content or marks.lead.strip() else content
        inline, said = split_thinking(content, marks.opening_in(prompt).strip() == marks.open)
        if reasoning := "\n\n".join(filter(None, [message.fields().get("reasoning_content"), inline])):
            prompt = template.text(history, thinking=True)
        turn = message.changed(content=said, reasoning_content=reasoning)
        whole = template.text([*history, turn], open_turn=False, thinking=bool(reasoning))
        if not template.is_plain and whole.startswith(prompt) and _holds(whole[len(prompt) :], reasoning, turn.content):
            return prompt, *self._up_to_its_stop(whole[len(prompt) :])
        if not ((opening := marks.opening_in(prompt)) or message.details) and marks.open == OPEN:
            turn = message.changed(content=content)  # a block in its text stays as it was written
            reasoning = ""
        start = prompt.removesuffix(opening)
        is_open = bool(opening) and marks.close not in opening
        said, end = self._without_a_block(history, turn.changed(reasoning_content=None), bool(reasoning))
        if not reasoning and marks.open in said and opening:  # it has a block of its own, in some other place
            return start, said, end
        space = " " if template.is_plain else marks.lead * marks.lead.isspace()
        rest = f"{reasoning}\n{marks.close}\n\n{said.removeprefix(space)}"
        if is_open:
            return prompt, rest, end
        return (start, f"{space}{marks.open}\n{rest}", end) if reasoning else (prompt, said, end)

    def _without_a_block(self, history: Sequence[Message], turn: Message, thinking: bool) -> tuple[str, int]:
        """What the template writes for a turn, however it lays out the earlier ones."""
        template, marks = self.template, self.template.marks
        if template.is_plain or not turn.calls:
            lead = " " if template.is_plain else "" if marks.close in marks.lead else marks.lead
            return lead + turn.content + marks.trail, self.end
        whole, plain = (template.text([*history, x], False, thinking) for x in (turn, Message("assistant", MARK)))
        start = plain.partition(MARK)[0].removesuffix(marks.lead)
        if not whole.startswith(start := start.removesuffix(marks.opening_in(start))):
            raise InputError("the chat template does not write this reply after the prompt that it would follow")
        said, end = self._up_to_its_stop(whole[len(start) :])
        return re.sub(rf"\A\s*(?:{re.escape(marks.open)}\s*)?{re.escape(marks.close)}\s*", "", said), end

    def _up_to_its_stop(self, written: str) -> tuple[str, int]:
        stops = [(written.find(text), stop) for stop in self.stop if (text := self.tokenizer.decode([stop])) in written]
        place, stop = min(stops, default=(len(written.rstrip()), self.end))
        return written[:place], stop if self.instruct else self.end

    def encode_text(self, text: str) -> tuple[int, ...]:
        """With the tokenizer's start, and without any end token that it would append."""
        return self.start + self._encode_bare(text)

    def _encode_bare(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def _encode(self, text: str) -> tuple[int, ...]:
        return self.encode_text(text) if self.template.is_plain else self._encode_bare(text)  # a template has its start


def _visible(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).split())


def _holds(text: str, *parts: str) -> bool:
    return all(part.strip() in text for part in parts)
