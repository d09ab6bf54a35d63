"""Validation for GRPO: the reward of what a model samples for some prompts, beside its drift."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arena_ray.analysis.halving import Fit
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of, seed_of
from arena_ray.tasks.task import VALIDATION_ROWS
from arena_ray.training.examples import Examples
from arena_ray.training.grpo import comparable_rewards, lowest_answer
from arena_ray.training.run import Run
from arena_ray.training.settings import Grpo
from arena_ray.training.terms import PolicyGradient
from arena_ray.work.cost import REPLY_SHARE, Cost
from arena_ray.work.generator import Generator
from arena_ray.work.validate import Validation

SAMPLES = 4
"""Replies are sampled, since a short run changes how often a reply comes before it changes the likeliest."""
_SCHEMA = pa.schema(
    {
        "of_task": pa.bool_(),
        "loss": pa.float64(),
        "tokens": pa.int64(),
        "reward": pa.float64(),
        "has_answer": pa.bool_(),
        "error": pa.string(),
    }
)


@dataclass(frozen=True, kw_only=True)
class RewardValidation(Validation):
    """Its `held_out` rows are prompts."""

    of_run: Run
    """It gives the reward, and says how replies are sampled."""

    @property
    def _term(self) -> PolicyGradient:
        return cast(PolicyGradient, self.of_run.objective[0])

    @property
    def _settings(self) -> Grpo:
        return cast(Grpo, self.of_run.settings)

    @property
    def _prompts(self) -> Examples:
        return cast(Examples, self.held_out)

    @property
    def name(self) -> str:
        sampling = self._term.grader.key, self._settings.temperature, self._settings.max_response_tokens, SAMPLES
        return f"validations/{self.model.key}/{key_of(self.text.key, self._prompts.name, sampling)}.parquet"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self._prompts.name,)

    @property
    def cost(self) -> Cost:
        rows = min(VALIDATION_ROWS, self._prompts.count)
        generated = rows * SAMPLES * self._settings.max_response_tokens * REPLY_SHARE
        read = rows * self._prompts.row_tokens + self.text.tokens
        return Cost.of_engine(self.model.engine.parameters, read, generated)

    @property
    def runs(self) -> list[Run]:
        return [self.of_run]

    @property
    def of_base(self) -> "RewardValidation":
        return replace(self, model=self.text.model, earlier=())

    def run(self, store: Store, tools: Generator) -> None:
        tools.load(self.model)
        sampling = self._settings.max_response_tokens, self._settings.temperature
        with self._term.graded_prompts(self.of_run, store, self._prompts) as (prompts,):
            rows = range(min(VALIDATION_ROWS, len(prompts)))
            seeds = {row: [seed_of("validation", row, draw) for draw in range(SAMPLES)] for row in rows}
            openings = [opening for row in rows for opening in prompts.openings(row, *sampling, seeds[row])]
            ended = dict(tools.play(openings))
            episodes = (ended[place] for place in range(len(openings)))
            grading = [prompts.grade(row, list(islice(episodes, SAMPLES))) for row in rows]
            samples = [sample for group in grading for sample in group.result()]
        rewards = [{"of_task": True, "reward": x.reward, "has_answer": x.has_answer, "error": x.error} for x in samples]
        store.write_table(self.name, pa.Table.from_pylist(rewards + self._losses_on_the_text(store, tools), _SCHEMA))

    def read_rewards(self, store: Store) -> list[list[float]] | None:
        """Returns the rewards of each prompt's replies, other than those that failed. None until they are stored."""
        if (table := store.read_table(self.name)) is None:
            return None
        rewards = table.filter(pc.field("of_task"))["reward"].to_pylist()
        groups = (rewards[start : start + SAMPLES] for start in range(0, len(rewards), SAMPLES))
        return [[reward for reward in group if reward is not None] for group in groups]

    def _fit(self, on_task: pa.Table, of_base: pa.Table, drift: float) -> Fit:
        own, base = ([_Rewarded(row["reward"], row["has_answer"]) for row in x.to_pylist()] for x in (on_task, of_base))
        floor = 2 * lowest_answer(base)  # it is the same for every pilot
        groups = comparable_rewards(own, floor).reshape(-1, SAMPLES)
        unit = float(np.ptp(comparable_rewards(base, floor))) or 1.0
        has_signal = bool(np.ptp(groups, axis=1).any())
        return Fit(-groups.mean(1) / unit, len(groups), drift, reward=float(groups.mean()), has_signal=has_signal)


@dataclass(frozen=True)
class _Rewarded:
    """The reward of one sampled reply."""

    reward: float | None
    has_answer: bool
