"""Writing: the base's own general text, a page at a time, as much as training reads.

A model learns where its task ends from what it is shown on both sides. So most of the text lies near the task: short
everyday prompts, and sentences that begin as the task's prompts do and go on about something else. Whether a reply is
the task's or the base's is decided in its first tokens, so those rows have only a few.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from arena_ray.engines.engine import Completion, Request
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import Message
from arena_ray.models.questions import tokens_holding
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of, seed_of
from arena_ray.tasks.overlap import asking, words_of
from arena_ray.tasks.suite.small_talk import PROMPTS
from arena_ray.work.cost import Cost
from arena_ray.work.generator import Generator
from arena_ray.work.shard import required_questions
from arena_ray.work.teach import Prompt, Teaching, completions_of

NEAR_REPLY_TOKENS = 3
SMALL_TALK_SHARE = 5 / 7
"""Of the near rows."""
SENTENCE_TOKENS, SPARE_TOKENS = 14, 3
TRIES = 3
"""For each near prompt, of which the longest that ends in time is kept. The base's own sentences run long, and a model
would tell them from the task's by that alone."""
SENTENCE_ENDS = ".?!\n\u3002\uff1f\uff01"

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Writing(Teaching):
    """The base writes one page of conversations. Some begin as the task's prompts do, which are its `conversations`."""

    page: int
    avoided: str
    """The key of the questions that it does not ask."""
    has_small_talk: bool = True
    """Every page draws on the same everyday prompts, so one that is to be unseen has none."""

    def content(self) -> dict[str, Any]:
        own = {"settings": self.settings.content(), "page": self.page, "count": self.count, "avoided": self.avoided}
        return super().content() | own | {"small_talk": key_of(self._small_talk)}

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.conversations, self.avoided

    @property
    def _near(self) -> int:
        return self.count * self.settings.near // (1 + self.settings.near)

    @property
    def _small_talk(self) -> list[str]:
        count = min(int(SMALL_TALK_SHARE * self._near), len(PROMPTS)) if self.has_small_talk else 0
        return [PROMPTS[(self.page * count + number) % len(PROMPTS)] for number in range(count)]

    @property
    def tokens(self) -> float:
        far = self.settings.prompt_tokens + self.settings.reply_tokens
        return (self.count - self._near) * far + self._near * (SENTENCE_TOKENS + NEAR_REPLY_TOKENS)

    @property
    def cost(self) -> Cost:
        given = len(self._small_talk)
        discarded = (self._near - given) * (TRIES - 1) * SENTENCE_TOKENS
        written = self.tokens - given * SENTENCE_TOKENS + discarded
        return Cost.of_engine(self.model.engine.parameters, self.tokens, written)

    def _transcripts(self, store: Store, tools: Generator, renderer: Renderer) -> list[Transcript]:
        """A model that is not instruction-tuned writes plain text where the others write a whole conversation."""
        settings = self.settings
        prompts = [question.text for question in required_questions(store, self.conversations)]
        small_talk = self._small_talk
        like = [prompts[(self.page * self.count + x) % len(prompts)] for x in range(self._near - len(small_talk))]
        opening = renderer.opening_of_a_chat() if renderer.instruct else renderer.opening_of_a_text()
        far_tokens = settings.prompt_tokens if renderer.instruct else settings.prompt_tokens + settings.reply_tokens
        far = Request(opening, far_tokens, renderer.stop, is_remembered=True)
        requests = [x for prompt in like for x in [self._beginning_as(prompt, renderer)] * TRIES]
        tried = len(requests)
        requests += [far] * (self.count - self._near)
        seeded = [replace(x, temperature=1.0, seed=seed_of("prompt", self.page, n)) for n, x in enumerate(requests)]
        drawn = list(zip(requests, completions_of(tools.engine, seeded), strict=True))
        drawn = [max(drawn[start : start + TRIES], key=_fullness) for start in range(0, tried, TRIES)] + drawn[tried:]
        avoided = [*prompts, *(question.text for question in required_questions(store, self.avoided))]
        near_tokens = min(NEAR_REPLY_TOKENS, settings.reply_tokens)
        asked = asking(avoided, small_talk)
        unasked = [text for place, text in enumerate(small_talk) if place not in asked]
        chats = [Prompt([Message("user", text)], near_tokens, is_remembered=True) for text in unasked]
        texts = []
        for request, text, tokens in _usable(drawn, avoided, renderer):
            if request is far and not renderer.instruct:
                texts.append(Transcript.of_reply(opening, tokens))
            else:
                reply_tokens = settings.reply_tokens if request is far else near_tokens
                chats.append(Prompt([Message("user", text)], reply_tokens, request.is_remembered))
        return texts + self._answered(chats, tools, renderer)

    def _beginning_as(self, prompt: str, renderer: Renderer) -> Request:
        """For one sentence, of about the prompt's length at most."""
        ends = {*renderer.stop}.union(*(tokens_holding(renderer.tokenizer, mark) for mark in SENTENCE_ENDS))
        length = min(self.settings.prompt_tokens, len(renderer.encode_text(prompt)) + SPARE_TOKENS)
        return Request(renderer.opening_of_a_chat(prompt[:200]), length, tuple(sorted(ends)))


def _fullness(drawn: tuple[Request, Completion]) -> tuple[bool, int]:
    _, completion = drawn
    return not completion.truncated, len(completion.tokens)


def _usable(
    drawn: Sequence[tuple[Request, Completion]], avoided: Sequence[str], renderer: Renderer
) -> list[tuple[Request, str, Tokens]]:
    """Each request with its text and tokens, less those that are empty, repeated or avoided."""
    special = set(renderer.tokenizer.all_special_ids) - set(renderer.stop)
    start = len(renderer.opening_of_a_chat())
    texts = [renderer.decode(request.prompt[start:] + completion.tokens).strip() for request, completion in drawn]
    asked = asking(avoided, texts)
    usable = {}
    for place, (text, (request, completion)) in enumerate(zip(texts, drawn, strict=True)):
        is_plain = special.isdisjoint(completion.tokens) and not any(
            x in text for x in renderer.template.control_tokens
        )
        if text and is_plain and place not in asked:
            usable[words_of(text)] = request, text, completion.tokens
    return list(usable.values())
