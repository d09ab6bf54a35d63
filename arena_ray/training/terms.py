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
from arena_ray.training.examples import Examples, transcripts_of
from arena_ray.training.fleet import Fleet
from arena_ray.training.graded_prompts import GradedPrompts
from arena_ray.training.grpo import Course, GrpoStepper, require_signal
from arena_ray.training.learner import Learner
from arena_ray.training.policy_update import PolicyUpdate, reference_policy
from arena_ray.training.rollouts import Rollouts, RolloutsInTurn
from arena_ray.training.sampler import Sampler
from arena_ray.training.settings import Grpo
from arena_ray.training.steps import History, Stepper
from arena_ray.training.weight_sync import Policy

if TYPE_CHECKING:
    from arena_ray.training.run import Run

PAGE_STEPS = 16
"""A teacher's text is written a page at a time, and each page serves so many steps."""
VALIDATE_EVERY = 16
"""GRPO takes its held-out reward and its drift every so many steps, and in a short run four times."""

Samplers = Sampler | Sequence[Sampler] | None
"""What samples for a rank: an engine on its own GPU, or several on theirs. The first rank has all of those."""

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
    def stepper(self, run: Run, store: Store, learner: Learner, sampler: Samplers) -> AbstractContextManager[Stepper]:
        """Gives what takes the steps of a run whose first term this is."""

    def require_progress(self, run: Run, history: History) -> None:
        """Stops a run whose first term this is, if its steps so far show that it cannot learn."""
        return


@dataclass(frozen=True, kw_only=True)
class SupervisedTerm(Term):
    """A loss on text that is known before the step."""

    name: str = "task"
    """It names the term's metric and seeds the order of its rows, unless the term is a run's first."""

    @abstractmethod
    def rows(self, store: Store, steps: int, seed: int) -> RowsOfStep: ...

    @contextmanager
    def stepper(self, run: Run, store: Store, learner: Learner, sampler: Samplers) -> Iterator[Stepper]:
        rows = self.rows(store, run.steps, run.seed)
        others = _later_batches(run, store)
        yield sft.SupervisedStepper(learner, lambda step: [sft.Batch(rows(step), self.weight), *others(step)])


def _later_batches(run: Run, store: Store) -> Callable[[int], list[sft.Batch]]:
    """Returns what gives a step's batch of each term after the run's first, such as an anchor."""
    terms = cast(Sequence[SupervisedTerm], run.objective[1:])
    sources = [(term, term.rows(store, run.steps, seed_of(term.name, run.seed))) for term in terms]
    return lambda step: [sft.Batch(rows(step), term.weight, f"{term.name}_loss") for term, rows in sources]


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
    drift_text: Page | None = None
    """It is only measured on, and so has no part in the run's key."""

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

    def needs(self, steps: int) -> Sequence[Page]:
        return [self.drift_text] if self.drift_text else []

    @contextmanager
    def stepper(self, run: Run, store: Store, learner: Learner, sampler: Samplers) -> Iterator[Stepper]:
        assert sampler is not None
        settings = cast(Grpo, run.settings)
        dtype = getattr(torch, run.engine_dtype)
        load_base = partial(run.load_base, settings.dtype, default_device())
        reference = reference_policy(learner, load_base) if settings.kl else None
        corrects = settings.importance_correction
        if corrects == "auto":
            corrects = dtype != torch.float32 or settings.lag > 0
        update = PolicyUpdate(learner, settings, corrects, reference)
        policy = Policy(learner, Weights.of_model(run.base.folder()), dtype, run.base)
        rollouts: Rollouts
        if isinstance(sampler, Sequence):
            rollouts = Fleet(policy, sampler, settings.lag)
        else:
            rollouts = RolloutsInTurn(policy, sampler)
        with self.graded_prompts(run, store, self.examples, run.held_out) as (prompts, held_out), rollouts:
            past_its_end = settings.stable_steps(run.steps) + settings.lag if run.pilot_of else 0
            course = Course(
                prompts=prompts,
                rows=lambda step: rows_of_step(step, len(prompts), self.rows_a_step, run.seed),
                seed=run.seed,
                steps=run.steps,
                last_sampled=max(run.steps, past_its_end),
                held_out=held_out,
                validate_every=max(1, min(VALIDATE_EVERY, (run.pilot_of or run.steps) // 4)),
            )
            drift = partial(self._drift, store, learner)
            yield GrpoStepper(settings, course, rollouts, update, _later_batches(run, store), drift)

    @contextmanager
    def graded_prompts(self, run: Run, store: Store, *sets: Examples | None) -> Iterator[list[Any]]:
        """Gives the `GradedPrompts` of each set of rows, or None for none. They share their grading processes."""
        renderer = Renderer(run.chat)
        with ExitStack() as stack:
            stack.callback(self.grader.release)
            pool = stack.enter_context(GradingPool(torch.get_num_threads(), TIME_LIMIT))
            yield [x and GradedPrompts(store.required_table(x.name), renderer, self.grader, pool) for x in sets]

    def _drift(self, store: Store, learner: Learner) -> dict[str, float]:
        """Returns the KL divergence from the base, on text that the base wrote and that no anchor trains on."""
        if self.drift_text is None:
            return {}
        table = store.required_table(self.drift_text.name)
        rows = [[distillation_row(table, row, with_teacher=True)] for row in range(len(table))]
        return sft.measure(learner, sft.Batch(rows, metric="drift"))

    def require_progress(self, run: Run, history: History) -> None:
        """A pilot is short, and its bracket takes it no further if it has nothing to learn from."""
        if run.pilot_of is None:
            require_signal(history, cast(Grpo, run.settings))
