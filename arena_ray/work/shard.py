"""A fixed part of a benchmark's questions, with how they are asked and graded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from arena_ray.config.schema import Evaluation
from arena_ray.errors import ArenaError
from arena_ray.models.chat import Chat
from arena_ray.models.message import Message, as_data
from arena_ray.models.raw_text import is_raw
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.task import Benchmark, Example


@dataclass(frozen=True)
class Question:
    messages: tuple[Message, ...]
    gold: dict[str, Any]

    @property
    def text(self) -> str:
        """The user's last turn."""
        return next(turn.content for turn in reversed(self.messages) if turn.role == "user")


@dataclass(frozen=True)
class Shard:
    """The questions themselves lie in the store, where the driver puts them, so that work stays small."""

    key: str
    prompts_key: str
    """Leaves out the grading, so that another grader meets the same replies."""
    grader: Grader | None
    samples: int
    temperature: float
    max_tokens: int
    bare_for_base: bool
    seed: int
    size: int
    """How many questions it has."""
    is_raw: bool
    """Whether they are a harness's, which are not chats."""

    def save(self, store: Store, questions: Sequence[Example]) -> None:
        save_questions(store, self.key, questions)

    def questions(self, store: Store) -> list[Question]:
        return required_questions(store, self.key)


def _name(shard_key: str) -> str:
    return f"questions/{shard_key}.json"


def save_questions(store: Store, key: str, questions: Sequence[Example | Question]) -> None:
    if store.read_json(_name(key)) is None:
        store.write_json(_name(key), {"questions": [[as_data(x.messages), x.gold] for x in questions]})


def required_questions(store: Store, key: str) -> list[Question]:
    if (found := stored_questions(store, key)) is None:
        raise ArenaError(f"{store.address(_name(key))} is missing or damaged")
    return found


def stored_questions(store: Store, shard_key: str) -> list[Question] | None:
    if (stored := store.read_json(_name(shard_key))) is None:
        return None
    return [Question(tuple(Message(*turn) for turn in turns), gold) for turns, gold in stored["questions"]]


def shards_of(benchmark: Benchmark, settings: Evaluation, chat: Chat) -> Iterator[tuple[Shard, Sequence[Example]]]:
    grader, temperature, bare = benchmark.grader, float(benchmark.temperature), benchmark.bare_for_base
    decoding = benchmark.samples, temperature, benchmark.max_tokens
    for start in range(0, len(benchmark.questions), settings.shard_size):
        questions = benchmark.questions[start : start + settings.shard_size]
        seed = settings.seed if temperature else 0
        asked = [as_data(question.messages) for question in questions]
        revision = () if grader else chat.revision_for(question.messages for question in questions)
        prompts_key = key_of(asked, bare, (*decoding, seed) if grader else None, *revision)
        key = key_of(prompts_key, grader and grader.key, [x.gold for x in questions])
        raw = is_raw(questions[0].messages)
        yield Shard(key, prompts_key, grader, *decoding, bare, settings.seed, len(questions), raw), questions
