"""Writing: the base's own general text, a page at a time, as much as training reads.

A model learns where its task ends from what it is shown on both sides. So most of the text begins as the task's prompts
do, and goes on about something else. Whether a reply is the task's or the base's is decided in its first tokens, so
those rows have only a few.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from actors.engine import Request
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import Message
from arena_ray.models.questions import tokens_holding
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of, seed_of
from arena_ray.tasks.overlap import asking, words_of
from arena_ray.work.generate import Generator
from arena_ray.work.shard import required_questions
from arena_ray.work.teach import RECIPE, Teaching

NEAR_REPLY_TOKENS = 6
SENTENCE_TOKENS = 14
SENTENCE_ENDS = ".?!\n\u3002\uff1f\uff01"

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Writing(Teaching):
    """Its `conversations` are the task's prompts."""

    page: int
    avoided: str
    """The key of the benchmarks' questions, which it does not ask. It is no part of the name, or another benchmark
    would have every anchored run trained again."""

    @property
    def text_key(self) -> str:
        return key_of(RECIPE, self.model.key, self.settings.content(), self.conversations)

    @property
    def key(self) -> str:
        return key_of(self.text_key, self.page, self.count)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.conversations, self.avoided

    @property
    def _near(self) -> int:
        return self.count * self.settings.near // (1 + self.settings.near)

    @property
    def tokens(self) -> float:
        far = self.settings.prompt_tokens + self.settings.reply_tokens
        return (self.count - self._near) * far + self._near * (SENTENCE_TOKENS + NEAR_REPLY_TOKENS)

    def _transcripts(self, store: Store, tools: Generator, renderer: Renderer) -> list[Transcript]:
        """A model that is not instruction-tuned writes plain text where the others write a whole conversation."""
        settings, prompts = self.settings, [x.text for x in required_questions(store, self.conversations)]
        avoided = [*prompts, *(question.text for question in required_questions(store, self.avoided))]
        ends = tuple(sorted({*renderer.stop}.union(*(tokens_holding(renderer.tokenizer, x) for x in SENTENCE_ENDS))))
        like = (prompts[(self.page * self.count + number) % len(prompts)][:200] for number in range(self._near))
        near = [Request(renderer.opening_of_a_chat(words), settings.prompt_tokens, ends) for words in like]
        if renderer.instruct:
            far = Request(renderer.opening_of_a_chat(), settings.prompt_tokens, renderer.stop)
        else:
            far = Request(renderer.opening_of_a_text(), settings.prompt_tokens + settings.reply_tokens, renderer.stop)
        chats, texts = [], []
        for request, text, tokens in self._sampled(
            [*near, *[far] * (self.count - len(near))], avoided, tools, renderer
        ):
            if request is not far:
                chats.append(([Message("user", text)], min(NEAR_REPLY_TOKENS, settings.reply_tokens)))
            elif renderer.instruct:
                chats.append(([Message("user", text)], settings.reply_tokens))
            else:
                texts.append(Transcript.of_reply(far.prompt, tokens))
        return texts + self._answered(chats, tools, renderer)

    def _sampled(
        self, requests: Sequence[Request], avoided: Sequence[str], tools: Generator, renderer: Renderer
    ) -> list[tuple[Request, str, Tokens]]:
        """Each request with its text and tokens, less those that are empty, repeated or avoided."""
        special, opening = set(renderer.tokenizer.all_special_ids) - set(renderer.stop), renderer.opening_of_a_chat()
        seeded = [replace(x, temperature=1.0, seed=seed_of("prompt", self.page, n)) for n, x in enumerate(requests)]
        drawn = list(zip(requests, (completion.tokens for completion in tools.engine.generate(seeded)), strict=True))
        texts = [renderer.decode(request.prompt[len(opening) :] + tokens).strip() for request, tokens in drawn]
        asked, found = asking(avoided, texts), {}
        for place, (text, (request, tokens)) in enumerate(zip(texts, drawn, strict=True)):
            if (
                text
                and place not in asked
                and not any(x in text for x in renderer.template.control_tokens)
                and special.isdisjoint(tokens)
            ):
                found[words_of(text)] = request, text, tokens
        return list(found.values())
