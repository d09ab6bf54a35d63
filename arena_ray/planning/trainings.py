"""Training runs. Each has a start, a method, an objective, data, a schedule and a seed, and is named by those."""

from dataclasses import dataclass, replace
from typing import Any, Self

from arena_ray.config.grid import Candidate
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.planning.inputs import External, Inputs
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.job import Job
from arena_ray.training.settings import Repair, Train
from arena_ray.updates.variants import Interpolate
from arena_ray.work.cost import CHARACTERS_A_TOKEN
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.teach import Teaching
from arena_ray.work.train import KeyedCheckpoint, Training, examples_key, repair_key, training_cost, training_key
from arena_ray.work.work import Work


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
        return cls(keyed, training.engine, job.chat, job.method, job.algorithm, job.settings.lr)

    @classmethod
    def of_external(cls, inputs: Inputs, external: External) -> Self:
        checkpoint, manifest = external.checkpoint, external.checkpoint.manifest
        keyed = KeyedCheckpoint(key_of(inputs.bases[external.base].digest, external.digest), checkpoint)
        engine = replace(inputs.engine(external.base), tied=external.tied, vocabulary=external.vocabulary)
        trained = manifest.get("algorithm", "sft"), manifest.get("train", {}).get("lr")
        return cls(keyed, engine, external.chat, external.continued or checkpoint.method, *trained)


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
        if data.validation:
            job = replace(job, validation=f"examples/{examples_key(data.held_out(), chat, settings)}.parquet")
        start = Tuned.of_training(self.training(before)) if (before := candidate.before) else None
        if candidate.start_path:
            start = Tuned.of_external(self.inputs, self.inputs.starts[self.model, candidate.start_path])
        return self._work(job, self.inputs.engine(self.model), start, len(data.rows), data.mean_characters)

    def repair(self, start: Tuned, settings: Repair, seed: int) -> Training:
        """Its teacher is the checkpoint that it starts from."""
        inputs, keyed, anchor = self.inputs, start.keyed, self._anchor(settings)
        prompts, lengths = inputs.repair_material(self.domain, settings).conversations, inputs.config.sweep.lessons
        teacher = PointModel.of(inputs.bases[self.model].digest, start.engine, start.chat, (keyed, Interpolate()))
        teaching = Teaching(teacher, lengths, prompts.key)
        rate = settings.lr or (start.rate / 4 if start.rate else start.method.repair_rate)
        settings = settings.model_copy(update={"lr": rate})
        key = repair_key(keyed.key, teaching.key, anchor.key if anchor else None, settings, seed)
        job = self._job(key, keyed.checkpoint.method_name, start.method.for_rl(), settings, seed)
        job = replace(job, examples=teaching.name, chat=start.chat, algorithm=start.algorithm)
        characters = (lengths.prompt_tokens + lengths.reply_tokens) * CHARACTERS_A_TOKEN
        return self._work(job, start.engine, start, len(prompts.chats), characters, teaching)

    def key(self, candidate: Candidate, seed: int | None) -> str:
        """With no seed, it is the key of the run's experiment."""
        inputs, base = self.inputs, self.inputs.bases[self.model]
        settings = inputs.fitted(self.model, self.domain, candidate.train)
        start = self.key(candidate.before, seed) if candidate.before else None
        if candidate.start_path:
            start = inputs.starts[self.model, candidate.start_path].digest
        data, anchor = inputs.training_set(self.domain, settings), self._anchor(settings)
        code, method = inputs.method_code[candidate.method_name], candidate.method_for(settings)
        engine, anchor_key = inputs.engine(self.model), anchor.key if anchor else None
        return training_key(base.digest, base.chat, data, code, method, settings, engine, seed, start, anchor_key)

    def _job(self, key: str, method_name: str, method: Method, settings: Train, seed: int) -> Job:
        base, dtype = self.inputs.bases[self.model], self.inputs.config.sweep.engine_dtype
        run = method_name, method, settings, seed, settings.algorithm
        return Job(key, self.store, base.source, base.digest, base.chat, *run, examples="", engine_dtype=dtype)

    def _work(
        self, job: Job, engine: EngineSpec, start: Tuned | None, rows: int, characters: float, *needs: Teaching
    ) -> Training:
        anchor, lengths = self._anchor(job.settings), self.inputs.config.sweep.lessons
        job = replace(job, start=start.keyed.checkpoint if start else None, anchor=anchor.name if anchor else None)
        layout, anchor_tokens = self.inputs.bases[self.model].layout, lengths.prompt_tokens + lengths.reply_tokens
        prerequisites: tuple[Work[Any], ...] = (
            *(start.keyed.made_by if start else ()),
            *needs,
            *filter(None, [anchor]),
        )
        return Training(job, engine, prerequisites, training_cost(job, layout, rows, characters, anchor_tokens))

    def _anchor(self, settings: Train) -> Teaching | None:
        """The base as a teacher. An anchor of no weight needs none."""
        if (anchor := settings.objective.anchor) is None or not anchor.weight:
            return None
        inputs, place = self.inputs, (self.model, self.domain)
        key = inputs.anchor_material(self.domain, anchor).conversations.key if anchor.data else inputs.avoided[place]
        return Teaching(inputs.base_model(self.model), inputs.config.sweep.lessons, key, anchor.data is None)
