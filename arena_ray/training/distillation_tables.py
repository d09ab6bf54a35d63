"""Distillation rows as they are stored."""

from collections.abc import Iterable

import pyarrow as pa
import torch
from torch import Tensor

from arena_ray.models.chat import Transcript
from arena_ray.training.distillation import DistillationRow, Teacher

_SCHEMA = pa.schema(
    [
        ("tokens", pa.large_list(pa.int32())),
        ("spans", pa.list_(pa.list_(pa.int32()))),
        ("top_tokens", pa.large_list(pa.int32())),
        ("top_logprobs", pa.large_list(pa.float32())),
        ("remaining_mass", pa.large_list(pa.float32())),
    ]
)


def as_table(rows: Iterable[tuple[Transcript, Tensor, Tensor]], vocabulary: int) -> pa.Table:
    """From each transcript with its teacher's likeliest tokens and their log-probabilities."""
    records = [
        {
            "tokens": transcript.tokens,
            "spans": transcript.spans,
            "top_tokens": tokens.flatten().numpy(),
            "top_logprobs": logprobs.flatten().numpy(),
            "remaining_mass": (_remaining(logprobs) * (tokens.shape[1] < vocabulary)).numpy(),
        }
        for transcript, tokens, logprobs in rows
    ]
    return pa.Table.from_pylist(records, _SCHEMA)


def _remaining(logprobs: Tensor) -> Tensor:
    return -logprobs.double().logsumexp(1).expm1().clamp(max=0).float()


def distillation_row(table: pa.Table, row: int, with_teacher: bool = True) -> DistillationRow:
    transcript = Transcript(tuple(table["tokens"][row].as_py()), tuple(map(tuple, table["spans"][row].as_py())))
    if not with_teacher:
        return DistillationRow(transcript)
    tokens, logprobs, rest = (
        torch.tensor(table[name][row].values.to_numpy()).view(len(transcript.supervised), -1)
        for name in ("top_tokens", "top_logprobs", "remaining_mass")
    )
    return DistillationRow(transcript, Teacher(tokens.long(), torch.cat([logprobs.exp(), rest], 1)))
