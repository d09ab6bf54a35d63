"""A trial: one training run, or one checkpoint from elsewhere, with the points made from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.config.grid import Candidate, describe
from arena_ray.config.schema import OutsideCheckpoint
from arena_ray.evaluation.record import CheckpointRecord, PointRecord, TrialRecord
from arena_ray.evaluation.units import Point
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.planning.arena import Arena
from arena_ray.store.keys import key_of
from arena_ray.training.job import Job
from arena_ray.updates.variants import Interpolate, Variant


@dataclass(frozen=True)
class Trial:
    record: TrialRecord
    arena: str
    job: Job | None
    checkpoints: dict[str, Checkpoint]
    """By key."""
    points: list[Point]

    @property
    def key(self) -> str:
        return self.record.key

    @property
    def name(self) -> str:
        record = self.record
        return (
            record.label
            + (" (grpo)" if record.algorithm == "grpo" else "")
            + (f" seed={record.seed}" if record.seed else "")
        )


def suited(variants: Sequence[Variant], method: Method) -> list[Variant]:
    """Those that apply to the method, once each."""
    return list(dict.fromkeys(filter(None, (variant.suited(method.rotates) for variant in variants))))


def _point_record(point: Point) -> PointRecord:
    variant = point.variant
    assert variant is not None
    line = {"path": variant.path, "alpha": variant.alpha} if isinstance(variant, Interpolate) else {}
    described = {"key": point.key, "label": point.label, "variant": variant.name, "options": variant.content()}
    return PointRecord.model_validate(described | line | {"step": point.step})


def trained_here(candidate: Candidate, job: Job, arena: Arena, variants: Sequence[Variant], count: int) -> Trial:
    keys = {
        step: job.checkpoint_name(step).rpartition("/")[2] for step in (None, *sorted(set(job.settings.eval_steps)))
    }
    checkpoints = {key: job.checkpoint(step) for step, key in keys.items()}
    points = [
        arena.point(checkpoints[key], key, variant, step)
        for step, key in keys.items()
        for variant in suited([Interpolate()] if step else variants, job.method)
    ]
    record = TrialRecord(
        key=key_of(arena.key, job.key),
        label=candidate.label,
        algorithm=job.algorithm,
        method=job.method_name,
        params=candidate.params,
        seed=job.seed,
        trainable_params=count,
        checkpoints=[
            CheckpointRecord(key=key, step=step, stored=job.checkpoint_name(step)) for step, key in keys.items()
        ],
        points=list(map(_point_record, points)),
    )
    return Trial(record, arena.key, job, checkpoints, points)


def trained_elsewhere(
    entry: OutsideCheckpoint, checkpoint: Checkpoint, chat: Chat, arena: Arena, variants: Sequence[Variant]
) -> Trial:
    key, tied, method = key_of(arena.model.digest, checkpoint.digest()), checkpoint.is_tied(), checkpoint.method
    points = [arena.point(checkpoint, key, variant, chat=chat, tied=tied) for variant in suited(variants, method)]
    params = {name: getattr(method, name) for name in sorted(method.model_fields_set)}
    record = TrialRecord(
        key=key_of(arena.key, key),
        label=entry.name or describe(checkpoint.method_name, {"from": entry.path}),
        algorithm=entry.algorithm or checkpoint.manifest.get("algorithm", "sft"),
        method=checkpoint.method_name,
        params=params,
        seed=checkpoint.manifest.get("seed"),
        trainable_params=checkpoint.manifest.get("trainable_params") or _stored_count(checkpoint, arena),
        checkpoints=[CheckpointRecord(key=key, location=checkpoint.source.name)],
        points=list(map(_point_record, points)),
        base=arena.model.name,
    )
    return Trial(record, arena.key, None, {key: checkpoint}, points)


def _stored_count(checkpoint: Checkpoint, arena: Arena) -> int:
    if checkpoint.method.whole_model:
        return arena.model.architecture.parameters
    tensors = checkpoint.adapter().tensors
    return sum(tensors[name].numel() for name in tensors if name not in checkpoint.method.shared_tensors)
