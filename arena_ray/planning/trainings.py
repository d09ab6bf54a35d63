"""Training runs. Each has a start, a method, an objective, data, a schedule and a seed, and is named by those."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

from arena_ray.config.grid import Candidate
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.planning.inputs import External, Inputs
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.task import DataSettings
from arena_ray.training.job import PAGE_STEPS, Job
from arena_ray.training.settings import Repair, Train
from arena_ray.updates.variants import Interpolate
from arena_ray.work.cost import CHARACTERS_A_TOKEN
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.teach import Teaching
from arena_ray.work.train import KeyedCheckpoint, Training, examples_key, repair_key, training_cost, training_key
from arena_ray.work.work import Work
from arena_ray.work.write import Writing


@dataclass(frozen=True)
class Tuned:
    """A last checkpoint, trained here or elsewhere: what points are made of, and what a run can start from."""

    keyed: KeyedCheckpoint
    engine: EngineSpec
    chat: Chat
    method: Method
    """As it goes on training."""
    algorithm: str
    rate: float | None
    """That it was trained at, where that is known."""

    @classmethod
    def of_training(cls, training: Training) -> Self:
        job, keyed = training.job, KeyedCheckpoint.of_step(training, None)
        return cls(keyed, training.engine, job.chat, job.method, job.algorithm, cast(float, job.settings.lr))

    @classmethod
    def of_external(cls, inputs: Inputs, external: External) -> Self:
        checkpoint, manifest = external.checkpoint, external.checkpoint.manifest
        keyed = KeyedCheckpoint(key_of(inputs.bases[external.base].digest, external.digest), checkpoint)
        engine = replace(inputs.engine(external.base), tied=external.tied, vocabulary=external.vocabulary)
        trained = manifest.get("algorithm", "sft"), manifest.get("train", {}).get("lr")
        return cls(keyed, engine, external.chat, external.continued or checkpoint.method, *trained)


class AnchorText(NamedTuple):
    key: str | None = None
    names: tuple[str, ...] = ()
    rows: int = 0
    """In each step."""
    work: tuple[Teaching, ...] = ()


@dataclass(frozen=True)
class RunPlanner:
    """For the runs of one model in one domain."""

    inputs: Inputs
    store: Store
    model: str
    domain: str

    def training(self, candidate: Candidate) -> Training:
        settings, chat = (
            self.inputs.fitted(self.model, self.domain, candidate.train),
            self.inputs.bases[self.model].chat,
        )
        data, seed = self.inputs.training_set(self.domain, settings), candidate.subject.seed
        job = self._job(
            self.key(candidate, seed), candidate.method_name, candidate.method_for(settings), settings, seed
        )
        job = replace(job, examples=f"examples/{examples_key(data, chat, settings)}.parquet", grader=data.grader)
        job = replace(job, instruction=data.instruction)
        if data.validation:
            job = replace(job, validation=f"examples/{examples_key(data.held_out(), chat, settings)}.parquet")
        start = Tuned.of_training(self.training(before)) if (before := candidate.before) else None
        if candidate.start_path:
            start = Tuned.of_external(self.inputs, self.inputs.starts[self.model, candidate.start_path])
        return self._work(job, self.inputs.engine(self.model), start, len(data.rows), data.mean_characters)

    def repair(self, start: Tuned, settings: Repair, seed: int) -> Training:
        """Its teacher is the checkpoint that it starts from."""
        inputs, keyed = self.inputs, start.keyed
        prompts, lengths = inputs.task_prompts(self.domain, settings.prompts), inputs.config.sweep.lessons
        longest = max(lengths.reply_tokens, *(x.max_tokens for x in inputs.benchmarks[self.domain]["target"]))
        teacher = PointModel.of(inputs.bases[self.model].digest, start.engine, start.chat, (keyed, Interpolate()))
        teaching = Teaching(
            teacher, lengths.model_copy(update={"reply_tokens": longest}), prompts.key, len(prompts.chats)
        )
        if settings.lr in (None, "auto"):
            settings = settings.model_copy(update={"lr": (start.rate or start.method.usual_rate) / 4})
        key = repair_key(
            _start_key(keyed.key, start.method, settings), teaching.key, self._anchor(settings).key, settings, seed
        )
        job = self._job(key, keyed.checkpoint.method_name, start.method.for_rl(), settings, seed)
        job = replace(job, examples=teaching.name, chat=start.chat, algorithm=start.algorithm)
        job = replace(
            job, instruction=keyed.made_by[0].job.instruction if keyed.made_by else keyed.checkpoint.instruction
        )
        characters = teaching.tokens / teaching.count * CHARACTERS_A_TOKEN
        return self._work(job, start.engine, start, len(prompts.chats), characters, teaching)

    def key(self, candidate: Candidate, seed: int | None) -> str:
        """With no seed, it is the key of the run's experiment."""
        inputs, base = self.inputs, self.inputs.bases[self.model]
        settings = inputs.fitted(self.model, self.domain, candidate.train)
        start = self.key(candidate.before, seed) if candidate.before else None
        if candidate.start_path:
            start = inputs.starts[self.model, candidate.start_path].digest
        data = inputs.training_set(self.domain, settings)
        code, method = inputs.method_code[candidate.method_name], candidate.method_for(settings)
        start = start and _start_key(start, method, settings)
        engine, anchor_key = inputs.engine(self.model), self._anchor(settings).key
        return training_key(base.digest, base.chat, data, code, method, settings, engine, seed, start, anchor_key)

    def _job(self, key: str, method_name: str, method: Method, settings: Train, seed: int) -> Job:
        base, dtype = self.inputs.bases[self.model], self.inputs.config.sweep.engine_dtype
        run = method_name, method, settings, seed, settings.algorithm
        return Job(key, self.store, base.source, base.digest, base.chat, *run, examples="", engine_dtype=dtype)

    def _work(
        self, job: Job, engine: EngineSpec, start: Tuned | None, rows: int, characters: float, *needs: Teaching
    ) -> Training:
        anchor = self._anchor(job.settings, job.settings.total_steps(rows))
        job = replace(
            job, start=start.keyed.checkpoint if start else None, anchor=anchor.names, anchor_rows=anchor.rows
        )
        prerequisites: tuple[Work[Any], ...] = *(start.keyed.made_by if start else ()), *needs, *anchor.work
        anchor_tokens = anchor.work[0].tokens / anchor.work[0].count if anchor.work else 0
        cost = training_cost(job, self.inputs.bases[self.model].layout, rows, characters, anchor_tokens)
        return Training(job, engine, prerequisites, cost)

    def _anchor(self, settings: Train, steps: int = 1) -> AnchorText:
        """The base as a teacher. An anchor of no weight needs none."""
        anchor, rows, inputs = settings.objective.anchor, settings.objective.anchor_rows, self.inputs
        if anchor is None or not anchor.weight:
            return AnchorText()
        lessons = inputs.config.sweep.lessons
        if anchor.data:
            given = inputs.anchor_material(self.domain, anchor.data)
            pages = [Teaching(inputs.base_model(self.model), lessons, given.key, len(given.chats))]
        elif earlier := inputs.earlier_text.get(self.model):
            return AnchorText(earlier[0], (f"lessons/{earlier[0]}.parquet",), rows)
        else:
            rows *= 1 + lessons.near
            most = lessons.count * (2 if lessons.near else 1)
            size, prompts = min(PAGE_STEPS * rows, most), getattr(settings, "prompts", None)
            count = min(math.ceil(steps / PAGE_STEPS), most // size)
            pages = [self.own_text(page, size, prompts) for page in range(count or 1)]
        return AnchorText(pages[0].text_key, tuple(page.name for page in pages), rows, tuple(pages))

    def own_text(self, page: int, count: int, prompts: DataSettings | None = None) -> Writing:
        inputs = self.inputs
        like, avoided = inputs.task_prompts(self.domain, prompts), inputs.anchor_material(self.domain, None)
        return Writing(inputs.base_model(self.model), inputs.config.sweep.lessons, like.key, count, page, avoided.key)


def _start_key(key: str, method: Method, settings: Train) -> str:
    """Up to 91fea0e, ZeRO in bf16 rounded the weights that a run started from."""
    return key_of(key, "exact") if method.zero_stage(3) and settings.dtype == "bfloat16" else key
