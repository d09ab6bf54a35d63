"""The stored replies themselves, each with its question as plain text and its verdict."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from arena_ray.models.questions import question_of
from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import Labels
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.tasks.graders.batch import answer_in
from arena_ray.tasks.graders.response import Played
from arena_ray.work.grade import verdicts_name
from arena_ray.work.shard import StoredQuestion, stored_questions


@dataclass(frozen=True, kw_only=True)
class GradedReply:
    """One reply, with its question and its verdict."""

    number: Annotated[int, "The question's place in its benchmark, from 0. It is the same for every point."]
    sample: Annotated[int, "Which of the samples of that question it is, from 0"]
    question: Annotated[str, "The user's last turn. A store of the first release has the whole prompt here."]
    gold: Annotated[str | None, "The right answer, where there is one"]
    response: Annotated[
        str,
        "The reply. For an episode, every turn with its calls and their results. For options scored by likelihood, "
        "each option with its log-probability.",
    ]
    score: Annotated[float, "The verdict, from 0 to 1. For `likelihood`, the mean log-probability of the given reply."]
    correct: Annotated[bool | None, "Whether the score is 1. It is empty for `likelihood`."]
    label: Annotated[str | None, "The label that the reply names. On everyday prompts, how the reply broke."]
    reason: Annotated[str | None, "A judge's reason for its verdict"]
    answered: Annotated[bool, "Whether the grader found an answer in the reply"]
    truncated: Annotated[bool, "Whether the reply was cut off at the token limit"]
    tokens: Annotated[int, "The reply's length in tokens"]
    error: Annotated[str | None, "Why the grader failed on it"]


@dataclass(frozen=True, kw_only=True)
class ReplyRow:
    """`load_results(table="replies")`"""

    labels: Annotated[Labels, "{}"]
    point: Annotated[str, "The point's key"]
    point_label: Annotated[str, "The point as tables name it"]
    benchmark: Annotated[str, "The benchmark's name"]
    role: Annotated[str, "`target`, `general`, `earlier`, `behaviour` or `shown`"]
    reply: Annotated[GradedReply, "{}"]


class StoredReplies:
    """Reads the graded replies of an arena's points."""

    def __init__(self, store: Store, scorer: Scorer, shard_size: int) -> None:
        self._store, self._scorer, self._shard_size = store, scorer, shard_size
        self._questions: dict[str, list[StoredQuestion] | None] = {}

    def of(
        self, point_key: str, benchmark: PlannedBenchmark, numbers: Sequence[int] | None = None
    ) -> list[GradedReply]:
        """To the questions of these numbers, or to all that it has answered."""
        wanted = set(range(len(benchmark.weights)) if numbers is None else numbers)
        shards = sorted({number // self._shard_size for number in wanted})
        digest = self._scorer.digest(point_key)
        replier = self._scorer.arena.replier(point_key, benchmark)
        in_shards = (reply for shard in shards for reply in self._of_shard(replier, digest, benchmark, shard))
        return [reply for reply in in_shards if reply.number in wanted]

    def _of_shard(
        self, point: str, digest: str | None, benchmark: PlannedBenchmark, place: int
    ) -> Iterator[GradedReply]:
        shard = benchmark.shards[place]
        if (table := self._store.read_table(verdicts_name(point, shard), digest=digest)) is None:
            return
        if shard not in self._questions:
            self._questions[shard] = stored_questions(self._store, shard)
        for row in table.to_pylist():
            questions = self._questions[shard]
            question = questions[row["question"]] if questions else None
            response = question_of(question.messages).readable(row["response"]) if question else row["response"]
            played = Played.from_json(row.get("played"))
            yield GradedReply(
                number=place * self._shard_size + row["question"],
                sample=row["sample"],
                question=question.text if question else row["prompt"],
                gold=answer_in(json.loads(row["gold"])),
                response=played.shown() if played else response,
                score=row["score"],
                correct=None if benchmark.kind.is_likelihood else row["score"] >= 1,
                label=row.get("label"),
                reason=row.get("reason"),
                answered=row["answered"],
                truncated=row["stop_reason"] == "length",
                tokens=row["tokens"],
                error=row["error"],
            )


def reply_rows(store: Store, results: ArenaResults, shard_size: int) -> Iterator[ReplyRow]:
    """Of every point, as far as they are stored."""
    stored = StoredReplies(store, results.scorer, shard_size)
    pairs = [(row, benchmark) for row in results.rows for benchmark in results.arena.asked_of(row.point)]
    for (row, benchmark), replies in zip(pairs, store.each(lambda x: stored.of(x[0].point, x[1]), pairs), strict=True):
        for reply in replies:
            yield ReplyRow(
                labels=Labels.of(row),
                point=row.point,
                point_label=row.point_label,
                benchmark=benchmark.name,
                role=benchmark.role,
                reply=reply,
            )
