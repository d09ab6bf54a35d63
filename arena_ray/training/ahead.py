"""The steps that a lagged run has sampled and not yet trained on, as the table that goes with its state."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from arena_ray.models.chat import Transcript
from arena_ray.training.policy_update import Sample


class Sampled(NamedTuple):
    """The graded groups of one step, with the metrics of sampling them."""

    groups: list[list[Sample]]
    metrics: dict[str, float]


_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "group": pa.int64(),
        "tokens": pa.large_list(pa.int32()),
        "logprobs": pa.large_list(pa.float32()),
        "sample": pa.large_string(),  # JSON of its other fields
        "metrics": pa.string(),
    }
)


def as_table(steps: Mapping[int, Sampled]) -> pa.Table:
    rows = []
    for step, sampled in steps.items():
        for number, group in enumerate(sampled.groups):
            for sample in group:
                fields = dict(vars(sample))
                transcript = fields.pop("transcript")
                logprobs = fields.pop("logprobs")
                others = json.dumps(fields | {"spans": transcript.spans})
                rows.append((step, number, transcript.tokens, logprobs, others, json.dumps(sampled.metrics)))
    return pa.table(list(zip(*rows, strict=True)), _SCHEMA)


def from_table(table: pa.Table) -> dict[int, Sampled]:
    steps: dict[int, Sampled] = {}
    for row in table.to_pylist():
        groups, _ = steps.setdefault(row["step"], Sampled([], json.loads(row["metrics"])))
        if row["group"] == len(groups):
            groups.append([])
        fields = json.loads(row["sample"])
        transcript = Transcript(tuple(row["tokens"]), tuple(map(tuple, fields.pop("spans"))))
        groups[-1].append(Sample(transcript, np.array(row["logprobs"], dtype=np.float32), **fields))
    return steps
