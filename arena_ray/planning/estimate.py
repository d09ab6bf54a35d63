"""What a sweep would cost. It loads no weights, and goes on without data that is out of reach."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Candidate
from arena_ray.planning.checks import checked_candidates, count_trainable, suited
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.planning.planner import plan_arena, plan_trial
from arena_ray.planning.rates import Rates
from arena_ray.planning.reading import Reading, read_data
from arena_ray.planning.resolution import Resolution, require_resolvable_limits, resolutions
from arena_ray.store.files import Store
from arena_ray.tasks.hub import UnreachableError
from arena_ray.training import memory
from arena_ray.training.examples import length_limit
from arena_ray.training.settings import Grpo
from arena_ray.work.grade import Grading
from arena_ray.work.train import Training
from arena_ray.work.work import missing

GPU_BYTES = 79 * 2**30
CHARACTERS_A_TOKEN = 3.5
REPLY_SHARE = 0.5

ASSUMPTIONS = [
    f"a GPU has {GPU_BYTES >> 30} GiB",
    f"a token is {CHARACTERS_A_TOKEN} characters, and a reply takes {REPLY_SHARE:.0%} of its limit",
    "a token costs 4 FLOP a parameter to train an adapter, 6 to train every weight, and 2 to generate",
    "memory is the least that a step needs, with every layer recomputed",
    "disk counts checkpoints, at 4 bytes a trainable parameter, and generated text",
]


@dataclass(frozen=True, kw_only=True)
class Cost:
    """None where the data or the weights are out of reach."""

    points: float
    stored_points: float | None = None
    train_tokens: float | None = None
    generated_tokens: float | None = None
    disk_bytes: float | None = None
    gpu_hours: float | None = None
    gpu_hours_left: float | None = None
    """Of the work that the store lacks."""


@dataclass(frozen=True, kw_only=True)
class TrialCost(Cost):
    model: str
    domain: str
    algorithm: str
    seed: int
    method: str
    params: dict[str, Any]
    label: str
    trainable_params: int
    memory_per_gpu_bytes: int
    trained: bool | None = None
    steps: int | None = None


@dataclass(frozen=True)
class Estimate:
    sweep: str
    profile: str
    storage: str
    trials: list[TrialCost]
    totals: Cost
    data: list[Reading]
    resolution: list[Resolution]
    warnings: list[str]
    assumptions: list[str]


@dataclass(frozen=True)
class _Stored:
    trained: bool = False
    points: int = 0
    share_to_generate: float = 1.0


def estimate(finder: Finder, store: Store) -> Estimate:
    sweep, candidates, warnings = finder.config.sweep, checked_candidates(finder), list[str]()
    variants, sizes = grid.variants(sweep), _sizes(finder, candidates, warnings)
    stored = _stored(finder, store, [x for x in candidates if x.subject.domain in sizes], warnings)
    rates = {dtype: Rates.load(store, sweep, dtype) for dtype in sorted({x.train.dtype for x in candidates})}
    trials = []
    for candidate in candidates:
        applying = suited(variants, candidate.method)
        for name in {variant.name for variant in variants} - {variant.name for variant in applying}:
            warnings.append(f"{name} does not apply to {candidate.method_name}, and is left out")
        trial = _describe(finder, candidate, candidate.points(len(applying)))
        if sweep.resources.gpu and (needed := trial.memory_per_gpu_bytes) > GPU_BYTES:
            warnings.append(
                f"{trial.label} will not fit: it needs {needed >> 30} GiB on each GPU; use more workers and zero: 3"
            )
        if (size := sizes.get(candidate.subject.domain)) is not None:
            trial = _priced(finder, trial, candidate, size, rates[candidate.train.dtype], stored.get(id(candidate)))
        trials.append(trial)
    for model in dict.fromkeys(candidate.subject.model for candidate in candidates):
        if reason := finder.layout(model).unpackable:
            warnings.append(f"{model} runs padded, which is slower than packed and than is assumed here: {reason}")
    if any(candidate.train.is_quantised for candidate in candidates):
        warnings.append("an adapter that trains on the NF4 base is merged into the unquantised one, and scored there")
    if sweep.searches:
        warnings.append(
            f"a search runs {sweep.trials} trials; the totals are so many times the mean of the corners listed"
        )
    if sweep.repair is not False:
        warnings.append("each trial is repaired and scored once more, which is not counted here")
    if sweep.checkpoints:
        warnings.append(f"{len(sweep.checkpoints)} checkpoints from elsewhere are scored too, and are not counted here")
    readings: list[Reading] = []
    for domain, model in {subject.domain: subject.model for subject in reversed(grid.subjects(sweep))}.items():
        found, about_them = read_data(finder, candidates, domain, model)
        readings, warnings = found + readings, about_them + warnings
    totals = _total(trials, (sweep.trials or 0) / len(trials) if sweep.searches else 1)
    assumptions = [*dict.fromkeys(map(str, rates.values())), *ASSUMPTIONS]
    if sweep.eval.race:
        assumptions.append("every point answers every question; the race will stop most of them sooner")
    return Estimate(
        sweep.name,
        finder.config.profile,
        store.uri,
        trials,
        totals,
        readings,
        resolutions(finder, {reading.domain for reading in readings}),
        list(dict.fromkeys(warnings)),
        assumptions,
    )


def _total(trials: Sequence[TrialCost], scale: float) -> Cost:
    totals: dict[str, Any] = {}
    for field in fields(Cost):
        values = [getattr(trial, field.name) for trial in trials]
        totals[field.name] = None if None in values else scale * sum(values)
    return Cost(**totals)


def _sizes(finder: Finder, candidates: Sequence[Candidate], warnings: list[str]) -> dict[str, float]:
    """By each domain whose data can be had: the tokens that one point generates."""
    found = {}
    for domain, settings in {x.subject.domain: x.train for x in candidates}.items():
        try:
            finder.training_set(domain, settings)
            benchmarks = [benchmark for group in finder.benchmarks(domain).values() for benchmark in group]
        except UnreachableError as error:
            warnings.append(f"{domain}: tokens, hours and what is stored are unknown, as {error}")
        else:
            require_resolvable_limits(finder, domain)
            found[domain] = sum(
                len(x.questions) * x.samples * x.max_tokens * REPLY_SHARE for x in benchmarks if x.grader
            )
    return found


def _stored(finder: Finder, store: Store, candidates: Sequence[Candidate], warnings: list[str]) -> dict[int, _Stored]:
    """By the id of each candidate whose work can be named, which takes its base's weights."""
    if store.read_json("store.json") is None:
        return dict.fromkeys(map(id, candidates), _Stored())
    absent = [
        model for model in dict.fromkeys(x.subject.model for x in candidates) if not finder.source(model).has_weights()
    ]
    warnings += [f"the weights of {x} are not on this machine, so what is stored for it is unknown" for x in absent]
    inputs = read_inputs(finder, [x for x in candidates if x.subject.model not in absent], store, with_outside=False)
    places = {(x.subject.model, x.subject.domain) for x in inputs.candidates}
    arenas, found = {place: plan_arena(inputs, *place) for place in places}, {}
    for candidate in inputs.candidates:
        trial = plan_trial(inputs, store, arenas[candidate.subject.model, candidate.subject.domain], candidate)
        gradings = [piece for piece in trial.work if isinstance(piece, Grading)]
        if missing(store, (piece for piece in trial.work if isinstance(piece, Training))):
            found[id(candidate)] = _Stored()
            continue
        ungraded = [piece for piece in gradings if not piece.is_done(store)]
        points = sum(point.key not in {piece.model.key for piece in ungraded} for point in trial.points)
        generations = missing(store, (need for piece in ungraded for need in piece.needs))
        found[id(candidate)] = _Stored(True, points, len(generations) / len(gradings))
    return found


def _describe(finder: Finder, candidate: Candidate, points: int) -> TrialCost:
    resources, train, method = finder.config.sweep.resources, candidate.train, candidate.method
    layout = finder.layout(candidate.subject.model)
    count = count_trainable(method, layout)
    workers = resources.workers if isinstance(resources.workers, int) else resources.workers[1]
    tokens = max(train.micro_batch_tokens, length_limit(train) + getattr(train, "max_response_tokens", 0))
    needs = memory.footprint(layout, method, train, count, tokens, method.zero_stage(resources.zero), workers)
    needed = needs.least + memory.SLACK_BYTES if resources.gpu else needs.least - memory.LOGITS_BYTES
    if isinstance(train, Grpo) and resources.gpu:  # while it samples, the engine takes half of the GPU
        needed = max(needed, needs.state + GPU_BYTES // 2)
    return TrialCost(
        **candidate.subject.content(),
        method=candidate.method_name,
        params=candidate.params,
        label=candidate.label,
        trainable_params=count,
        points=points,
        memory_per_gpu_bytes=needed,
    )


def _priced(
    finder: Finder, trial: TrialCost, candidate: Candidate, point_tokens: float, rates: Rates, stored: _Stored | None
) -> TrialCost:
    train, data = candidate.train, finder.training_set(trial.domain, candidate.train)
    steps = train.total_steps(len(data.rows))
    rows, replies = steps * train.batch_size, trial.points * point_tokens
    sampled = rows * train.group_size * train.max_response_tokens * REPLY_SHARE if isinstance(train, Grpo) else 0
    trained = rows * data.mean_characters / CHARACTERS_A_TOKEN + sampled
    lessons = finder.sweep.lessons
    trained += steps * getattr(train, "anchor_rows", 0) * (lessons.prompt_tokens + lessons.reply_tokens)
    parameters = finder.layout(trial.model).parameters
    training = rates.hours_to_train(trained, parameters, candidate.method.flops_per_weight)
    training += rates.hours_to_generate(sampled, parameters)
    scoring = rates.hours_to_generate(replies, parameters)
    return replace(
        trial,
        steps=steps,
        train_tokens=round(trained),
        generated_tokens=round(sampled + replies),
        disk_bytes=round(4 * trial.trainable_params * (1 + len(train.eval_steps)) + replies * CHARACTERS_A_TOKEN),
        gpu_hours=training + scoring,
        gpu_hours_left=None if stored is None else training * (not stored.trained) + scoring * stored.share_to_generate,
        trained=None if stored is None else stored.trained,
        stored_points=None if stored is None else stored.points,
    )
