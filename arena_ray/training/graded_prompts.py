"""The prompts that a policy samples from, and the rewards of its replies."""

import json
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import pyarrow as pa

from arena_ray.engines.engine import Request
from arena_ray.models.chat import Renderer
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.graders.grader import Gold
from arena_ray.tasks.graders.response import Response
from arena_ray.tasks.graders.verdict import FIELD, NONE_APPLIES
from arena_ray.tasks.grading_pool import GradingPool
from arena_ray.training.episodes import Episode, Opening, openings_of
from arena_ray.training.examples import transcripts_of
from arena_ray.training.policy_update import Sample


class GradedPrompts:
    """The rows of a training set, or those that are held out of it."""

    def __init__(self, table: pa.Table, renderer: Renderer, grader: Grader, pool: GradingPool) -> None:
        self._table = table
        self._renderer = renderer
        self._grader = grader
        self._pool = pool

    def __len__(self) -> int:
        return len(self._table)

    def _tokens(self, row: int) -> tuple[int, ...]:
        return transcripts_of(self._table, row)[0].tokens

    def text(self, row: int) -> str:
        return self._renderer.decode(self._tokens(row))

    def openings(
        self, row: int, max_tokens: int, temperature: float, seeds: Sequence[int], step: int = 1, steps: int = 1
    ) -> list[Opening]:
        request = Request(self._tokens(row), max_tokens, self._renderer.stop, temperature)
        environment = self._grader.environment
        return openings_of(request, seeds, environment, self._renderer.chat, self._gold(row), step=step, steps=steps)

    def _gold(self, row: int) -> Gold:
        return json.loads(self._table["gold"][row].as_py())

    def grade(self, row: int, group: Sequence[Episode], step: int = 1, steps: int = 1) -> Future[list[Sample]]:
        """Grades the episodes of one prompt together, in the background, after `step` steps of a run of `steps`."""
        responses = [episode.response(self._renderer, step, steps) for episode in group]
        return self._pool.submit_here(self._samples, group, responses, self._gold(row))

    def _samples(self, group: Sequence[Episode], responses: Sequence[Response], gold: Gold) -> list[Sample]:
        """A built-in rule fails only on a reply that is past reading, which counts as wrong."""
        kind = self._grader.kind
        graded = self._grader.grade_all(self._pool, responses, [gold] * len(group))
        samples = []
        for episode, response, (verdict, error) in zip(group, responses, graded, strict=True):
            if verdict.reason == NONE_APPLIES:
                error = NONE_APPLIES
            is_unscored = error and (kind.needs_a_judge or kind.needs_whole_row)
            parts = {name.removeprefix(FIELD): x for name, x in verdict.extras.items() if kind.needs_whole_row}
            sample = Sample(
                transcript=episode.transcript,
                logprobs=np.array(episode.logprobs, dtype=np.float32),
                truncated=episode.truncated,
                reward=None if is_unscored else verdict.score,
                error=error,
                text=episode.played.shown() if episode.played else str(response),
                parts=parts,
                has_answer=verdict.answered or not kind.needs_whole_row,
                counts=episode.played.counts() if episode.played else {},
            )
            samples.append(sample)
        return samples
