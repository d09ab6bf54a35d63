"""Validation: a pilot's loss on held-out rows, and how far it has drifted on text that the base wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from arena_ray.analysis.halving import Fit
from arena_ray.errors import ArenaError
from arena_ray.models.chat import Transcript
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.distillation_tables import distillation_row
from arena_ray.training.examples import Examples, transcripts_of
from arena_ray.training.run import Run
from arena_ray.work.cost import Cost
from arena_ray.work.generate import EngineWork
from arena_ray.work.generator import Generator
from arena_ray.work.teach import Teaching
from arena_ray.work.work import Work


@dataclass(frozen=True)
class Validation(EngineWork):
    """Takes a model's loss on each held-out row, and on each conversation of the base's text."""

    text: Teaching
    held_out: Examples | None = None
    earlier: tuple["Validation", ...] = ()
    """Of the same model, on what an earlier model wrote for each earlier task. Their drifts add to its own."""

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
    def runs(self) -> list[Run]:
        """Those whose rows it reads."""
        return [training.trained for training in self.model.made_by]

    @property
    def of_base(self) -> "Validation":
        """The base's loss on its own text, from which drift is measured."""
        return Validation(self.text.model, self.text)

    @property
    def pieces(self) -> list["Validation"]:
        """All that its fit is read from."""
        return [self, self.of_base, *(piece for validation in self.earlier for piece in validation.pieces)]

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
        losses = self._losses(tools, of_task, is_of_task=True) + self._losses_on_the_text(store, tools)
        store.write_table(self.name, pa.Table.from_pylist(losses))

    def _losses(self, tools: Generator, rows: Sequence[Sequence[Transcript]], is_of_task: bool) -> list[dict[str, Any]]:
        logprobs = [[x for scored in row for x in scored.logprobs] for row in tools.scored(rows)] if rows else []
        return [{"of_task": is_of_task, "loss": -sum(row), "tokens": len(row)} for row in logprobs]

    def _losses_on_the_text(self, store: Store, tools: Generator) -> list[dict[str, Any]]:
        text = store.required_table(self.text.name)
        rows = [[distillation_row(text, row, with_teacher=False).transcript] for row in range(len(text))]
        return self._losses(tools, rows, is_of_task=False)

    def read_fit(self, store: Store) -> Fit | None:
        """Returns None until all its pieces are stored."""
        own = store.read_table(self.name)
        base = store.read_table(self.of_base.name)
        earlier = [fit for validation in self.earlier if (fit := validation.read_fit(store))]
        if own is None or base is None or len(earlier) < len(self.earlier):
            return None
        own_text, base_text = (table.filter(~pc.field("of_task")) for table in (own, base))
        added_loss = own_text["loss"].to_numpy().sum() - base_text["loss"].to_numpy().sum()
        drift = max(float(added_loss / base_text["tokens"].to_numpy().sum()), 0.0)
        drift += sum(fit.drift for fit in earlier)
        return self._fit(own.filter(pc.field("of_task")), base.filter(pc.field("of_task")), drift)

    def _fit(self, on_task: pa.Table, of_base: pa.Table, drift: float) -> Fit:
        return Fit(on_task["loss"].to_numpy(), int(on_task["tokens"].to_numpy().sum()), drift)
