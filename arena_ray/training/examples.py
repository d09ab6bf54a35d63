"""A training set as tokens: made once by the driver, stored, and read a batch at a time by the workers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from arena_ray.errors import InputError
from arena_ray.models.chat import Chat, Renderer, Transcript
from arena_ray.models.message import CHARACTERS_A_TOKEN
from arena_ray.store.keys import key_of
from arena_ray.tasks.task import Example, TrainingSet
from arena_ray.training.settings import Train

_SCHEMA = pa.schema(
    [
        ("tokens", pa.large_list(pa.large_list(pa.int32()))),
        ("spans", pa.list_(pa.list_(pa.list_(pa.int32())))),
        ("gold", pa.large_string()),
    ]
)
_CHUNK_ROWS = 1024
_revisions: dict[tuple[str, str], tuple[str, ...]] = {}


@dataclass(frozen=True)
class Examples:
    """Stands for a training set as tokens, which lie in the store under its `name`."""

    digest: str
    rendering: str
    """The key of how conversations become tokens."""
    revisions: tuple[str, ...]
    """The corrections to that rendering which touch these rows."""
    are_prompts: bool
    limit: int
    count: int
    """How many rows there are, with those that will prove longer than the limit."""
    row_tokens: float
    """About how many tokens a row has."""

    @classmethod
    def of(cls, data: TrainingSet, chat: Chat, settings: Train) -> Self:
        are_prompts = settings.use.is_rewarded
        rendering = chat.key if are_prompts else chat.training_key
        if (data.digest, rendering) not in _revisions:
            chats = (row.messages for row in data.rows)
            _revisions[data.digest, rendering] = chat.revision_for(chats, with_replies=not are_prompts)
        revisions = _revisions[data.digest, rendering]
        row_tokens = data.mean_characters / CHARACTERS_A_TOKEN
        return cls(data.digest, rendering, revisions, are_prompts, settings.row_limit, len(data.rows), row_tokens)

    def content(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "row_tokens"}

    @property
    def name(self) -> str:
        return f"examples/{key_of(self.content())}.parquet"


def tokenize(data: TrainingSet, renderer: Renderer, settings: Train, context: int | None = None) -> pa.Table:
    """SFT gets each row's transcripts and GRPO its prompt. A row past the limit is dropped, never cut."""
    tables = []
    for start in range(0, len(data.rows), _CHUNK_ROWS):
        kept = []
        for row in data.rows[start : start + _CHUNK_ROWS]:
            transcripts = _transcripts(row, renderer, settings)
            length = max(len(transcript.tokens) for transcript in transcripts)
            if length > settings.row_limit:
                continue
            if context and length > (room := context - min(1, settings.sample_tokens)):
                raise InputError(
                    f"{row.origin}: its {length} tokens do not fit the model's context of {context}; "
                    f"set {settings.row_limit_name} to {room} or less to drop such rows"
                )
            tokens = [transcript.tokens for transcript in transcripts]
            spans = [transcript.spans for transcript in transcripts]
            kept.append({"tokens": tokens, "spans": spans, "gold": json.dumps(row.gold)})
        tables.append(pa.Table.from_pylist(kept, _SCHEMA))
    return pa.concat_tables(tables)


def _transcripts(row: Example, renderer: Renderer, settings: Train) -> Sequence[Transcript]:
    try:
        if settings.use.is_rewarded:
            return [Transcript(renderer.prompt(row.messages), ())]
        return renderer.transcripts(row.messages)
    except InputError as error:
        raise InputError(f"{row.origin}: {error}") from error


def longest(table: pa.Table) -> int:
    return pc.max(pc.list_value_length(pc.list_flatten(table["tokens"]))).as_py() or 0


def transcripts_of(table: pa.Table, row: int) -> Sequence[Transcript]:
    pairs = zip(table["tokens"][row].as_py(), table["spans"][row].as_py(), strict=True)
    return [Transcript(tuple(tokens), tuple(map(tuple, spans))) for tokens, spans in pairs]
