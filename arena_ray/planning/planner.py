"""From inputs to a plan. Nothing here reads or writes a file: the store only lends its address."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from arena_ray.config.grid import Candidate, describe
from arena_ray.errors import InputError
from arena_ray.methods import Method
from arena_ray.models.chat import Chat
from arena_ray.planning.checks import count_trainable, suited
from arena_ray.planning.inputs import Inputs, Outside
from arena_ray.planning.plan import Arena, Plan, PlannedBenchmark, PlannedCheckpoint, Point, Trial
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.inference import LIKELIHOOD
from arena_ray.training.job import Job
from arena_ray.training.settings import Train
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Interpolate, Variant
from arena_ray.versions import versions
from arena_ray.work.decompose import Decomposition
from arena_ray.work.engines import EngineSpec
from arena_ray.work.grade import Grading
from arena_ray.work.point_model import PointModel
from arena_ray.work.probe import ProbeSet, Probing, probe_prompts, probed_modules
from arena_ray.work.shard import Shard, shards_of
from arena_ray.work.train import KeyedCheckpoint, Training, examples_key, training_key, validation_key
from arena_ray.work.weigh import WEIGHED, Weighing
from arena_ray.work.work import Work


def make_plan(inputs: Inputs, store: Store) -> Plan:
    """The grid and the checkpoints from elsewhere. A search's trials are added as they are suggested."""
    sweep = inputs.config.sweep
    places = [(candidate.subject.model, candidate.subject.domain) for candidate in inputs.candidates]
    places += [(outside.base, domain) for outside in inputs.outside for domain in inputs.benchmarks]
    arenas = {place: plan_arena(inputs, *place) for place in dict.fromkeys(places)}
    trials = defaultdict(list)
    for place, candidate in zip(places, () if sweep.searches else inputs.candidates, strict=False):
        trials[place].append(plan_trial(inputs, store, arenas[place], candidate))
    for outside in inputs.outside:
        for place in ((outside.base, domain) for domain in inputs.benchmarks):
            trials[place].append(_plan_outside(inputs, arenas[place], outside))
    return Plan(
        name=sweep.name,
        profile=inputs.config.profile,
        config=sweep.content(),
        versions=versions(),
        arenas=[arena.with_trials(trials[place]) for place, arena in arenas.items()],
        rounding=list(rounding_in(sweep.engine_dtype)),
        published=sweep.published,
    )


def _engine(inputs: Inputs, model: str) -> EngineSpec:
    sweep, base = inputs.config.sweep, inputs.bases[model]
    return EngineSpec(sweep.engine, sweep.engine_dtype, base.source, base.tied, sweep.eval.max_length)


def plan_arena(inputs: Inputs, model: str, domain: str) -> Arena:
    settings, analysis = inputs.config.sweep.eval, inputs.config.sweep.analysis
    base, by_role = inputs.bases[model], inputs.benchmarks[domain]
    base_model = PointModel.of(base.digest, _engine(inputs, model), base.chat)
    benchmarks, work = [], []
    with_roles = [(role, benchmark) for role, group in by_role.items() for benchmark in group]
    for role, benchmark in with_roles:
        shards = [shard for shard, _ in shards_of(benchmark, settings, base.chat)]
        work += _scoring(base_model, shards, settings.probabilities)
        benchmarks.append(
            PlannedBenchmark(
                name=benchmark.name,
                role=role,
                grader=benchmark.grader.name if benchmark.grader else LIKELIHOOD,
                synthetic=benchmark.synthetic,
                samples=benchmark.samples,
                weights=list(benchmark.weights),
                shards=[shard.key for shard in shards],
                max_drop=benchmark.max_drop,
            )
        )
    for name, count in Counter(benchmark.name for benchmark in benchmarks).items():
        if count > 1:
            raise InputError(f"two benchmarks are called '{name}': give one another `name`")
    modules, probes = base.layout.select(analysis.layers, analysis.modules), None
    if settings.probe_prompts:
        prompts = {str(role): probe_prompts(x, settings.probe_prompts) for role, x in by_role.items() if x}
        probes = ProbeSet(
            prompts, settings.probe_tokens, probed_modules(base.layout, analysis.layers, analysis.modules)
        )
    return Arena(
        key=key_of(model, domain),
        model=model,
        domain=domain,
        benchmarks=benchmarks,
        base=Point(key=base_model.key, label="base", variant="base", alpha=0.0),
        probe=probes.key if probes else None,
        modules=modules if analysis.spectra else [],
        warning=inputs.config.sweep.stand_in_targets(domain),
        work=tuple(work),
        probes=probes,
    )


def _scoring(model: PointModel, shards: Sequence[Shard], weighs: bool) -> list[Work[Any]]:
    weighed = [shard for shard in shards if weighs and shard.grader and shard.grader.name in WEIGHED]
    return [*(Grading(model, shard) for shard in shards), *(Weighing(model, shard) for shard in weighed)]


def plan_trial(inputs: Inputs, store: Store, arena: Arena, candidate: Candidate) -> Trial:
    base, engine = inputs.bases[arena.model], _engine(inputs, arena.model)
    training = Training(_job(inputs, store, candidate, candidate.train), engine)
    steps = [None, *sorted(set(candidate.train.eval_steps))]
    checkpoints = {step: KeyedCheckpoint.of_step(training, step) for step in steps}
    key = key_of(arena.key, training.job.key)
    points, work = _points(inputs, arena, key, checkpoints, candidate.method, engine, base.chat)
    return Trial(
        key=key,
        experiment=_key(inputs, candidate, candidate.train, seed=None),
        label=candidate.label,
        algorithm=candidate.train.algorithm,
        method=candidate.method_name,
        params=candidate.params,
        seed=candidate.subject.seed,
        trainable_params=count_trainable(candidate.method, base.layout),
        checkpoints=[PlannedCheckpoint(key=x.key, step=step, stored=x.stored) for step, x in checkpoints.items()],
        points=points,
        work=(training, *work),
    )


def _plan_outside(inputs: Inputs, arena: Arena, outside: Outside) -> Trial:
    entry, checkpoint = outside.entry, outside.checkpoint
    keyed = KeyedCheckpoint(key_of(inputs.bases[arena.model].digest, outside.digest), checkpoint)
    key, engine = key_of(arena.key, keyed.key), replace(_engine(inputs, arena.model), tied=outside.tied)
    points, work = _points(inputs, arena, key, {None: keyed}, checkpoint.method, engine, outside.chat)
    return Trial(
        key=key,
        experiment=keyed.key,
        label=entry.name or describe(checkpoint.method_name, {"from": entry.path}),
        algorithm=entry.algorithm or checkpoint.manifest.get("algorithm", "sft"),
        method=checkpoint.method_name,
        params=dict(sorted(checkpoint.settings.items())),
        seed=checkpoint.manifest.get("seed"),
        trainable_params=outside.trainable_params,
        checkpoints=[PlannedCheckpoint(key=keyed.key, location=checkpoint.source.name)],
        points=points,
        base=arena.model,
        work=tuple(work),
    )


def _points(
    inputs: Inputs,
    arena: Arena,
    trial: str,
    checkpoints: Mapping[int | None, KeyedCheckpoint],
    method: Method,
    engine: EngineSpec,
    chat: Chat,
) -> tuple[list[Point], list[Work[Any]]]:
    """A trial's points, and all the work that follows from its checkpoints."""
    digest, shards = inputs.bases[arena.model].digest, [x.shard for x in arena.work if isinstance(x, Grading)]
    points, work = [], list[Work[Any]]()
    for step, keyed in checkpoints.items():
        for variant in suited([Interpolate()] if step else _variants(inputs, arena), method):
            model = PointModel.of(digest, engine, chat, (keyed, variant))
            points.append(_point(model.key, variant, step))
            work += _scoring(model, shards, inputs.config.sweep.eval.probabilities)
            work += [Probing(model, arena.probes, trial)] if arena.probes else []
        work += [Decomposition(keyed, digest, module) for module in arena.modules]
    return points, work


def _variants(inputs: Inputs, arena: Arena) -> Sequence[Variant]:
    """A likelihood is shown as a share of the whole fine-tune's gain, so that point must be there."""
    variants = inputs.variants
    has_whole = any(variant.identity == Interpolate().identity for variant in variants)
    needs_whole = any(benchmark.grader == LIKELIHOOD for benchmark in arena.benchmarks)
    return [*variants, Interpolate()] if needs_whole and not has_whole else variants


def _point(key: str, variant: Variant, step: int | None) -> Point:
    label = f"step={step}" if step else variant.label
    path, alpha = (variant.path, variant.alpha) if isinstance(variant, Interpolate) else (None, None)
    return Point(
        key=key, label=label, variant=variant.name, path=path, alpha=alpha, step=step, options=variant.content()
    )


def _outside_start(inputs: Inputs, candidate: Candidate, settings: Train) -> Outside | None:
    return inputs.starts.get((candidate.subject.model, getattr(settings, "start", "")))


def _key(inputs: Inputs, candidate: Candidate, settings: Train, seed: int | None) -> str:
    """Of the candidate's own run, or of the SFT run that it starts from."""
    base, data = inputs.bases[candidate.subject.model], inputs.training_set(candidate.subject.domain, settings)
    start = outside.digest if (outside := _outside_start(inputs, candidate, settings)) else None
    if candidate.sft_start and settings is candidate.train:
        start = _key(inputs, candidate, candidate.sft_start, seed)
    code, method = inputs.method_code[candidate.method_name], candidate.method_for(settings)
    return training_key(base.digest, base.chat, data, code, method, settings, _engine(inputs, base.name), seed, start)


def _job(inputs: Inputs, store: Store, candidate: Candidate, settings: Train) -> Job:
    base, data = inputs.bases[candidate.subject.model], inputs.training_set(candidate.subject.domain, settings)
    outside = _outside_start(inputs, candidate, settings)
    sft = (
        _job(inputs, store, candidate, candidate.sft_start)
        if candidate.sft_start and settings is candidate.train
        else None
    )
    return Job(
        key=_key(inputs, candidate, settings, candidate.subject.seed),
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
        start=outside.checkpoint if outside else sft,
    )
