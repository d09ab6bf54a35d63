"""Teaching: a model writes or reads conversations, and its next-token distributions are stored to distil from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from arena_ray.config.schema import LessonSettings
from arena_ray.engines.engine import Completion, Engine, Request
from arena_ray.errors import ArenaError
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.message import Message, as_data
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of, seed_of
from arena_ray.training.distillation_tables import as_table
from arena_ray.work.cost import REPLY_SHARE, Cost
from arena_ray.work.generate import EngineWork
from arena_ray.work.generator import Generator
from arena_ray.work.shard import StoredQuestion, required_questions, save_questions

RECIPE = 1


@dataclass(frozen=True)
class Conversations:
    """What a teacher is given. It lies in the store, where the driver puts it."""

    chats: tuple[tuple[Message, ...], ...]

    @cached_property
    def key(self) -> str:
        return key_of("conversations", list(map(as_data, self.chats)))

    def save(self, store: Store) -> None:
        save_questions(store, self.key, [StoredQuestion(chat, {}) for chat in self.chats])


class Prompt(NamedTuple):
    """A conversation for a teacher to answer, unless it has its reply."""

    chat: Sequence[Message]
    reply_tokens: int
    is_remembered: bool = False


@dataclass(frozen=True)
class Teaching(EngineWork):
    """A conversation that has no reply gets the teacher's. The base samples it, and a tuned model answers greedily."""

    settings: LessonSettings
    conversations: str
    """The key of its `Conversations`."""
    count: int

    def content(self) -> dict[str, Any]:
        """Returns all that decides what is stored, as plain data."""
        settings = self.settings.model_dump(include={"reply_tokens", "top_k"})
        return {"recipe": RECIPE, "teacher": self.model.key, "settings": settings, "conversations": self.conversations}

    @property
    def key(self) -> str:
        return key_of(self.content())

    @property
    def name(self) -> str:
        return f"lessons/{self.key}.parquet"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.conversations,)

    @property
    def tokens(self) -> float:
        return self.count * (self.settings.prompt_tokens + self.settings.reply_tokens * REPLY_SHARE)

    @property
    def cost(self) -> Cost:
        return Cost.of_engine(self.model.engine.parameters, self.tokens, self.tokens)

    def run(self, store: Store, tools: Generator) -> None:
        transcripts = self._transcripts(store, tools, tools.load(self.model))
        transcripts = [transcript for transcript in transcripts if len(transcript.tokens) < tools.engine.max_length]
        if not transcripts:
            raise ArenaError("the base wrote no usable text for an anchor: give the anchor `data`")
        (scores,) = tools.scored([transcripts], self.settings.top_k)
        rows = [(transcript, *scored.top) for transcript, scored in zip(transcripts, scores, strict=True) if scored.top]
        vocabulary = self.model.engine.vocabulary or tools.base.shapes[tools.base.head][0]
        store.write_table(self.name, as_table(rows, vocabulary), digest=self.model.digest(store))

    def _transcripts(self, store: Store, tools: Generator, renderer: Renderer) -> list[Transcript]:
        given = required_questions(store, self.conversations)
        prompts = [Prompt(question.messages, self.settings.reply_tokens) for question in given]
        return self._answered(prompts, tools, renderer)

    def _answered(self, prompts: Iterable[Prompt], tools: Generator, renderer: Renderer) -> list[Transcript]:
        transcripts = []
        requests = []
        temperature = 0.0 if self.model.tuned else 1.0
        for chat, longest, is_remembered in prompts:
            if chat[-1].role == "assistant":
                transcripts += renderer.transcripts(chat)
                continue
            prompt = renderer.prompt(chat)
            seed = seed_of("reply", as_data(chat))
            if (room := tools.engine.max_length - 1 - len(prompt)) > 0:
                requests.append(Request(prompt, min(room, longest), renderer.stop, temperature, seed, is_remembered))
        replies = zip(requests, completions_of(tools.engine, requests), strict=True)
        return transcripts + [Transcript.of_reply(request.prompt, reply.tokens) for request, reply in replies]


def completions_of(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    """Returns the replies in order. Those that the machine remembers are written apart from the others.

    In 16 bits a reply can depend on its batch. This way, a sweep that is repeated in a new store writes the same text.
    """
    common = iter(engine.generate([request for request in requests if request.is_remembered]))
    own = iter(engine.generate([request for request in requests if not request.is_remembered]))
    return [next(common if request.is_remembered else own) for request in requests]
