"""The training runs of a plan, each with its key and with the work that must come before it."""

from dataclasses import dataclass, replace

from arena_ray.config.grid import Candidate
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.planning.inputs import Inputs, Outside
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.job import Job
from arena_ray.training.settings import Repair, Train
from arena_ray.updates.variants import Interpolate
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.teach import Teaching
from arena_ray.work.train import KeyedCheckpoint, Training, examples_key, repair_key, training_key, validation_key


def plan_training(inputs: Inputs, store: Store, candidate: Candidate) -> Training:
    model, domain, settings = candidate.subject.model, candidate.subject.domain, candidate.train
    base, data, anchor = (
        inputs.bases[model],
        inputs.training_set(domain, settings),
        _anchor(inputs, model, domain, settings),
    )
    outside, before = _outside_start(inputs, candidate), _sft_start(candidate)
    sft = plan_training(inputs, store, before) if before else None
    job = Job(
        key=_key(inputs, candidate, candidate.subject.seed),
        store=store,
        base=base.source,
        base_digest=base.digest,
        chat=base.chat,
        method_name=candidate.method_name,
        method=candidate.method_for(settings),
        settings=settings,
        seed=candidate.subject.seed,
        examples=f"examples/{examples_key(data, base.chat, settings)}.parquet",
        validation=f"examples/{validation_key(data, base.chat, settings)}.parquet" if data.validation else None,
        engine_dtype=inputs.config.sweep.engine_dtype,
        grader=data.grader,
        start=outside.checkpoint if outside else sft.job if sft else None,
        anchor=anchor.name if anchor else None,
    )
    return Training(job, inputs.engine(model), tuple(work for work in (sft, anchor) if work))


def experiment_key(inputs: Inputs, candidate: Candidate) -> str:
    return _key(inputs, candidate, seed=None)


def _key(inputs: Inputs, candidate: Candidate, seed: int | None) -> str:
    model, domain, settings = candidate.subject.model, candidate.subject.domain, candidate.train
    base, data, anchor = (
        inputs.bases[model],
        inputs.training_set(domain, settings),
        _anchor(inputs, model, domain, settings),
    )
    outside, before = _outside_start(inputs, candidate), _sft_start(candidate)
    start = _key(inputs, before, seed) if before else outside.digest if outside else None
    code, method = inputs.method_code[candidate.method_name], candidate.method_for(settings)
    engine = inputs.engine(model)
    return training_key(
        base.digest, base.chat, data, code, method, settings, engine, seed, start, anchor.key if anchor else None
    )


def _outside_start(inputs: Inputs, candidate: Candidate) -> Outside | None:
    return inputs.starts.get((candidate.subject.model, getattr(candidate.train, "start", "")))


def _sft_start(candidate: Candidate) -> Candidate | None:
    return replace(candidate, train=candidate.sft_start, sft_start=None) if candidate.sft_start else None


def _anchor(inputs: Inputs, model: str, domain: str, settings: Train) -> Teaching | None:
    """The base's lessons. An anchor of no weight needs none."""
    if (anchor := getattr(settings, "anchor", None)) is None or not anchor.weight:
        return None
    key = inputs.anchor_material(domain, anchor).conversations.key if anchor.data else inputs.avoided[model, domain]
    return Teaching(inputs.base_model(model), inputs.config.sweep.lessons, key, anchor.data is None)


@dataclass(frozen=True)
class Tuned:
    """A trial's last checkpoint, whether it is trained here or elsewhere."""

    keyed: KeyedCheckpoint
    engine: EngineSpec
    chat: Chat
    method: Method
    """As it goes on training."""
    rate: float | None
    """That it was trained at, where that is known."""

    @classmethod
    def of_training(cls, training: Training) -> "Tuned":
        job = training.job
        return cls(KeyedCheckpoint.of_step(training, None), training.engine, job.chat, job.method, job.settings.lr)

    @classmethod
    def of_outside(cls, inputs: Inputs, outside: Outside) -> "Tuned":
        checkpoint = outside.checkpoint
        keyed = KeyedCheckpoint(key_of(inputs.bases[outside.base].digest, outside.digest), checkpoint)
        engine = replace(inputs.engine(outside.base), tied=outside.tied, vocabulary=outside.vocabulary)
        rate = checkpoint.manifest.get("train", {}).get("lr")
        return cls(keyed, engine, outside.chat, outside.continued or checkpoint.method, rate)


def plan_repair(
    inputs: Inputs, store: Store, model: str, domain: str, tuned: Tuned, settings: Repair, seed: int
) -> Training:
    base, keyed, prompts = inputs.bases[model], tuned.keyed, inputs.repair_material(domain, settings).conversations
    teacher = PointModel.of(base.digest, tuned.engine, tuned.chat, (keyed, Interpolate()))
    lessons = Teaching(teacher, inputs.config.sweep.lessons, prompts.key)
    anchor = _anchor(inputs, model, domain, settings)
    rate = settings.lr or (tuned.rate / 4 if tuned.rate else tuned.method.repair_rate)
    settings = settings.model_copy(update={"lr": rate})
    job = Job(
        key=repair_key(keyed.key, lessons.key, anchor.key if anchor else None, settings, seed),
        store=store,
        base=base.source,
        base_digest=base.digest,
        chat=tuned.chat,
        method_name=keyed.checkpoint.method_name,
        method=tuned.method.for_rl(),  # with dropout, the model would not start at its own teacher
        settings=settings,
        seed=seed,
        examples=lessons.name,
        start=keyed.made_by[0].job if keyed.made_by else keyed.checkpoint,
        anchor=anchor.name if anchor else None,
    )
    return Training(job, tuned.engine, (*keyed.made_by, lessons, *filter(None, [anchor])))
