"""Constant replies, graded like a model's. A target's best is the bar that a fine-tune must clear.

A general benchmark on which the base does no better cannot show a loss.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from arena_ray.models.questions import Continuations
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.batch import answer_in
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.tasks.task import Benchmark
from arena_ray.work.grade import GradersWork, has_changed_files
from arena_ray.work.shard import Shard, StoredQuestion

Constant = str | int
"""A text; or, where a harness scores continuations, the place of the one that is always picked."""


def constant_replies(benchmark: Benchmark, taught: Sequence[str] = ()) -> list[Constant]:
    """Returns the candidates for the best: a bare word, the commonest answer, and some replies that are `taught`.

    For options they are the first and the second. A likelihood or a reward has none, and a judge has its own check.
    """
    kind = benchmark.grader.kind
    if kind.is_likelihood or kind.needs_a_judge or kind.is_a_reward:
        return []
    if isinstance(benchmark.posed(benchmark.questions[0]), Continuations):
        return [0, 1]
    answers = Counter[str]()
    for gold in (question.gold for question in benchmark.questions):
        has_several = isinstance(gold.get("answer"), list) and not benchmark.grader.kind.counts_items
        alternatives = gold["answer"] if has_several else [answer_in(gold)]
        answers.update(str(answer) for answer in alternatives if answer is not None)
    commonest = [text for answer, _ in answers.most_common(1) for text in (answer, f"The answer is {answer}.")]
    return list(dict.fromkeys(["okay", *commonest, *taught]))


def constant_key(reply: Constant) -> str:
    return key_of("constant", reply)


def constant_scores_name(key: str, shard_key: str) -> str:
    return f"constants/{key}/{shard_key}.parquet"


@dataclass(frozen=True)
class ConstantGrading(GradersWork):
    """Grades one constant reply on every question of a shard."""

    reply: Constant
    shard: Shard
    base: str
    """The key of the point that it is the floor for."""
    processes: int = 1

    @property
    def name(self) -> str:
        return constant_scores_name(constant_key(self.reply), self.shard.key)

    @property
    def point(self) -> str:
        return self.base

    def is_done(self, store: Store) -> bool:
        table = store.read_table(self.name)
        return table is not None and not has_changed_files(table)

    def run(self, store: Store, tools: GradingPool) -> None:
        questions = self.shard.questions(store)
        graded = self.shard.grader.grade_all(tools, list(map(self._response, questions)), [x.gold for x in questions])
        rows = [{"score": x.score, "items": x.items, "grader_files": json.dumps(x.files)} for x, _ in graded]
        store.write_table(self.name, pa.Table.from_pylist(rows), replace=True)

    def _response(self, stored: StoredQuestion) -> str:
        if not isinstance(question := self.shard.posed(stored), Continuations):
            return str(self.reply)
        return json.dumps([(0.0 if place == self.reply else -1e4, False) for place in range(len(question.options))])
