"""A fixed part of a benchmark's questions, with how they are asked and graded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from arena_ray.config.schema import Evaluation
from arena_ray.errors import ArenaError
from arena_ray.models.chat import Chat
from arena_ray.models.message import CHARACTERS_A_TOKEN, Message, as_data, last_question
from arena_ray.models.questions import ChatPrompt, Question, question_of
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.task import Benchmark, Example

CHARACTERS_A_REPLY_TOKEN = 2
"""Labels, code and records take more tokens than prose."""


@dataclass(frozen=True)
class StoredQuestion:
    """A question as it is read back from the store."""

    messages: tuple[Message, ...]
    gold: dict[str, Any]

    @property
    def text(self) -> str:
        return last_question(self.messages)


@dataclass(frozen=True)
class Shard:
    """The questions themselves lie in the store, where the driver puts them, so that work stays small."""

    key: str
    prompts_key: str
    """Leaves out the grading, so that another grader meets the same replies."""
    grader: Grader
    samples: int
    temperature: float
    max_tokens: int
    """0 where nothing is generated."""
    bare_for_base: bool
    seed: int
    size: int
    """How many questions it has."""
    read_tokens: int
    """About how many tokens the model reads for one question."""
    taught_tokens: int = 0
    """About how long a tuned model's reply is, where the file's own replies show that."""
    is_built_in: bool = False

    def questions(self, store: Store) -> list[StoredQuestion]:
        return required_questions(store, self.key)

    def posed(self, question: StoredQuestion) -> Question:
        return question_of(question.messages, self.grader.kind.is_likelihood, self.bare_for_base)


def _name(key: str) -> str:
    return f"questions/{key}.json"


def save_questions(store: Store, key: str, questions: Sequence[Example | StoredQuestion]) -> None:
    if store.read_json(_name(key)) is None:
        store.write_json(_name(key), {"questions": [[as_data(x.messages), x.gold] for x in questions]})


def required_questions(store: Store, key: str) -> list[StoredQuestion]:
    if (questions := stored_questions(store, key)) is None:
        raise ArenaError(f"{store.address(_name(key))} is missing or damaged")
    return questions


def stored_questions(store: Store, key: str) -> list[StoredQuestion] | None:
    if (stored := store.read_json(_name(key))) is None:
        return None
    return [StoredQuestion(tuple(Message(*turn) for turn in turns), gold) for turns, gold in stored["questions"]]


def shards_of(benchmark: Benchmark, settings: Evaluation, chat: Chat) -> Iterator[tuple[Shard, Sequence[Example]]]:
    grader = benchmark.grader
    samples = benchmark.samples
    temperature = float(benchmark.temperature)
    decoding = samples, temperature, benchmark.max_tokens, settings.seed if temperature else 0
    for start in range(0, len(benchmark.questions), settings.shard_size):
        questions = benchmark.questions[start : start + settings.shard_size]
        chats = [question.messages for question in questions]
        bare = benchmark.bare_for_base
        is_given = grader.kind.is_likelihood
        how = None if is_given else decoding, *chat.revision_for(chats, with_replies=is_given)
        if grader.environment:  # it reads the rows, and gives its rewards as the episodes are played
            how += (grader.key, key_of([question.gold for question in questions]))
        prompts_key = key_of(list(map(as_data, chats)), bare, *how)
        key = key_of(prompts_key, grader.key or None, [question.gold for question in questions])
        written = benchmark.max_tokens if any(isinstance(benchmark.posed(x), ChatPrompt) for x in questions) else 0
        characters = sum(len(turn.content) + len(turn.details) for turns in chats for turn in turns)
        taught = math.ceil(fmean(len(question.taught) for question in questions) / CHARACTERS_A_REPLY_TOKEN)
        shard = Shard(
            key=key,
            prompts_key=prompts_key,
            grader=grader,
            samples=samples,
            temperature=temperature,
            max_tokens=written,
            bare_for_base=bare,
            seed=settings.seed,
            size=len(questions),
            read_tokens=round(characters / CHARACTERS_A_TOKEN / len(questions)),
            taught_tokens=taught,
            is_built_in=benchmark.synthetic,
        )
        yield shard, questions
