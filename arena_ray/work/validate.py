"""Validation: a pilot's loss on held-out rows, and how far it has drifted on text that the base wrote."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from arena_ray.analysis.halving import Fit
from arena_ray.errors import ArenaError
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.distillation_tables import distillation_row
from arena_ray.training.examples import Examples, transcripts_of
from arena_ray.work.cost import Cost
from arena_ray.work.generate import EngineWork, Generator
from arena_ray.work.work import Work
from arena_ray.work.write import Writing


@dataclass(frozen=True)
class Validation(EngineWork):
    """Takes a model's loss on each held-out row, and on each conversation of the base's text."""

    text: Writing
    held_out: Examples | None = None

    @property
    def name(self) -> str:
        rows = self.held_out.name if self.held_out else None
        return f"validations/{self.model.key}/{key_of(self.text.key, rows)}.parquet"

    @property
    def needs(self) -> tuple[Work[Any], ...]:
        return *self.model.made_by, self.text

    @property
    def cost(self) -> Cost:
        held_out_tokens = self.held_out.count * self.held_out.row_tokens if self.held_out else 0
        return Cost.of_engine(self.model.engine.parameters, held_out_tokens + self.text.tokens, 0)

    @property
    def of_base(self) -> "Validation":
        """The base's loss on its own text, from which drift is measured."""
        return Validation(self.text.model, self.text)

    def is_done(self, store: Store) -> bool:
        """A pilot's checkpoint is deleted once it has served, so this result stands without it."""
        return store.has_table(self.name)

    def run(self, store: Store, tools: Generator) -> None:
        tools.load(self.model)
        rows = store.required_table(self.held_out.name) if self.held_out else ()
        of_task = [transcripts_of(rows, row) for row in range(len(rows))]
        of_task = [texts for texts in of_task if all(len(text.tokens) < tools.engine.max_length for text in texts)]
        if self.held_out and not of_task:
            raise ArenaError("no held-out row fits the engine's context: raise eval.max_length")
        text = store.required_table(self.text.name)
        of_base = [[distillation_row(text, row, with_teacher=False).transcript] for row in range(len(text))]
        logprobs = [[x for scored in row for x in scored.logprobs] for row in tools.scored(of_task + of_base)]
        columns = {
            "of_task": [True] * len(of_task) + [False] * len(of_base),
            "loss": [-sum(row) for row in logprobs],
            "tokens": [len(row) for row in logprobs],
        }
        store.write_table(self.name, pa.table(columns))

    def read_fit(self, store: Store) -> Fit | None:
        """Returns None until both this and the base's validation are stored."""
        own = store.read_table(self.name)
        base = store.read_table(self.of_base.name)
        if own is None or base is None:
            return None
        task = own.filter(pc.field("of_task"))
        text = own.filter(~pc.field("of_task"))
        drift = (text["loss"].to_numpy().sum() - base["loss"].to_numpy().sum()) / base["tokens"].to_numpy().sum()
        return Fit(task["loss"].to_numpy(), int(task["tokens"].to_numpy().sum()), max(float(drift), 0.0))
