"""The earlier tasks of a sequence: their benchmarks, the prompts that hold them in place, and how they differ."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from arena_ray.config.continuation import EarlierStage
from arena_ray.errors import InputError
from arena_ray.models.message import Message, last_question, without_reply
from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.store.files import Store
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.users import UsersGrader
from arena_ray.tasks.ordering import sample
from arena_ray.tasks.overlap import asking
from arena_ray.tasks.task import VALIDATION_ROWS, Benchmark, Example, TrainingSet, selection_half
from arena_ray.work.rivals import terms_of
from arena_ray.work.shard import required_questions
from arena_ray.work.teach import Conversations

MOST_ROWS = 20_000
"""So many of a sweep's training rows are kept for a later stage."""
COMPARED_ROWS, FEWEST_COMPARED = 500, 10
TOLD_APART = 0.8
"""Two kinds of text differ if a linear classifier on words gets this share of each right."""

Chats = Sequence[Sequence[Message]]


def rows_to_keep(data: TrainingSet) -> Conversations:
    return Conversations(tuple(dict.fromkeys(row.messages for row in sample(data.rows[:MOST_ROWS], None))))


def stored_benchmark(store: Store, planned: PlannedBenchmark) -> Benchmark:
    """Returns the benchmark with the very questions that an earlier sweep asked. Its file may be gone."""
    stored = [question for shard in planned.shards for question in required_questions(store, shard)]
    if planned.kind.is_of_the_harness:
        raise InputError(f"{planned.name} is a harness task, and cannot be taken over: give --after-data")
    grader = Grader.named(planned.grader)
    if isinstance(grader, UsersGrader) and planned.episode_limits:
        grader = grader.in_environment(*planned.episode_limits)
    if isinstance(grader, UsersGrader) and planned.file_layout:
        grader = grader.with_layout(planned.file_layout)
    questions = []
    for place, question in enumerate(stored):
        example = Example(question.messages, question.gold, question.text, f"{planned.name}, question {place + 1}")
        stratum = str(planned.strata[place]) if planned.strata else ""
        questions.append(replace(example, stratum=stratum, group=str(planned.groups[place]) if planned.groups else ""))
    return Benchmark(
        name=planned.name,
        questions=tuple(questions),
        weights=tuple(planned.weights),
        grader=grader,
        samples=planned.samples,
        temperature=planned.temperature,
        max_tokens=planned.max_tokens,
        bare_for_base=planned.bare_for_base,
        synthetic=planned.synthetic,
        dropped=0,
        has_own_size=True,
        is_taught=planned.is_taught,
        template=planned.template,
    )


def anchoring_prompts(stage: EarlierStage, scored: Iterable[str], count: int) -> Conversations:
    """Returns the prompts on which the earlier model teaches. None is a question that reports a result."""
    prompts = [without_reply(chat) for chat in stage.chats[: 2 * count]]
    asked = asking(scored, map(last_question, prompts))
    if len(asked) == len(prompts):
        raise InputError(f"every training row of {stage.record.name} is now a question that is scored")
    return Conversations(tuple(chat for place, chat in enumerate(prompts) if place not in asked)[:count])


def validation_prompts(stage: EarlierStage) -> Conversations:
    """Returns held-out prompts of the half that may choose settings."""
    halves = (x.questions[: selection_half(len(x.questions), x.groups)] for x in stage.benchmarks)
    return Conversations(tuple(without_reply(x.messages) for half in halves for x in half)[:VALIDATION_ROWS])


def require_distinct(data: TrainingSet, stages: Sequence[EarlierStage]) -> None:
    """Refuses a task that asks as an earlier one does and answers otherwise. No model could learn both."""
    chats = rows_to_keep(data).chats[:COMPARED_ROWS]
    for stage in stages:
        earlier = stage.chats[:COMPARED_ROWS]
        if _system_prompts(chats).isdisjoint(_system_prompts(earlier)):
            continue
        if _differ(_prompts(chats), _prompts(earlier)) is not False:
            continue
        answers_differ = _differ(list(_replies(chats)), list(_replies(earlier)))
        if answers_differ is None and data.grader:  # with no replies to compare, its rewards may ask for anything
            answers_differ = all(data.grader.name != benchmark.grader.name for benchmark in stage.benchmarks)
        if answers_differ:
            raise InputError(
                f"{data.name} asks as {stage.record.name} does, and answers differently, so no model could tell which "
                "is meant. Give the new task a system prompt of its own, with --instruction"
            )


def _system_prompts(chats: Chats) -> set[str]:
    return {chat[0].content if chat[0].role == "system" else "" for chat in chats}


def _prompts(chats: Chats) -> list[str]:
    return ["\n".join(turn.content for turn in without_reply(chat)) for chat in chats]


def _replies(chats: Chats) -> Iterator[str]:
    return (chat[-1].content for chat in chats if chat[-1].role == "assistant")


def _differ(first: Sequence[str], second: Sequence[str]) -> bool | None:
    """Returns None if there are too few texts to say."""
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import LinearSVC

    if min(len(first), len(second)) < FEWEST_COMPARED:
        return None
    vectors = HashingVectorizer(analyzer=terms_of, n_features=2**16).transform([*first, *second])
    is_first = np.arange(len(first) + len(second)) < len(first)
    classifier = LinearSVC(class_weight="balanced", random_state=0)
    return bool(cross_val_score(classifier, vectors, is_first, cv=3, scoring="balanced_accuracy").mean() >= TOLD_APART)
