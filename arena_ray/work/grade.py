"""Grading: a verdict on each stored reply."""

import json
import math
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from arena_ray import plugins
from arena_ray.errors import ArenaError
from arena_ray.models.chat import Renderer
from arena_ray.store import older
from arena_ray.store.files import Store
from arena_ray.tasks.graders import TIME_LIMIT
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.work import generate
from arena_ray.work.cost import Cost
from arena_ray.work.generate import Generation
from arena_ray.work.judge import Judge
from arena_ray.work.point_model import PointModel
from arena_ray.work.shard import Shard, StoredQuestion
from arena_ray.work.work import Work

_OF_A_VERDICT = {
    "gold": pa.string(),
    "score": pa.float64(),
    "answered": pa.bool_(),
    "extras": pa.string(),
    "error": pa.string(),
    "label": pa.string(),
    "reason": pa.string(),
    "items": pa.int32(),
    "grader_files": pa.string(),  # JSON of the data files that a user's grader read, with their digests
    "other_score": pa.float64(),  # by the other protocol's rule, where it has one
}
SCHEMA = pa.schema([*generate.SCHEMA, *_OF_A_VERDICT.items()])


def verdicts_name(point_key: str, shard_key: str) -> str:
    return f"verdicts/{point_key}/{shard_key}.parquet"


class GradersWork(Work[GradingPool]):
    """Work that runs beside the grading processes."""

    processes: int
    runs_on = "graders"

    @property
    def tools_key(self) -> int:
        """All can share their grading processes."""
        return self.processes

    def tools(self, store: Store) -> GradingPool:
        return GradingPool(self.processes, TIME_LIMIT)


@dataclass(frozen=True)
class Grading(GradersWork):
    """Grades a point's replies to one shard."""

    model: PointModel
    shard: Shard
    base: PointModel
    """Where a prompt has no right answer, the base's reply shows what it calls for."""
    processes: int = 1

    @property
    def replies(self) -> Work[Any]:
        return Generation(self.model, self.shard)

    @property
    def replier(self) -> str:
        """The key under which its verdicts are stored."""
        return self.model.key

    @property
    def name(self) -> str:
        return verdicts_name(self.replier, self.shard.key)

    @property
    def point(self) -> str:
        return self.model.key

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        return self.replies, *self.shard.grader.needs(self.replies, Generation(self.base, self.shard))

    @property
    def inputs(self) -> tuple[str, ...]:
        """A judge stores its verdicts under its own key."""
        return (self.shard.grader.key,)

    @property
    def cost(self) -> Cost:
        return self.shard.grader.cost_of(self.shard) if isinstance(self.shard.grader, Judge) else Cost()

    def is_done(self, store: Store) -> bool:
        table = store.read_table(self.name, digest=self.model.digest(store))
        return table is not None and not self._to_grade_again(table)

    def run(self, store: Store, tools: GradingPool) -> None:
        generation = self.replies
        digest = self.model.digest(store)
        earlier = store.read_table(self.name, digest=digest)
        grades_all = earlier is None or self.shard.grader.environment  # its episodes may have been played again
        replies = store.read_table(generation.name, digest=digest) if grades_all else earlier
        if replies is None:
            raise ArenaError(f"{store.address(generation.name)} is missing or damaged")
        rows = replies.to_pylist()
        questions = self.shard.questions(store)
        if not all(math.isfinite(row["mean_logprob"]) for row in rows):
            raise ArenaError("the model's log-probabilities are not finite")
        ungraded = rows if grades_all else [rows[place] for place in self._to_grade_again(replies)]
        golds = [questions[row["question"]].gold for row in ungraded]
        responses = [row["response"] for row in ungraded]
        grader = self.shard.grader
        if grader.kind.needs_whole_row:
            self._add_token_ids(ungraded)
        graded = grader.grade_stored(tools, ungraded, golds)
        for row, gold, (verdict, error) in zip(ungraded, golds, graded, strict=True):
            row.update(gold=json.dumps(gold, ensure_ascii=False), extras=json.dumps(verdict.extras))
            row.update(score=verdict.score, answered=verdict.answered, error=error, label=verdict.label)
            row.update(reason=verdict.reason, items=verdict.items, grader_files=json.dumps(verdict.files))
        of_base = Generation(self.base, self.shard)
        if any(need.name == of_base.name for need in self.needs[1:]):
            self._overrule(rows, store.required_table(of_base.name), questions)
        if other := grader.counterpart():
            for row, (verdict, error) in zip(ungraded, other.grade_all(tools, responses, golds), strict=True):
                row["other_score"] = None if error else verdict.score
        store.write_table(self.name, pa.Table.from_pylist(rows, SCHEMA), replace=earlier is not None, digest=digest)

    def _add_token_ids(self, replies: list[dict[str, Any]]) -> None:
        """A user's function may ask for them. Only a reply's text and its length are stored, so it is encoded again."""
        renderer = Renderer(self.model.chat)
        for reply in replies:
            ending = renderer.stop[:1] if reply["stop_reason"] == "stop" else ()
            reply["token_ids"] = [*renderer.tokenizer.encode(reply["response"], add_special_tokens=False), *ending]

    def _overrule(self, rows: list[dict[str, Any]], of_base: pa.Table, questions: list[StoredQuestion]) -> None:
        """A grader that has asked for the base's replies reads the whole shard beside them."""
        responses = [row["response"] for row in rows]
        prompts = [questions[row["question"]].text for row in rows]
        for place, verdict in self.shard.grader.overruled(responses, of_base["response"].to_pylist(), prompts).items():
            if rows[place]["score"]:
                rows[place].update(score=verdict.score, label=verdict.label, extras=json.dumps(verdict.extras))

    def _to_grade_again(self, table: pa.Table) -> list[int]:
        """The replies that the grader failed on, or all if a file that it read has changed."""
        is_users = self.shard.grader.kind.needs_whole_row
        is_stale = older.are_stale_verdicts(table.column_names, is_users) or (is_users and has_changed_files(table))
        errors = table["error"].to_pylist()
        return [place for place, error in enumerate(errors) if is_stale or error]


def has_changed_files(verdicts: pa.Table) -> bool:
    return any(plugins.have_changed(json.loads(text)) for text in verdicts["grader_files"].unique().to_pylist())
