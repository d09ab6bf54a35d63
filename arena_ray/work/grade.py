"""Grading: a verdict on each stored reply."""

import json
import math
from dataclasses import dataclass

import pyarrow as pa

from actors.grading import GradingPool
from arena_ray.errors import ArenaError
from arena_ray.store.files import Store
from arena_ray.tasks.graders import TIME_LIMIT, Verdict
from arena_ray.tasks.graders.batch import grade_all
from arena_ray.work import generate
from arena_ray.work.generate import Generation
from arena_ray.work.point_model import PointModel
from arena_ray.work.shard import Shard
from arena_ray.work.work import Work

_ADDED = {
    "gold": pa.string(),
    "score": pa.float64(),
    "answered": pa.bool_(),
    "extras": pa.string(),
    "error": pa.string(),
    "label": pa.string(),
    "other_score": pa.float64(),  # by the other protocol's rule, where it has one
}
SCHEMA = pa.schema([*generate.SCHEMA, *_ADDED.items()])


def verdicts_name(point_key: str, shard_key: str) -> str:
    return f"verdicts/{point_key}/{shard_key}.parquet"


@dataclass(frozen=True)
class Grading(Work[GradingPool]):
    model: PointModel
    shard: Shard

    runs_on = "graders"

    @property
    def name(self) -> str:
        return verdicts_name(self.model.key, self.shard.key)

    @property
    def point(self) -> str:
        return self.model.key

    @property
    def needs(self) -> tuple[Generation]:
        return (Generation(self.model, self.shard),)

    @property
    def batch(self) -> None:
        """All can share their grading processes."""

    def is_done(self, store: Store) -> bool:
        """A reply that the grader failed on counts as wrong for now, and is graded again by the next run."""
        table = store.read_table(self.name, stamp=self.model.stamp(store))
        return table is not None and not self._to_grade_again(table)

    def _to_grade_again(self, table: pa.Table) -> list[int]:
        """Those that the grader failed on, or that the first release graded once where two protocols do, or misread."""
        places = {place for place, error in enumerate(table["error"].to_pylist()) if error}
        if (grader := self.shard.grader) and grader.counterpart() and "other_score" not in table.column_names:
            return list(range(len(table)))
        if grader and "label" not in table.column_names:
            responses = enumerate(table["response"].to_pylist())
            places.update(place for place, response in responses if grader.differs_from_first_release(response))
        return sorted(places)

    def tools(self, store: Store) -> GradingPool:
        return GradingPool(1, TIME_LIMIT)

    def run(self, store: Store, tools: GradingPool) -> None:
        (generation,), stamp = self.needs, self.model.stamp(store)
        earlier = store.read_table(self.name, stamp=stamp)
        replies = earlier if earlier is not None else store.read_table(generation.name, stamp=stamp)
        if replies is None:
            raise ArenaError(f"{store.address(generation.name)} is missing or damaged")
        rows, questions = replies.to_pylist(), self.shard.questions(store)
        if not all(math.isfinite(row["mean_logprob"]) for row in rows):
            raise ArenaError("the model's log-probabilities are not finite")
        ungraded = rows if earlier is None else [rows[place] for place in self._to_grade_again(earlier)]
        golds = [questions[row["question"]].gold for row in ungraded]
        responses = [row["response"] for row in ungraded]
        if grader := self.shard.grader:
            graded = grade_all(tools, grader, responses, golds)
        else:
            graded = [(Verdict(row["mean_logprob"]), None) for row in ungraded]
        for row, gold, (verdict, error) in zip(ungraded, golds, graded, strict=True):
            row.update(gold=json.dumps(gold, ensure_ascii=False), extras=json.dumps(verdict.extras))
            row.update(score=verdict.score, answered=verdict.answered, error=error, label=verdict.label)
        if other := grader and grader.counterpart():
            for row, (verdict, error) in zip(ungraded, grade_all(tools, other, responses, golds), strict=True):
                row["other_score"] = None if error else verdict.score
        store.write_table(self.name, pa.Table.from_pylist(rows, SCHEMA), replace=earlier is not None, stamp=stamp)
