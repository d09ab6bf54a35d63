"""From inputs to a plan. Nothing here reads or writes a file: the store only lends its address."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from arena_ray.config.cell import Cell, describe
from arena_ray.errors import InputError
from arena_ray.models.chat import Chat
from arena_ray.planning.checks import suited
from arena_ray.planning.inputs import External, Inputs
from arena_ray.planning.plan import ROLES, Arena, Plan, PlannedBenchmark, PlannedCheckpoint, Point, Trial
from arena_ray.planning.rivals import EARLIER_MODEL, likely_constants, rivals_on, taught_labels
from arena_ray.planning.runs import repair_of, run_of
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.run import Run
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Interpolate, Variant
from arena_ray.versions import versions
from arena_ray.work.constants import ConstantGrading, constant_key, constant_replies
from arena_ray.work.decompose import Decomposition
from arena_ray.work.engines import EngineSpec
from arena_ray.work.grade import Grading
from arena_ray.work.point_model import PointModel
from arena_ray.work.probability import AnswerProbability
from arena_ray.work.probe import ProbeSet, Probing, probe_prompts, probed_modules
from arena_ray.work.rivals import RivalGrading
from arena_ray.work.shard import Shard, shards_of
from arena_ray.work.teach import Conversations
from arena_ray.work.train import KeyedCheckpoint, Training
from arena_ray.work.work import Work


def make_plan(inputs: Inputs, store: Store, cells: Sequence[Cell] | None = None) -> Plan:
    """Plans the checkpoints from elsewhere, and these cells or else all. None may have an `auto` setting."""
    sweep = inputs.config.sweep
    places = [cell.place for cell in inputs.cells]
    places += [(external.base, domain) for external in inputs.external for domain in inputs.benchmarks]
    arenas = {place: plan_arena(inputs, *place) for place in dict.fromkeys(places)}
    trials: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for cell in inputs.cells if cells is None else cells:
        trials[cell.place] += plan_trials(inputs, store, arenas[cell.place], cell)
    for external in inputs.external:
        for domain in inputs.benchmarks:
            trials[external.base, domain] += _plan_external(inputs, store, arenas[external.base, domain], external)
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
    )


def plan_arena(inputs: Inputs, model: str, domain: str) -> Arena:
    settings, analysis = inputs.config.sweep.eval, inputs.config.sweep.analysis
    base, by_role = inputs.bases[model], inputs.benchmarks[domain]
    base_model = inputs.base_model(model)
    graders = inputs.config.sweep.resources.graders
    benchmarks, work = [], []
    with_roles = [(role, benchmark) for role, group in by_role.items() for benchmark in group]
    for role, benchmark in with_roles:
        shards = [shard for shard, _ in shards_of(benchmark, settings, base.chat)]
        reference = inputs.start_model(model) if role == "earlier" else base_model
        work += _scoring(inputs, reference, reference, shards)
        taught = inputs.exchanges[domain] if role == "target" else Conversations(())
        constants = []
        if role not in ("shown", "earlier"):
            constants = constant_replies(benchmark, likely_constants(taught))
        work += [ConstantGrading(reply, shard, base_model.key, graders) for reply in constants for shard in shards]
        rivals = rivals_on(benchmark, shards, taught, base_model, inputs.few_shot, graders) if settings.rivals else {}
        for replies in rivals.values():
            work += [RivalGrading(base_model, x.shard, base_model, graders, rival=x) for x in replies]
        rival_keys = {name: replies[0].key for name, replies in rivals.items()}
        if role == "target" and inputs.config.continuation:
            earlier_model = inputs.start_model(model)
            work += _scoring(inputs, earlier_model, base_model, shards)
            rival_keys[EARLIER_MODEL] = earlier_model.key
        tasks = {task: number for number, task in enumerate(sorted({x.stratum for x in benchmark.questions}))}
        environment = benchmark.grader.environment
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
                rivals=rival_keys,
                measure=benchmark.measure,
                reading=dict(benchmark.reading),
                labels=taught_labels(benchmark.grader, taught),
                template=benchmark.template,
                greedy_tokens=benchmark.max_tokens if benchmark.is_a_greedy_chat else None,
                max_tokens=benchmark.max_tokens,
                temperature=benchmark.temperature,
                bare_for_base=benchmark.bare_for_base,
                is_taught=benchmark.is_taught,
                file_layout=benchmark.grader.file_layout,
                episode_limits=(environment.max_turns, environment.tool_seconds) if environment else None,
            )
        )
    for name, count in Counter(benchmark.name for benchmark in benchmarks).items():
        if count > 1:
            raise InputError(f"two benchmarks are called '{name}': give one another `name`")
    modules = base.layout.select(analysis.layers, analysis.modules)
    probes = None
    if settings.probe_prompts:
        prompts = {str(role): probe_prompts(by_role[role], settings.probe_prompts) for role in ROLES if by_role[role]}
        probes = ProbeSet(
            prompts, settings.probe_tokens, probed_modules(base.layout, analysis.layers, analysis.modules)
        )
    warnings = [benchmark.size_warning for _, benchmark in with_roles]
    if unused := sorted(set(inputs.config.sweep.revisions) - set(inputs.revisions)):
        warnings.append(f"`revisions` pins {', '.join(unused)}, and nothing of that id was read from the Hub.")
    continuation = inputs.config.continuation
    return Arena(
        key=key_of(model, domain),
        model=model,
        domain=domain,
        benchmarks=benchmarks,
        base=Point(key=base_model.key, label="base", variant="base", alpha=0.0),
        probe=probes.key if probes else None,
        modules=modules if analysis.spectra else [],
        warning=" ".join(filter(None, warnings)) or None,
        rows=inputs.kept_rows[domain].key if domain in inputs.kept_rows else None,
        stages=[stage.record for stage in inputs.stages],
        start=continuation.stored if continuation else None,
        start_point=inputs.start_model(model).key if continuation else None,
        work=tuple(work),
        probes=probes,
    )


def _scoring(inputs: Inputs, model: PointModel, base: PointModel, shards: Sequence[Shard]) -> list[Work[Any]]:
    sweep = inputs.config.sweep
    work: list[Work[Any]] = [Grading(model, shard, base, sweep.resources.graders) for shard in shards]
    if sweep.eval.probabilities:
        work += [AnswerProbability(model, shard) for shard in shards if shard.grader.kind.can_list_answers]
    return work


def plan_trials(inputs: Inputs, store: Store, arena: Arena, cell: Cell) -> list[Trial]:
    """Returns the cell's own trial, and those of its repairs."""
    run = run_of(inputs, cell)
    training = Training(run, inputs.engine(arena.model))
    steps = [None, *sorted(set(run.settings.eval_steps))]
    checkpoints = {step: KeyedCheckpoint.of(training, store, step) for step in steps}
    variants = suited(cell.variants or inputs.variants, cell.method)
    points, work = _points(inputs, arena, checkpoints, variants, training.engine, run.chat)
    trial = Trial(
        key=key_of(arena.key, run.key),
        experiment=run.experiment,
        label=cell.label,
        algorithm=run.algorithm,
        method=cell.method_name,
        params=cell.params,
        seed=run.seed,
        trainable_params=run.trainable_params,
        checkpoints=[PlannedCheckpoint(key=x.key, step=step, stored=x.stored) for step, x in checkpoints.items()],
        points=points,
        chat=run.chat.settings(),
        anchor=cell.anchor.kind if cell.anchor else "none",
        unanchored=run_of(inputs, cell.without_anchor()).experiment if cell.anchor else None,
        work=(training, *work),
    )
    return [trial, *_plan_repairs(inputs, store, arena, trial, run, checkpoints[None], training.engine)]


def _plan_external(inputs: Inputs, store: Store, arena: Arena, external: External) -> list[Trial]:
    """Returns the trial of a checkpoint from elsewhere, and those of its repairs."""
    checkpoint = external.checkpoint
    keyed = inputs.keyed(external)
    engine = replace(inputs.engine(external.base), tied=external.tied, vocabulary=external.vocabulary)
    checkpoints: dict[int | None, KeyedCheckpoint] = {None: keyed}
    checkpoints.update((step, inputs.keyed(earlier)) for step, earlier in external.earlier.items())
    variants = suited(inputs.variants, checkpoint.method)
    points, work = _points(inputs, arena, checkpoints, variants, engine, external.chat)
    trial = Trial(
        key=key_of(arena.key, keyed.key),
        experiment=keyed.key,
        label=external.label,
        algorithm=external.entry.algorithm or external.algorithm,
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
        chat=external.chat.settings(),
        anchor=checkpoint.anchor,
        work=tuple(work),
    )
    return [trial, *_plan_repairs(inputs, store, arena, trial, external, keyed, engine)]


def _plan_repairs(
    inputs: Inputs,
    store: Store,
    arena: Arena,
    trial: Trial,
    start: Run | External,
    tuned: KeyedCheckpoint,
    engine: EngineSpec,
) -> Iterator[Trial]:
    """Each has one point, the repaired model. The rewound points of `trial` are its rivals."""
    for settings, params in inputs.repairs:
        teacher = PointModel.of(inputs.bases[arena.model].digest, engine, start.chat, (tuned, Interpolate()))
        run = repair_of(inputs, (arena.model, arena.domain), start, teacher, settings, trial.seed or 0)
        training = Training(run, engine)
        keyed = KeyedCheckpoint.of(training, store)
        points, work = _points(inputs, arena, {None: keyed}, suited([Interpolate()], run.method), engine, run.chat)
        yield trial.model_copy(
            update={
                "key": key_of(arena.key, run.key),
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


def _points(
    inputs: Inputs,
    arena: Arena,
    checkpoints: Mapping[int | None, KeyedCheckpoint],
    variants: Sequence[Variant],
    engine: EngineSpec,
    chat: Chat,
) -> tuple[list[Point], list[Work[Any]]]:
    """A trial's points, and all the work that follows from its checkpoints."""
    base = inputs.bases[arena.model]
    gradings = {(x.shard.key, x.base.key): x for x in arena.work if type(x) is Grading}.values()
    points = []
    work: list[Work[Any]] = []
    for step, keyed in checkpoints.items():
        for variant in suited([Interpolate()], keyed.checkpoint.method) if step else variants:
            model = PointModel.of(base.digest, engine, chat, (keyed, variant))
            points.append(_point(model.key, variant, step))
            work += [piece for x in gradings for piece in _scoring(inputs, model, x.base, [x.shard])]
            if arena.probes:
                work.append(Probing(model, arena.probes))
        work += [Decomposition(keyed, base.start_digest, module) for module in arena.modules]
    return points, work


def _point(key: str, variant: Variant, step: int | None) -> Point:
    label = f"step={step}" if step else variant.label
    path, alpha = (variant.path, variant.alpha) if isinstance(variant, Interpolate) else (None, None)
    return Point(
        key=key, label=label, variant=variant.name, path=path, alpha=alpha, step=step, options=variant.content()
    )
