"""The terms that an objective is a sum of. Each owns its rows, their tokens and its loss."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from arena_ray.models.chat import Renderer
from arena_ray.models.decoder import default_device
from arena_ray.models.weights import Weights
from arena_ray.store.files import Store
from arena_ray.store.keys import seed_of
from arena_ray.tasks.graders import TIME_LIMIT, Grader
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.training import sft
from arena_ray.training.batches import rows_of_step
from arena_ray.training.distillation import DistillationRow
from arena_ray.training.distillation_tables import distillation_row
from arena_ray.training.examples import Examples, GradedPrompts, transcripts_of
from arena_ray.training.grpo import GrpoStepper, PolicyUpdate, reference_policy
from arena_ray.training.learner import Learner
from arena_ray.training.rollout import Rollouts, Sampler
from arena_ray.training.settings import Grpo

if TYPE_CHECKING:
    from arena_ray.training.run import Run

PAGE_STEPS = 16
"""A teacher's text is written a page at a time, and each page serves so many steps."""

Stepper = Callable[[int, float], dict[str, float]]
"""Takes a step's number and its learning rate, updates the model, and returns the step's metrics."""

RowsOfStep = Callable[[int], list[list[DistillationRow]]]
"""Gives the texts of each row that a step trains on. A conversation can be several texts."""


@dataclass(frozen=True, kw_only=True)
class Term(ABC):
    """One term of a run's loss."""

    rows_a_step: int
    weight: float = 1.0
    examples: Examples | None = None
    """The training set that it reads, which the driver puts in the store. A teacher's rows have none."""

    @property
    @abstractmethod
    def count(self) -> int:
        """How many rows an epoch has, before any are dropped for their length."""

    @property
    @abstractmethod
    def trained_tokens(self) -> float:
        """About how many tokens it trains on in each step."""

    @property
    def sampled_tokens(self) -> float:
        """About how many tokens the model writes for it in each step."""
        return 0

    @abstractmethod
    def content(self) -> dict[str, Any]:
        """Returns all that decides its loss, as plain data."""

    @abstractmethod
    def tables(self, steps: int) -> list[str]:
        """Returns the names in the store of the rows that a run of so many steps reads."""

    def needs(self, steps: int) -> Sequence[Any]:
        """Returns the work that writes those tables, unless the driver does."""
        return ()

    @abstractmethod
    def stepper(
        self, run: Run, store: Store, learner: Learner, sampler: Sampler | None
    ) -> AbstractContextManager[Stepper]:
        """Gives what takes the steps of a run whose first term this is."""


@dataclass(frozen=True, kw_only=True)
class SupervisedTerm(Term):
    """A loss on text that is known before the step."""

    name: str = "task"
    """It names the term's metric and seeds the order of its rows, unless the term is a run's first."""

    @abstractmethod
    def rows(self, store: Store, steps: int, seed: int) -> RowsOfStep: ...

    @contextmanager
    def stepper(self, run: Run, store: Store, learner: Learner, sampler: Sampler | None) -> Iterator[Stepper]:
        others = cast(Sequence[SupervisedTerm], run.objective[1:])
        sources = [("loss", self.weight, self.rows(store, run.steps, run.seed))]
        for term in others:
            rows = term.rows(store, run.steps, seed_of(term.name, run.seed))
            sources.append((f"{term.name}_loss", term.weight, rows))

        def take_step(step: int, rate: float) -> dict[str, float]:
            batches = [sft.Batch(rows(step), weight, metric) for metric, weight, rows in sources]
            return sft.update(learner, batches, rate)

        yield take_step


@dataclass(frozen=True, kw_only=True)
class Imitation(SupervisedTerm):
    """The cross-entropy of the replies in a training set."""

    examples: Examples

    @property
    def count(self) -> int:
        return self.examples.count

    @property
    def trained_tokens(self) -> float:
        return self.rows_a_step * self.examples.row_tokens

    def content(self) -> dict[str, Any]:
        return {"imitate": self.examples.content(), "rows": self.rows_a_step, "weight": self.weight}

    def tables(self, steps: int) -> list[str]:
        return [self.examples.name]

    def rows(self, store: Store, steps: int, seed: int) -> RowsOfStep:
        table = store.required_table(self.examples.name)

        def rows_of(step: int) -> list[list[DistillationRow]]:
            rows = rows_of_step(step, len(table), self.rows_a_step, seed)
            return [[DistillationRow(transcript) for transcript in transcripts_of(table, row)] for row in rows]

        return rows_of


class Page(Protocol):
    """The work that stores some conversations, with what a teacher expects at each of their positions."""

    @property
    def name(self) -> str: ...
    @property
    def count(self) -> int: ...
    @property
    def tokens(self) -> float: ...
    def content(self) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class Distillation(SupervisedTerm):
    """The KL divergence from a teacher. An anchor's teacher is the base, and a repair's is the tuned model."""

    pages: tuple[Page, ...]
    """A run reads them in turn, and only those that it reaches are written."""
    matches_teacher: bool = True
    """If not, the model is trained on the teacher's text itself, which is called replay."""

    @property
    def count(self) -> int:
        return self.pages[0].count

    @property
    def trained_tokens(self) -> float:
        return self.rows_a_step * self.pages[0].tokens / self.pages[0].count

    def content(self) -> dict[str, Any]:
        how = {"matches_teacher": self.matches_teacher, "rows": self.rows_a_step, "weight": self.weight}
        return {"distil": self.pages[0].content(), "pages": len(self.pages), "name": self.name, **how}

    def tables(self, steps: int) -> list[str]:
        return [page.name for page in self.needs(steps)]

    def needs(self, steps: int) -> Sequence[Page]:
        return self.pages[: math.ceil(steps / PAGE_STEPS)]

    def rows(self, store: Store, steps: int, seed: int) -> RowsOfStep:
        tables = [store.required_table(name) for name in self.tables(steps)]

        def rows_of(step: int) -> list[list[DistillationRow]]:
            table = tables[(step - 1) // PAGE_STEPS % len(self.pages)]
            rows = rows_of_step(step, len(table), self.rows_a_step, seed)
            return [[distillation_row(table, row, self.matches_teacher)] for row in rows]

        return rows_of


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(Term):
    """GRPO's loss on replies that the model samples itself, and that a grader rewards."""

    examples: Examples
    grader: Grader
    engine: tuple[object, ...]
    """All that decides what the rollout engine samples, as plain data."""
    reply_tokens: float
    """About how many tokens are sampled for one prompt, over its whole group."""

    @property
    def count(self) -> int:
        return self.examples.count

    @property
    def trained_tokens(self) -> float:
        return self.rows_a_step * self.examples.row_tokens + self.sampled_tokens

    @property
    def sampled_tokens(self) -> float:
        return self.rows_a_step * self.reply_tokens

    def content(self) -> dict[str, Any]:
        sampling = {"reward": self.grader.reward_key, "engine": self.engine}
        return {"sample": self.examples.content(), **sampling, "rows": self.rows_a_step, "weight": self.weight}

    def tables(self, steps: int) -> list[str]:
        return [self.examples.name]

    @contextmanager
    def stepper(self, run: Run, store: Store, learner: Learner, sampler: Sampler | None) -> Iterator[Stepper]:
        assert sampler is not None and run.objective == (self,)
        settings = cast(Grpo, run.settings)
        dtype = getattr(torch, run.engine_dtype)
        table = store.required_table(self.examples.name)
        load_base = partial(run.load_base, settings.dtype, default_device())
        reference = reference_policy(learner, load_base) if settings.kl else None
        update = PolicyUpdate(learner, settings, dtype != torch.float32, reference)
        rollouts = Rollouts(learner, sampler, Weights.of_model(run.base.folder()), dtype)
        with ExitStack() as stack:
            stack.callback(self.grader.release)
            pool = stack.enter_context(GradingPool(torch.get_num_threads(), TIME_LIMIT))
            prompts = GradedPrompts(table, Renderer(run.chat), self.grader, pool)
            stepper = GrpoStepper(learner, settings, prompts, rollouts, update, run.seed)
            yield lambda step, rate: stepper.step(
                step, rows_of_step(step, len(table), self.rows_a_step, run.seed), rate
            )
