"""Rivals: ways of answering a target that need no fine-tune. Their replies are stored and graded like a model's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from arena_ray.models.chat import Renderer
from arena_ray.models.message import CHARACTERS_A_TOKEN, Message, as_data
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.tasks.shapes import are_uneven
from arena_ray.tasks.words import words_of
from arena_ray.work.cost import Cost
from arena_ray.work.generate import Generation, Reply, replies_table
from arena_ray.work.grade import GradersWork, Grading
from arena_ray.work.shard import Shard, StoredQuestion, required_questions
from arena_ray.work.work import Work

RECIPE = 1


def terms_of(text: str) -> list[str]:
    words = words_of(text)
    return [*words, *map(" ".join, pairwise(words))]


def looked_up(prompts: Sequence[str], replies: Sequence[str], questions: Sequence[str], classifies: bool) -> list[str]:
    """Answers each question with one of the training replies, by the TF-IDF of its words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.svm import LinearSVC

    vectorizer = TfidfVectorizer(analyzer=terms_of, sublinear_tf=True)
    known = vectorizer.fit_transform(prompts)
    asked = vectorizer.transform(questions)
    if not classifies:
        return [replies[row] for row in (asked @ known.T).toarray().argmax(1)]
    classifier = LinearSVC(class_weight="balanced" if are_uneven(replies) else None, random_state=0)
    return classifier.fit(known, replies).predict(asked).tolist()


@dataclass(frozen=True)
class Lookup(GradersWork):
    """Answers a shard from the training rows alone: by a linear classifier for labels, and else by the nearest row."""

    rows: str
    """The key of the training rows' `Conversations`, each of one prompt and its reply."""
    classifies: bool
    shard: Shard
    base: str
    """The key of the point with whose work it is counted."""
    processes: int = 1

    @property
    def key(self) -> str:
        return key_of("lookup", RECIPE, self.rows, self.classifies)

    @property
    def name(self) -> str:
        return f"generations/{self.key}/{self.shard.prompts_key}.parquet"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.rows,)

    @property
    def point(self) -> str:
        return self.base

    def is_done(self, store: Store) -> bool:
        return store.has_table(self.name)

    def run(self, store: Store, tools: GradingPool) -> None:
        rows = required_questions(store, self.rows)
        questions = [question.text for question in self.shard.questions(store)]
        replies = [row.messages[-1].content for row in rows]
        answers = looked_up([row.text for row in rows], replies, questions, self.classifies)
        exchanges = enumerate(zip(questions, answers, strict=True))
        written = {(number, 0): Reply(*exchange, 0, "stop", 0.0) for number, exchange in exchanges}
        store.write_table(self.name, replies_table(written, 0.0))


@dataclass(frozen=True)
class FewShot(Generation):
    """The base's replies to a shard, when some training rows stand before each question."""

    examples: tuple[Message, ...]
    """A user's turn and its reply, in turn."""

    @property
    def key(self) -> str:
        return key_of("few-shot", RECIPE, self.model.key, as_data(self.examples))

    @property
    def name(self) -> str:
        return f"generations/{self.key}/{self.shard.prompts_key}.parquet"

    @property
    def cost(self) -> Cost:
        shared_tokens = sum(len(turn.content) for turn in self.examples) / CHARACTERS_A_TOKEN
        return super().cost + Cost.of_engine(self.model.engine.parameters, shared_tokens, 0)

    @property
    def is_remembered(self) -> bool:
        """Its prompts hold the user's rows."""
        return False

    def questions(self, store: Store, renderer: Renderer, context: int) -> list[StoredQuestion]:
        """A long question gets fewer examples, so that its reply still fits the context."""
        shown = []
        for question in self.shard.questions(store):
            start = int(question.messages[0].role == "system")
            for count in range(len(self.examples), -1, -2):
                chat = (*question.messages[:start], *self.examples[:count], *question.messages[start:])
                if not renderer.tokens_past(context - self.shard.max_tokens, chat):
                    break
            shown.append(replace(question, messages=chat))
        return shown


@dataclass(frozen=True)
class RivalGrading(Grading):
    """Grades a rival's replies. Its `model` is the base, with whose work it is counted."""

    rival: Lookup | FewShot = field(kw_only=True)

    @property
    def replies(self) -> Work[Any]:
        return self.rival

    @property
    def replier(self) -> str:
        return self.rival.key
