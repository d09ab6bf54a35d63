"""`after`: finding the earlier model and its tasks, from a stored sweep or from an export."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.export import write_model
from arena_ray.checkpoints.task_file import TaskFile
from arena_ray.config.continuation import Continuation, EarlierStage, StageRecord
from arena_ray.config.loading import Config
from arena_ray.config.schema import After, ChatSettings
from arena_ray.errors import InputError
from arena_ray.models.chat import Chat
from arena_ray.models.source import Source
from arena_ray.planning.earlier import MOST_ROWS, stored_benchmark
from arena_ray.planning.plan import Plan, PlannedBenchmark
from arena_ray.scoring.lookup import find_point
from arena_ray.scoring.stages import earlier_stages, scores_of
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders.kinds import AGREEMENT
from arena_ray.tasks.loading import Task
from arena_ray.tasks.task import Caps, DataSettings
from arena_ray.updates.variants import Interpolate, Variant
from arena_ray.work.shard import required_questions
from arena_ray.work.teach import Conversations

NEEDS_DATA = "give the file of its task with --after-data, so that the task can be kept and measured"


@dataclass(frozen=True)
class _Earlier:
    """The model to go on from."""

    key: str
    checkpoint: Checkpoint
    variant: Variant
    chat: Chat
    dtype: str
    base: str
    """The original base, which forgetting is measured from."""
    stages: Sequence[EarlierStage]


def continued(config: Config, store: Store, writes: bool) -> Config:
    """Returns a sweep that has `after` with its continuation. With `writes`, the earlier model is put in the store."""
    sweep, after = config.sweep, config.sweep.after
    if after is None:
        return config
    _require_one_sequence(config)
    is_a_sweep = after.model.partition(":")[0] in store.names("sweeps")
    if not is_a_sweep and (resumed := _as_it_was_stored(config, store, after)):
        return resumed
    earlier = _of_a_sweep(config, store, after) if is_a_sweep else _of_an_export(config, after)
    data_dir = config.locations.data_dir
    if config.names_its_model and _found(config, sweep.model) != Source.find(earlier.base, data_dir):
        raise InputError(f"{after.model} was tuned from {earlier.base}, and `model` is {sweep.model}: leave that out")
    if earlier.checkpoint.base_weights().vocabulary:
        raise InputError(f"{after.model} cannot be continued, because it changed the vocabulary")
    stored = f"models/{earlier.key}"
    if writes and not store.has_folder(stored):
        store.create()
        with store.new_folder(stored) as folder:
            write_model(earlier.checkpoint, earlier.variant, earlier.chat, earlier.dtype, folder)
    source = Source(store.address(stored)) if store.has_folder(stored) else None
    inherited = {name: value for name, value in earlier.chat.settings().items() if name in ChatSettings.model_fields}
    chat = ChatSettings(**inherited | sweep.chat.model_dump(exclude_unset=True))
    settled = sweep.model_copy(update={"model": earlier.base, "chat": chat})
    continuation = Continuation(stored, source, tuple(earlier.stages), earlier.dtype)
    return replace(config, sweep=settled, continuation=continuation)


def _as_it_was_stored(config: Config, store: Store, after: After) -> Config | None:
    """Once `clean` has deleted the earlier sweep, this sweep's own plan still has that model and its tasks."""
    plan = Plan.load(store, config.sweep.name)
    if plan is None or plan.config.get("after") != after.model_dump(mode="json"):
        return None
    arena = plan.arenas[0]
    is_an_export = "/" in after.model.partition(":")[0] or config.locations.find(after.model)
    if is_an_export or not (arena.start and store.has_folder(arena.start)):
        return None
    stages = tuple(_restored(store, record, arena.of_role("earlier")) for record in arena.stages)
    chat = ChatSettings(**plan.config["chat"] | config.sweep.chat.model_dump(exclude_unset=True))
    settled = config.sweep.model_copy(update={"model": arena.model, "chat": chat})
    continuation = Continuation(arena.start, Source(store.address(arena.start)), stages, plan.engine_dtype)
    return replace(config, sweep=settled, continuation=continuation)


def _require_one_sequence(config: Config) -> None:
    sweep = config.sweep
    if not (sweep.data and sweep.methods):
        raise InputError("`after` needs `data` to train on")
    for name in ("checkpoints", "repair"):
        if getattr(sweep, name):
            raise InputError(f"`after` cannot be used with `{name}`")
    if isinstance(sweep.model, list) or sweep.grpo.get("start") not in (None, "auto", "sft"):
        raise InputError("`after` gives the model that every run starts from: leave out `model` and `grpo.start`")


def _found(config: Config, model: str) -> Source:
    return Source.find(str(config.locations.find(model) or model), config.locations.data_dir)


def _of_a_sweep(config: Config, store: Store, after: After) -> _Earlier:
    if after.model.partition(":")[0] == config.sweep.name:
        raise InputError(
            f"this sweep is also called {config.sweep.name}, and would replace that one: set another `name`"
        )
    scored = find_point(store, after.model).checkpoint()
    checkpoint, variant, chat = scored.model(store, data_dir=config.locations.data_dir)
    arena = scored.results.arena
    base = arena.model if arena.start else checkpoint.base.name
    stages = [_restored(store, record, arena.of_role("earlier")) for record in earlier_stages(scored.results)]
    scores = scores_of(scored.results, scored.row)
    number = len(stages) + 1
    if after.data:
        stages += _of_files(config, after.data, TaskFile(instruction=scored.plan.config.get("instruction")), number)
    elif arena.rows is None:
        raise InputError(f"the sweep {scored.plan.name} has not kept its training rows: {NEEDS_DATA}")
    else:
        names = {target.name: _name_in_a_sequence(target.name, number) for target in arena.of_role("target")}
        scores = {names.get(name, name): score for name, score in scores.items()}
        record = StageRecord(name=scored.plan.name, benchmarks=list(names.values()), rows=arena.rows, scores=scores)
        targets = [target.model_copy(update={"name": names[target.name]}) for target in arena.of_role("target")]
        stages.append(_restored(store, record, targets))
    dtype = scored.plan.engine_dtype
    key = key_of("merged", scored.row.point, scored.results.scorer.digest(scored.row.point), dtype)
    return _Earlier(key, checkpoint, variant, chat, dtype, base, stages)


def _name_in_a_sequence(benchmark: str, number: int) -> str:
    return f"stage_{number}_{benchmark}"


def _restored(store: Store, record: StageRecord, benchmarks: Sequence[PlannedBenchmark]) -> EarlierStage:
    own = tuple(stored_benchmark(store, x) for x in benchmarks if x.name in record.benchmarks)
    return EarlierStage(record, own, tuple(row.messages for row in required_questions(store, record.rows)))


def _of_an_export(config: Config, after: After) -> _Earlier:
    """A whole model does not say what it was tuned from, unless it is an export of ours."""
    data_dir = config.locations.data_dir
    try:
        source = _found(config, after.model)
    except InputError as error:
        raise InputError(f"after: there is no sweep called {after.model}, and {error}") from error
    task = TaskFile.read(source.folder(weights=False))
    if not after.data:
        raise InputError(f"{after.model} holds no rows: {NEEDS_DATA}")
    base = _found(config, config.sweep.model).name if config.names_its_model else task.base
    try:
        checkpoint = Checkpoint.open(source.name, base, data_dir)
    except InputError as error:
        raise InputError(str(error).replace("--base", "--model")) from error
    checkpoint.verify()
    dtype = config.sweep.engine_dtype
    key = key_of("merged", checkpoint.digest(), checkpoint.base.digest(), dtype)
    stages = list(_of_files(config, after.data, task, first=1))
    return _Earlier(key, checkpoint, Interpolate(), checkpoint.chat(), dtype, checkpoint.base.name, stages)


def _of_files(config: Config, files: Sequence[DataSettings], last: TaskFile, first: int) -> Iterator[EarlierStage]:
    """The last file is read as its export records. A file with no answers is scored by agreement with that export."""
    for number, settings in enumerate(files, first):
        known = last if settings is files[-1] else TaskFile()
        defaults: dict[str, Any] = {"holdout": "auto", **known.reading.model_dump(exclude_defaults=True)}
        settings = DataSettings(**defaults | settings.model_dump(exclude_unset=True))

        def read(settings: DataSettings, known: TaskFile = known) -> Task:
            return Task(settings, config.locations, guesses=True, instruction=known.instruction)

        task = read(settings.model_copy(update={"grader": AGREEMENT}))
        caps = Caps(max_tokens=known.max_tokens, is_target=True)
        if settings.grader or any(row.taught for row in task.conversations()):
            task = read(settings)
            caps = Caps(is_target=True)
        benchmark = task.benchmark(caps)
        benchmark = replace(benchmark, name=_name_in_a_sequence(benchmark.name, number))
        rows = Conversations(tuple(row.messages for row in task.conversations()[:MOST_ROWS]))
        yield EarlierStage(
            StageRecord(name=task.name, benchmarks=[benchmark.name], rows=rows.key), (benchmark,), rows.chats
        )
