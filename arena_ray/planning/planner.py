"""From inputs to a plan. Nothing here reads or writes a file: the store only lends its address."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from arena_ray.config.grid import Candidate, describe
from arena_ray.errors import InputError
from arena_ray.models.chat import Chat
from arena_ray.planning.checks import suited
from arena_ray.planning.inputs import External, Inputs
from arena_ray.planning.plan import ROLES, Arena, Plan, PlannedBenchmark, PlannedCheckpoint, Point, Trial
from arena_ray.planning.trainings import RunPlanner, Tuned
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Interpolate, Variant
from arena_ray.versions import versions
from arena_ray.work.constants import ConstantGrading, constant_key, constant_replies
from arena_ray.work.decompose import Decomposition
from arena_ray.work.engines import EngineSpec
from arena_ray.work.grade import Grading
from arena_ray.work.point_model import PointModel
from arena_ray.work.probability import LISTING_GRADERS, AnswerProbability
from arena_ray.work.probe import ProbeSet, Probing, probe_prompts, probed_modules
from arena_ray.work.shard import Shard, shards_of
from arena_ray.work.train import KeyedCheckpoint, count_trainable
from arena_ray.work.work import Work


def make_plan(inputs: Inputs, store: Store, candidates: Sequence[Candidate] | None = None) -> Plan:
    """Of the checkpoints from elsewhere, and of these candidates or else all. None may have an `auto` setting."""
    sweep = inputs.config.sweep
    places = [(candidate.subject.model, candidate.subject.domain) for candidate in inputs.candidates]
    places += [(external.base, domain) for external in inputs.external for domain in inputs.benchmarks]
    arenas = {place: plan_arena(inputs, *place) for place in dict.fromkeys(places)}
    trials: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for candidate in inputs.candidates if candidates is None else candidates:
        place = candidate.subject.model, candidate.subject.domain
        trials[place] += plan_trials(inputs, store, arenas[place], candidate)
    for external in inputs.external:
        tuned = Tuned.of_external(inputs, external)
        for place in ((external.base, domain) for domain in inputs.benchmarks):
            trial = _plan_external(inputs, arenas[place], external, tuned)
            trials[place] += [trial, *_plan_repairs(inputs, store, arenas[place], trial, tuned)]
    return Plan(
        name=sweep.name,
        profile=inputs.config.profile,
        config=sweep.content(),
        versions=versions(),
        revisions=dict(inputs.revisions),
        arenas=[arena.with_trials(trials[place]) for place, arena in arenas.items()],
        rounding=list(rounding_in(sweep.engine_dtype)),
        published=sweep.published,
        command=list(inputs.config.command),
        uses=[key for keys in inputs.earlier_text.values() for key in keys],
    )


def plan_arena(inputs: Inputs, model: str, domain: str) -> Arena:
    settings, analysis = inputs.config.sweep.eval, inputs.config.sweep.analysis
    base, by_role = inputs.bases[model], inputs.benchmarks[domain]
    base_model = inputs.base_model(model)
    benchmarks, work = [], []
    with_roles = [(role, benchmark) for role, group in by_role.items() for benchmark in group]
    for role, benchmark in with_roles:
        shards = [shard for shard, _ in shards_of(benchmark, settings, base.chat)]
        work += _scoring(base_model, base_model, shards, settings.probabilities)
        constants = constant_replies(benchmark) if role in ("general", "behaviour") else []
        work += [ConstantGrading(reply, shard, base_model.key) for reply in constants for shard in shards]
        tasks = {task: number for number, task in enumerate(sorted({x.stratum for x in benchmark.questions}))}
        benchmarks.append(
            PlannedBenchmark(
                name=benchmark.name,
                role=role,
                grader=benchmark.grader.name,
                synthetic=benchmark.synthetic,
                samples=benchmark.samples,
                weights=list(benchmark.weights),
                shards=[shard.key for shard in shards],
                max_drop=benchmark.max_drop,
                strata=[tasks[x.stratum] for x in benchmark.questions] if len(tasks) > 1 else None,
                groups=benchmark.groups,
                constants=list(map(constant_key, constants)),
                template=benchmark.template,
                greedy_tokens=benchmark.max_tokens if benchmark.is_a_greedy_chat else None,
            )
        )
    for name, count in Counter(benchmark.name for benchmark in benchmarks).items():
        if count > 1:
            raise InputError(f"two benchmarks are called '{name}': give one another `name`")
    modules, probes = base.layout.select(analysis.layers, analysis.modules), None
    if settings.probe_prompts:
        prompts = {str(role): probe_prompts(by_role[role], settings.probe_prompts) for role in ROLES if by_role[role]}
        probes = ProbeSet(
            prompts, settings.probe_tokens, probed_modules(base.layout, analysis.layers, analysis.modules)
        )
    warnings = [benchmark.size_warning for _, benchmark in with_roles]
    if unused := sorted(set(inputs.config.sweep.revisions) - set(inputs.revisions)):
        warnings.append(f"`revisions` pins {', '.join(unused)}, and nothing of that id was read from the Hub.")
    return Arena(
        key=key_of(model, domain),
        model=model,
        domain=domain,
        benchmarks=benchmarks,
        base=Point(key=base_model.key, label="base", variant="base", alpha=0.0),
        probe=probes.key if probes else None,
        modules=modules if analysis.spectra else [],
        warning=" ".join(filter(None, warnings)) or None,
        work=tuple(work),
        probes=probes,
    )


def _scoring(model: PointModel, base: PointModel, shards: Sequence[Shard], with_probabilities: bool) -> list[Work[Any]]:
    listed = [shard for shard in shards if with_probabilities and shard.grader.name in LISTING_GRADERS]
    return [*(Grading(model, shard, base) for shard in shards), *(AnswerProbability(model, shard) for shard in listed)]


def plan_trials(inputs: Inputs, store: Store, arena: Arena, candidate: Candidate) -> list[Trial]:
    """The candidate's own, and its repairs."""
    base, runs = inputs.bases[arena.model], RunPlanner(inputs, store, arena.model, arena.domain)
    training = runs.training(candidate)
    steps = [None, *sorted(set(candidate.train.eval_steps))]
    checkpoints = {step: KeyedCheckpoint.of_step(training, step) for step in steps}
    key = key_of(arena.key, training.job.key)
    variants = suited(candidate.variants or inputs.variants, candidate.method)
    points, work = _points(inputs, arena, checkpoints, variants, training.engine, base.chat)
    trial = Trial(
        key=key,
        experiment=runs.key(candidate, seed=None),
        label=candidate.label,
        algorithm=candidate.train.algorithm,
        method=candidate.method_name,
        params=candidate.params,
        seed=candidate.subject.seed,
        trainable_params=count_trainable(candidate.method, base.layout),
        checkpoints=[PlannedCheckpoint(key=x.key, step=step, stored=x.stored) for step, x in checkpoints.items()],
        points=points,
        chat=base.chat.settings(),
        anchor=candidate.anchor.kind if candidate.anchor else "none",
        unanchored=runs.key(candidate.unanchored(), seed=None) if candidate.anchor else None,
        work=(training, *work),
    )
    return [trial, *_plan_repairs(inputs, store, arena, trial, Tuned.of_training(training))]


def _plan_repairs(inputs: Inputs, store: Store, arena: Arena, trial: Trial, tuned: Tuned) -> Iterator[Trial]:
    """Each has one point, the repaired model. The rewound points of `trial` are its rivals."""
    for settings, params in inputs.repairs:
        training = RunPlanner(inputs, store, arena.model, arena.domain).repair(tuned, settings, trial.seed or 0)
        keyed, key = KeyedCheckpoint.of_step(training, None), key_of(arena.key, training.job.key)
        whole = suited([Interpolate()], tuned.method)
        points, work = _points(inputs, arena, {None: keyed}, whole, tuned.engine, tuned.chat)
        yield trial.model_copy(
            update={
                "key": key,
                "experiment": key_of(trial.experiment, settings.model_dump(mode="json", exclude={*settings.MECHANICS})),
                "label": describe(f"{trial.label} repaired", params),
                "params": trial.params | {f"repair_{name}": value for name, value in params.items()},
                "checkpoints": [PlannedCheckpoint(key=keyed.key, stored=keyed.stored)],
                "points": points,
                "anchor": "repair",
                "unanchored": trial.experiment,
                "work": (training, *work),
            }
        )


def _plan_external(inputs: Inputs, arena: Arena, external: External, tuned: Tuned) -> Trial:
    entry, checkpoint = external.entry, external.checkpoint
    keyed, variants = tuned.keyed, suited(inputs.variants, checkpoint.method)
    key = key_of(arena.key, keyed.key)
    earlier = {step: Tuned.of_external(inputs, one).keyed for step, one in external.earlier.items()}
    checkpoints: dict[int | None, KeyedCheckpoint] = {None: keyed, **earlier}  # type: ignore[dict-item]
    points, work = _points(inputs, arena, checkpoints, variants, tuned.engine, tuned.chat)
    return Trial(
        key=key,
        experiment=keyed.key,
        label=entry.name or describe(checkpoint.method_name, {"from": entry.path}),
        algorithm=entry.algorithm or tuned.algorithm,
        method=checkpoint.method_name,
        params=dict(sorted(checkpoint.settings.items())),
        seed=checkpoint.manifest.get("seed"),
        trainable_params=external.trainable_params,
        checkpoints=[
            PlannedCheckpoint(key=x.key, step=step, location=x.checkpoint.source.name)
            for step, x in checkpoints.items()
        ],
        points=points,
        base=arena.model,
        chat=tuned.chat.settings(),
        anchor=checkpoint.anchor,
        work=tuple(work),
    )


def _points(
    inputs: Inputs,
    arena: Arena,
    checkpoints: Mapping[int | None, KeyedCheckpoint],
    variants: Sequence[Variant],
    engine: EngineSpec,
    chat: Chat,
) -> tuple[list[Point], list[Work[Any]]]:
    """A trial's points, and all the work that follows from its checkpoints."""
    digest, shards = inputs.bases[arena.model].digest, [x.shard for x in arena.work if isinstance(x, Grading)]
    points, work = [], list[Work[Any]]()
    for step, keyed in checkpoints.items():
        for variant in suited([Interpolate()], keyed.checkpoint.method) if step else variants:
            model = PointModel.of(digest, engine, chat, (keyed, variant))
            points.append(_point(model.key, variant, step))
            work += _scoring(model, inputs.base_model(arena.model), shards, inputs.config.sweep.eval.probabilities)
            work += [Probing(model, arena.probes)] if arena.probes else []
        work += [Decomposition(keyed, digest, module) for module in arena.modules]
    return points, work


def _point(key: str, variant: Variant, step: int | None) -> Point:
    label = f"step={step}" if step else variant.label
    path, alpha = (variant.path, variant.alpha) if isinstance(variant, Interpolate) else (None, None)
    return Point(
        key=key, label=label, variant=variant.name, path=path, alpha=alpha, step=step, options=variant.content()
    )
