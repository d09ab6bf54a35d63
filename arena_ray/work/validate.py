"""Validation: a model's loss on held-out rows, and on text that the base wrote."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from arena_ray.errors import ArenaError
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.distillation_tables import distillation_row
from arena_ray.training.examples import transcripts_of
from arena_ray.work.cost import Cost
from arena_ray.work.generate import EngineWork, Generator
from arena_ray.work.work import Work
from arena_ray.work.write import Writing


@dataclass(frozen=True)
class Validation(EngineWork):
    text: Writing
    examples: str | None = None
    """The name in the store of the tokenized rows."""
    read_tokens: float = 0
    """About how many tokens those have."""

    @property
    def name(self) -> str:
        return f"validations/{self.model.key}/{key_of(self.text.key, self.examples)}.parquet"

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        return *self.model.made_by, self.text

    @property
    def cost(self) -> Cost:
        return Cost.of_engine(self.model.engine.parameters, self.read_tokens + self.text.tokens, 0)

    def run(self, store: Store, tools: Generator) -> None:
        tools.load(self.model)
        text, rows = store.required_table(self.text.name), store.required_table(self.examples) if self.examples else ()
        groups = [transcripts_of(rows, row) for row in range(len(rows))]
        groups = [x for x in groups if all(len(one.tokens) < tools.engine.max_length for one in x)]
        if self.examples and not groups:
            raise ArenaError("no held-out row fits the engine's context: raise eval.max_length")
        of_base = [[distillation_row(text, row, with_teacher=False).transcript] for row in range(len(text))]
        logprobs = [[x for scored in group for x in scored.logprobs] for group in tools.scored(groups + of_base)]
        columns = {
            "of_task": [True] * len(groups) + [False] * len(of_base),
            "loss": [-sum(row) for row in logprobs],
            "tokens": list(map(len, logprobs)),
        }
        store.write_table(self.name, pa.table(columns), digest=self.model.digest(store))
