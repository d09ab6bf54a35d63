"""Pilots: the short runs that settle `lr: auto` and `steps: auto`. Each is an ordinary run, with an ordinary key."""

import math
from dataclasses import dataclass, replace
from typing import Any

import pyarrow.compute as pc

from arena_ray.analysis.pilots import FIRST_STEPS, Fit, Setting
from arena_ray.config.grid import PILOT_SCHEDULE, Candidate
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.trainings import RunPlanner
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.updates.variants import Interpolate
from arena_ray.work.cost import CHARACTERS_A_TOKEN, Cost
from arena_ray.work.point_model import PointModel
from arena_ray.work.train import KeyedCheckpoint, Training
from arena_ray.work.validate import Validation

USUAL_WIDTH = 512
USUAL_STEPS, EPOCHS = 128, 2
"""Whichever is more."""
SMALL_FILE_STEPS, SMALL_FILE_EPOCHS = 64, 4
"""A file is small if the usual steps would pass so many epochs."""
LONGER_ON_A_BUDGET = 4
DRIFT_CONVERSATIONS = 40


@dataclass(frozen=True)
class PilotPlanner:
    """For one candidate. Its pilots take the sweep's first seed, so that all of its seeds get the same settings."""

    inputs: Inputs
    store: Store
    candidate: Candidate

    @property
    def _runs(self) -> RunPlanner:
        return RunPlanner(self.inputs, self.store, self.candidate.subject.model, self.candidate.subject.domain)

    @property
    def _first_rate(self) -> float:
        """Wider models want lower rates."""
        if (rate := self.candidate.train.lr) != "auto":
            assert rate is not None
            return rate
        width = self.inputs.bases[self.candidate.subject.model].layout.linears[0].inputs
        return float(f"{self.candidate.method.usual_rate * math.sqrt(USUAL_WIDTH / width):.1g}")

    @property
    def usual_steps(self) -> int:
        """The most that the trial takes, if it has no budget."""
        train = self.candidate.train
        rows = len(self.inputs.training_set(self.candidate.subject.domain, train).rows)
        if train.steps != "auto":
            return max(1, train.total_steps(rows))
        epoch = rows // train.batch_size
        most = max(SMALL_FILE_STEPS if SMALL_FILE_EPOCHS * epoch < USUAL_STEPS else USUAL_STEPS, EPOCHS * epoch)
        return 2 ** math.floor(math.log2(most))  # pilots double

    @property
    def longest(self) -> int:
        return self.usual_steps * (LONGER_ON_A_BUDGET if self.inputs.config.sweep.budget else 1)

    @property
    def first(self) -> Setting:
        return Setting(self._first_rate, min(FIRST_STEPS, self.usual_steps))

    def candidate_of(self, run: Setting) -> Candidate:
        changes = {"lr": run.rate, "steps": run.steps, "eval_steps": ()} | PILOT_SCHEDULE
        return replace(self.candidate, train=self.candidate.train.model_copy(update=changes))

    def cost_after(self, run: Setting) -> Cost:
        """Of the trial, if this pilot settles its steps. With a schedule of its own, it is a run of its own."""
        train = self.candidate.train
        if train.steps != "auto" or train == train.model_copy(update=PILOT_SCHEDULE):
            return Cost()
        return self._runs.training(self.candidate_of(run)).cost

    def work(self, run: Setting) -> tuple[Training, Validation, Validation]:
        """The run, its validation, and that of the base."""
        candidate, runs = self.candidate_of(run), self._runs
        training, shorter = runs.training(candidate), self.candidate_of(Setting(run.rate, run.steps // 2))
        trunk = key_of("trunk", runs.key(self.candidate_of(Setting(run.rate, 1)), candidate.subject.seed))
        if candidate.method.needs_length:
            trunk = training.job.key
        elif run.steps > FIRST_STEPS:
            shared = shorter.train.stable_steps(run.steps // 2)
            training = replace(training, expected=training.expected * (1 - shared / run.steps))
        training = replace(training, job=replace(training.job, trunk=trunk))
        base, held_out = (
            self.inputs.bases[runs.model],
            self.inputs.training_set(runs.domain, candidate.train).held_out(),
        )
        tuned = KeyedCheckpoint.of_step(training, None), Interpolate()
        model, text = (
            PointModel.of(base.digest, training.engine, base.chat, tuned),
            runs.own_text(-1, DRIFT_CONVERSATIONS),
        )
        tokens = len(held_out.rows) * held_out.mean_characters / CHARACTERS_A_TOKEN
        return training, Validation(model, text, training.job.validation, tokens), Validation(text.model, text)


def read_fit(store: Store, training: Training, of_pilot: Validation, of_base: Validation) -> Fit | None:
    tables: list[Any] = [store.read_table(x.name, digest=x.model.digest(store)) for x in (of_pilot, of_base)]
    if None in tables or not training.is_done(store):
        return None
    task, text, base = tables[0].filter(pc.field("of_task")), tables[0].filter(~pc.field("of_task")), tables[1]
    drift = (text["loss"].to_numpy().sum() - base["loss"].to_numpy().sum()) / base["tokens"].to_numpy().sum()
    return Fit(task["loss"].to_numpy(), int(task["tokens"].to_numpy().sum()), max(0.0, float(drift)))
