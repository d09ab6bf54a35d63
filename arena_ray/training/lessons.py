"""Lessons: text, and what a teacher model expects at each of its supervised positions.

A teacher's distribution is kept as its k likeliest tokens and the mass that remains, so training needs no second model.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from arena_ray.models.chat import Transcript

_SCHEMA = pa.schema(
    [
        ("tokens", pa.large_list(pa.int32())),
        ("spans", pa.list_(pa.list_(pa.int32()))),
        ("top_tokens", pa.large_list(pa.int32())),
        ("top_logprobs", pa.large_list(pa.float32())),
        ("remaining_mass", pa.large_list(pa.float32())),
    ]
)


@dataclass(frozen=True)
class Teacher:
    tokens: Tensor
    """[positions, k]"""
    probabilities: Tensor
    """[positions, k + 1]. The last is that of all other tokens together."""

    @classmethod
    def sure_of(cls, transcript: Transcript, k: int) -> "Teacher":
        """One that expects exactly the transcript's tokens. The KL from it is the cross-entropy."""
        own = torch.tensor([transcript.tokens[position] for position in transcript.supervised])
        tokens = torch.arange(k).repeat(len(own), 1)
        tokens[tokens == own[:, None]] = 0  # so that each row stays distinct when its own token takes the first place
        tokens[:, 0] = own
        return cls(tokens, torch.eye(1, k + 1).expand(len(own), -1))


@dataclass(frozen=True)
class Lesson:
    transcript: Transcript
    teacher: Teacher | None = None
    """Without one, the transcript's own tokens are taught."""


def divergence(probabilities: Tensor, logprobs: Tensor) -> Tensor:
    """KL(teacher, model) at each position, over the k tokens and the rest."""
    return (torch.xlogy(probabilities, probabilities) - probabilities * logprobs).sum(1)


def as_table(rows: Iterable[tuple[Transcript, Tensor, Tensor]], vocabulary: int) -> pa.Table:
    """From each transcript with its teacher's likeliest tokens and their log-probabilities."""
    found = [
        {
            "tokens": transcript.tokens,
            "spans": transcript.spans,
            "top_tokens": tokens.flatten().numpy(),
            "top_logprobs": logprobs.flatten().numpy(),
            "remaining_mass": (_remaining(logprobs) * (tokens.shape[1] < vocabulary)).numpy(),
        }
        for transcript, tokens, logprobs in rows
    ]
    return pa.Table.from_pylist(found, _SCHEMA)


def _remaining(logprobs: Tensor) -> Tensor:
    return -logprobs.double().logsumexp(1).expm1().clamp(max=0).float()


def lesson_of(table: pa.Table, row: int, with_teacher: bool = True) -> Lesson:
    transcript = Transcript(tuple(table["tokens"][row].as_py()), tuple(map(tuple, table["spans"][row].as_py())))
    if not with_teacher:
        return Lesson(transcript)
    tokens, logprobs, rest = (
        torch.tensor(table[name][row].values.to_numpy()).view(len(transcript.supervised), -1)
        for name in ("top_tokens", "top_logprobs", "remaining_mass")
    )
    return Lesson(transcript, Teacher(tokens.long(), torch.cat([logprobs.exp(), rest], 1)))
