"""From a cell of the grid to the `Run` that it stands for. This is the one place that puts an objective together."""

import math
from dataclasses import replace
from typing import Literal, cast

from arena_ray.config.cell import Cell
from arena_ray.config.schema import LessonSettings
from arena_ray.planning.inputs import External, Inputs
from arena_ray.store.files import Store
from arena_ray.tasks.task import DataSettings, TrainingSet
from arena_ray.training.examples import Examples
from arena_ray.training.run import Run
from arena_ray.training.settings import Repair, Train
from arena_ray.training.terms import PAGE_STEPS, Distillation, Imitation, PolicyGradient, Term
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Interpolate
from arena_ray.work.cost import REPLY_SHARE
from arena_ray.work.point_model import PointModel
from arena_ray.work.teach import Teaching
from arena_ray.work.train import KeyedCheckpoint, Training, count_trainable
from arena_ray.work.validate import Validation
from arena_ray.work.validate_rewards import RewardValidation
from arena_ray.work.write import Writing

DRIFT_CONVERSATIONS = 40
DRIFT_PAGE = -1
"""Drift is measured on a page of the base's text that no anchor trains on."""
REPAIR_RATE_SHARE = 1 / 4
BARE_REPLY_TOKENS = 8
EARLIER_SHARE = 1 / 2
"""The earlier tasks add so many rows between them for each row of a batch."""

Place = tuple[str, str]
"""A model and a domain."""


def run_of(inputs: Inputs, cell: Cell) -> Run:
    """Returns the run of a cell that has no `auto` setting."""
    model, domain = cell.place
    base = inputs.bases[model]
    data = inputs.training_set(domain, cell.train)
    settings = _with_row_limit(inputs, model, data, cell.train)
    start: Run | External | None = None
    if cell.sft_start:
        start = run_of(inputs, cell.first)
    elif cell.start_path:
        start = inputs.starts[model, cell.start_path]
    run = Run(
        base=base.start,
        base_digest=base.start_digest,
        start=start,
        method_name=cell.method_name,
        method_code=inputs.method_code[cell.method_name],
        method=cell.running_method,
        objective=(_task_term(inputs, cell.place, data, settings), *_anchor_terms(inputs, cell.place, settings)),
        settings=settings,
        seed=cell.subject.seed,
        label=cell.label,
        algorithm=settings.algorithm,
        chat=base.chat,
        engine_dtype=inputs.config.sweep.engine_dtype,
        trainable_params=count_trainable(cell.method, base.layout),
        instruction=data.instruction,
        held_out=Examples.of(data.held_out(), base.chat, settings) if data.validation else None,
    )
    return _as_stored(inputs, model, run)


def repair_of(
    inputs: Inputs, place: Place, start: Run | External, teacher: PointModel, settings: Repair, seed: int
) -> Run:
    """Returns the run that repairs a checkpoint. That checkpoint is both its start and its `teacher` on the task."""
    model, domain = place
    lessons = inputs.config.sweep.lessons
    longest = max(lessons.reply_tokens, *(target.max_tokens for target in inputs.benchmarks[domain]["target"]))
    prompts = inputs.task_prompts(domain, settings.prompts)
    replies = Teaching(teacher, lessons.model_copy(update={"reply_tokens": longest}), prompts.key, len(prompts.chats))
    if settings.lr in (None, "auto"):
        settings = settings.model_copy(update={"lr": REPAIR_RATE_SHARE * (start.rate or start.method.usual_rate)})
    on_the_task = Distillation(pages=(replies,), rows_a_step=settings.batch_size)
    run = Run(
        base=inputs.bases[model].source,
        base_digest=inputs.bases[model].digest,
        start=start,
        method_name=start.method_name,
        method_code=start.method_code,
        method=start.method.for_rl(),
        objective=(on_the_task, *_anchor_terms(inputs, place, settings, settings.prompts)),
        settings=settings,
        seed=seed,
        label=f"{start.label} repaired",
        algorithm=start.algorithm,
        chat=start.chat,
        engine_dtype=inputs.config.sweep.engine_dtype,
        trainable_params=start.trainable_params,
        instruction=start.instruction,
    )
    return _as_stored(inputs, model, run)


def validation_of(inputs: Inputs, store: Store, place: Place, pilot: Run) -> Validation:
    """Returns the work that trains a pilot and judges it."""
    base = inputs.bases[place[0]]
    training = Training(pilot, inputs.engine(base.name))
    tuned = KeyedCheckpoint.of(training, store), Interpolate()
    model = PointModel.of(base.digest, training.engine, base.chat, tuned)
    earlier = tuple(Validation(model, text) for text in _earlier_texts(inputs, place, "validation"))
    return replace(_validation(inputs, place, pilot, model), earlier=earlier)


def _earlier_texts(inputs: Inputs, place: Place, use: Literal["anchor", "validation"]) -> list[Teaching]:
    """Returns the work in which the earlier model answers prompts of each task that it has learnt."""
    model, domain = place
    lessons = inputs.config.sweep.lessons
    texts = []
    for stage, prompts in zip(inputs.stages, inputs.earlier_prompts(domain, use), strict=True):
        longest = max(lessons.reply_tokens, *(benchmark.max_tokens for benchmark in stage.benchmarks))
        settings = lessons.model_copy(update={"reply_tokens": longest})
        texts.append(Teaching(inputs.start_model(model), settings, prompts.key, len(prompts.chats)))
    return texts


def rewards_of_the_base(inputs: Inputs, cell: Cell) -> RewardValidation:
    """Returns the work that has the base answer the prompts of a GRPO cell, as that cell's run would sample them."""
    alone = replace(cell, sft_start=None, train=cell.train.model_copy(update={"start": None, "lr": 1.0, "steps": 1}))
    validation = _validation(inputs, cell.place, run_of(inputs, alone), inputs.start_model(cell.subject.model))
    return cast(RewardValidation, validation)


def _validation(inputs: Inputs, place: Place, pilot: Run, model: PointModel) -> Validation:
    text = _drift_text(inputs, place)
    if not pilot.settings.sample_tokens:
        return Validation(model, text, pilot.held_out)
    return RewardValidation(model, text, pilot.held_out or pilot.objective[0].examples, of_run=pilot)


def _drift_text(inputs: Inputs, place: Place) -> Writing:
    return replace(_own_text(inputs, place, DRIFT_PAGE, DRIFT_CONVERSATIONS, None), has_small_talk=False)


def _as_stored(inputs: Inputs, model: str, run: Run) -> Run:
    context = inputs.bases[model].layout.context
    return replace(run, stored_as=inputs.migration.stored_key(run.content(), run.settings.eval_steps, context))


def _with_row_limit(inputs: Inputs, model: str, data: TrainingSet, settings: Train) -> Train:
    """On a user's file, `max_length` is by default the model's context."""
    context = inputs.bases[model].layout.context
    is_open = "max_length" in type(settings).model_fields.keys() - settings.model_fields_set
    if is_open and context and data.is_users and inputs.config.sweep.protocol != "release":
        return settings.model_copy(update={"max_length": context})
    return settings


def _task_term(inputs: Inputs, place: Place, data: TrainingSet, settings: Train) -> Term:
    """Rows that were read with a grader are prompts to be rewarded. Any others have replies to imitate."""
    model, _ = place
    examples = Examples.of(data, inputs.bases[model].chat, settings)
    if data.grader is None:
        return Imitation(examples=examples, rows_a_step=settings.batch_size)
    engine = inputs.engine(model)
    return PolicyGradient(
        examples=examples,
        grader=data.grader,
        engine=(engine.kind, engine.dtype, *rounding_in(engine.dtype), *engine.keyed_options),
        reply_tokens=getattr(settings, "group_size", 1) * settings.sample_tokens * REPLY_SHARE,
        drift_text=_drift_text(inputs, place) if data.validation else None,
        rows_a_step=settings.batch_size,
    )


def _anchor_terms(inputs: Inputs, place: Place, settings: Train, prompts: DataSettings | None = None) -> list[Term]:
    """Returns the terms in which the base teaches, if the run has an anchor with any weight.

    With an instruction, half of the anchor is on the task's own prompts without it. In a sequence, the earlier model
    teaches on those, and on the prompts of each earlier task.
    """
    anchor = settings.anchor
    if anchor is None or not anchor.weight:
        return []
    model, domain = place
    lessons = inputs.config.sweep.lessons
    base = inputs.base_model(model)
    shares = 2 if inputs.config.sweep.instruction else 1
    rows = anchor.rows_beside(settings.batch_size)
    if anchor.data:
        rows = math.ceil(rows / shares)
        given = inputs.anchor_material(domain, anchor.data)
        pages = [Teaching(base, lessons, given.key, len(given.chats))]
    else:
        rows = math.ceil(rows * (1 + lessons.near) / shares)
        count, size = _page_count_and_size(lessons, rows)
        first = _own_text(inputs, place, 0, size, prompts)
        pages = [replace(first, page=page) for page in range(count)]
    term = Distillation(
        name="anchor",
        pages=tuple(pages),
        matches_teacher=anchor.kind == "kl",
        rows_a_step=rows,
        weight=anchor.weight / shares,
    )
    terms: list[Term] = [term]
    texts = _earlier_texts(inputs, place, "anchor")
    for number, text in enumerate(texts, 1):
        rows = math.ceil(EARLIER_SHARE * settings.batch_size / len(texts))
        terms.append(replace(term, name=f"stage_{number}", pages=(text,), rows_a_step=rows, weight=anchor.weight))
    if not inputs.config.sweep.instruction:
        return terms
    bare = inputs.bare_prompts(domain)
    short = lessons.model_copy(update={"reply_tokens": min(BARE_REPLY_TOKENS, lessons.reply_tokens)})
    on_bare_prompts = Teaching(inputs.start_model(model), short, bare.key, len(bare.chats))
    return [*terms, replace(term, name="bare", pages=(on_bare_prompts,))]


def _page_count_and_size(lessons: LessonSettings, rows_a_step: int) -> tuple[int, int]:
    most = 2 * lessons.count if lessons.near else lessons.count
    size = min(PAGE_STEPS * rows_a_step, most)
    return most // size, size


def _own_text(inputs: Inputs, place: Place, page: int, count: int, prompts: DataSettings | None) -> Writing:
    model, domain = place
    like = inputs.task_prompts(domain, prompts)
    avoided = inputs.anchor_material(domain, None)
    return Writing(inputs.base_model(model), inputs.config.sweep.lessons, like.key, count, page, avoided.key)
