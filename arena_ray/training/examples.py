"""A training set as tokens: made once by the driver, stored, and read a batch at a time by the workers."""

import json
from collections.abc import Sequence
from concurrent.futures import Future

import pyarrow as pa
import pyarrow.compute as pc

from arena_ray.engines.engine import Completion
from arena_ray.errors import InputError
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.tasks.graders import JUDGE, Grader
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.tasks.task import TrainingSet
from arena_ray.training.settings import Train

_SCHEMA = pa.schema(
    [
        ("tokens", pa.large_list(pa.large_list(pa.int32()))),
        ("spans", pa.list_(pa.list_(pa.list_(pa.int32())))),
        ("gold", pa.large_string()),
    ]
)
_CHUNK_ROWS = 1024


def tokenize(data: TrainingSet, renderer: Renderer, settings: Train, context: int | None = None) -> pa.Table:
    """SFT gets each row's transcripts and GRPO its prompt. A row past the limit is dropped, never cut."""
    tables, sft = [], not settings.objective.is_rewarded
    for start in range(0, len(data.rows), _CHUNK_ROWS):
        kept = []
        for row in data.rows[start : start + _CHUNK_ROWS]:
            try:
                found = renderer.transcripts(row.messages) if sft else [Transcript(renderer.prompt(row.messages), ())]
            except InputError as error:
                raise InputError(f"{row.origin}: {error}") from error
            if (length := max(len(transcript.tokens) for transcript in found)) <= settings.objective.row_tokens:
                if context and length > (room := context - (not sft)):
                    setting = "train.max_length" if sft else "grpo.max_prompt_tokens"
                    raise InputError(
                        f"{row.origin}: its {length} tokens do not fit the model's context of {context}; "
                        f"set {setting} to {room} or less to drop such rows"
                    )
                tokens, spans = [one.tokens for one in found], [one.spans for one in found]
                kept.append({"tokens": tokens, "spans": spans, "gold": json.dumps(row.gold)})
        tables.append(pa.Table.from_pylist(kept, _SCHEMA))
    return pa.concat_tables(tables)


def longest(table: pa.Table) -> int:
    return pc.max(pc.list_value_length(pc.list_flatten(table["tokens"]))).as_py() or 0


def transcripts_of(table: pa.Table, row: int) -> Sequence[Transcript]:
    pairs = zip(table["tokens"][row].as_py(), table["spans"][row].as_py(), strict=True)
    return [Transcript(tuple(tokens), tuple(map(tuple, spans))) for tokens, spans in pairs]


class GradedPrompts:
    def __init__(self, table: pa.Table, renderer: Renderer, grader: Grader, pool: GradingPool) -> None:
        self._table, self._renderer, self._grader, self._pool = table, renderer, grader, pool
        self.stop = renderer.stop

    def tokens(self, row: int) -> tuple[int, ...]:
        return transcripts_of(self._table, row)[0].tokens

    def reward(self, row: int, completion: Completion) -> Future[float]:
        gold = json.loads(self._table["gold"][row].as_py())
        submit = self._pool.submit_here if self._grader.name == JUDGE else self._pool.submit
        return submit(self._grader.score, self._renderer.reply(self.tokens(row), completion.tokens), gold)
