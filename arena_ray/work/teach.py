"""Teaching: a model writes or reads conversations, and its next-token distributions are stored to distil from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from actors.engine import Request
from arena_ray.config.schema import LessonSettings
from arena_ray.errors import ArenaError
from arena_ray.models.chat import MARK, Renderer, Transcript
from arena_ray.models.message import Message, as_data
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of, seed_of
from arena_ray.tasks.overlap import asking, words_of
from arena_ray.training.distillation_tables import as_table
from arena_ray.work.cost import REPLY_SHARE, Cost
from arena_ray.work.generate import EngineWork, Generator
from arena_ray.work.shard import StoredQuestion, required_questions, save_questions

RECIPE = 1
ROUNDS = 4
"""Of sampling, to make up for text that is empty, repeated or a benchmark's."""


@dataclass(frozen=True)
class Conversations:
    """What a teacher is given. It lies in the store, where the driver puts it."""

    chats: tuple[tuple[Message, ...], ...]

    @cached_property
    def key(self) -> str:
        return key_of("conversations", list(map(as_data, self.chats)))

    def save(self, store: Store) -> None:
        save_questions(store, self.key, [StoredQuestion(chat, {}) for chat in self.chats])


@dataclass(frozen=True)
class Teaching(EngineWork):
    """A conversation that has no reply gets the teacher's. The base samples it, and a tuned model answers greedily."""

    settings: LessonSettings
    conversations: str
    """The key of its `Conversations`."""
    writes_its_own: bool = False
    """Then those are the benchmarks' questions, which it must not ask."""

    @property
    def key(self) -> str:
        unused = set() if self.writes_its_own else {"count", "prompt_tokens"}
        settings = self.settings.model_dump(exclude=unused)
        return key_of(RECIPE, self.model.key, settings, self.conversations, self.writes_its_own)

    @property
    def name(self) -> str:
        return f"lessons/{self.key}.parquet"

    @property
    def inputs(self) -> tuple[str]:
        return (self.conversations,)

    @property
    def cost(self) -> Cost:
        settings = self.settings
        tokens = settings.count * (settings.prompt_tokens + settings.reply_tokens)
        return Cost.of_engine(
            self.model.engine.parameters, tokens, tokens if self.writes_its_own else tokens * REPLY_SHARE
        )

    def run(self, store: Store, tools: Generator) -> None:
        renderer, given = tools.load(self.model), required_questions(store, self.conversations)
        if not self.writes_its_own:
            transcripts = self._answered([question.messages for question in given], tools, renderer)
        elif renderer.instruct:
            opening = renderer.opening_of_a_chat()
            prompts = self._written(opening, self.settings.prompt_tokens, given, tools, renderer)
            transcripts = self._answered([[Message("user", text)] for text in prompts], tools, renderer)
        else:
            opening, length = renderer.opening_of_a_text(), self.settings.prompt_tokens + self.settings.reply_tokens
            texts = self._written(opening, length, given, tools, renderer)
            transcripts = [Transcript.of_reply(opening, tokens) for tokens in texts.values()]
        transcripts = [one for one in transcripts if len(one.tokens) < tools.engine.max_length]
        if not transcripts:
            raise ArenaError("the base wrote no usable text for an anchor: give the anchor `data`")
        (scores,) = tools.scored([transcripts], self.settings.top_k)
        rows = [(one, *scored.top) for one, scored in zip(transcripts, scores, strict=True) if scored.top]
        vocabulary = self.model.engine.vocabulary or tools.base.shapes[tools.base.head][0]
        store.write_table(self.name, as_table(rows, vocabulary), digest=self.model.digest(store))

    def _written(
        self,
        opening: tuple[int, ...],
        length: int,
        avoided: Sequence[StoredQuestion],
        tools: Generator,
        renderer: Renderer,
    ) -> dict[str, tuple[int, ...]]:
        """Distinct texts sampled after `opening`, each with its tokens."""
        found: dict[tuple[str, ...], tuple[str, tuple[int, ...]]] = {}
        special = set(renderer.tokenizer.all_special_ids) - set(renderer.stop)
        for attempt in range(ROUNDS):
            seeds = [seed_of("prompt", attempt, number) for number in range(self.settings.count - len(found))]
            drawn = tools.engine.generate([Request(opening, length, renderer.stop, 1.0, seed) for seed in seeds])
            texts = [renderer.decode(completion.tokens).strip() for completion in drawn]
            asked = asking((question.text for question in avoided), texts)
            for place, (text, completion) in enumerate(zip(texts, drawn, strict=True)):
                if text and place not in asked and MARK not in text and special.isdisjoint(completion.tokens):
                    found.setdefault(words_of(text), (text, completion.tokens))
        return dict(found.values())

    def _answered(self, chats: Iterable[Sequence[Message]], tools: Generator, renderer: Renderer) -> list[Transcript]:
        found, requests, temperature = [], [], 0.0 if self.model.tuned else 1.0
        for chat in chats:
            if chat[-1].role == "assistant":
                found += renderer.transcripts(chat)
                continue
            prompt, seed = renderer.prompt(chat), seed_of("reply", as_data(chat))
            if (room := tools.engine.max_length - 1 - len(prompt)) > 0:
                requests.append(
                    Request(prompt, min(room, self.settings.reply_tokens), renderer.stop, temperature, seed)
                )
        replies = zip(requests, tools.engine.generate(requests), strict=True)
        return found + [Transcript.of_reply(request.prompt, reply.tokens) for request, reply in replies]
