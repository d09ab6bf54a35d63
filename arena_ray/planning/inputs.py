"""A sweep's inputs: its models, data and checkpoints, found, read and digested. Planning opens no other file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.trainer_folder import saved_steps
from arena_ray.config import grid
from arena_ray.config.grid import Candidate
from arena_ray.config.loading import Config
from arena_ray.config.schema import CheckpointSettings
from arena_ray.errors import InputError
from arena_ray.methods import Method, code_of
from arena_ray.methods.adapter import ADAPTER_CONFIG
from arena_ray.models.chat import Chat
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.planning.checks import check_variants
from arena_ray.planning.finder import Finder
from arena_ray.planning.judges import find_judge
from arena_ray.planning.plan import Role
from arena_ray.planning.resolution import require_resolvable_limits
from arena_ray.planning.teachers import Material, anchor_material, task_prompts
from arena_ray.store import older
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.tasks.graders import JUDGE, Grader
from arena_ray.tasks.loading import first_questions
from arena_ray.tasks.task import Benchmark, DataSettings, TrainingSet
from arena_ray.training.settings import Repair, Sft, Train
from arena_ray.updates.variants import Variant
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.teach import Conversations
from arena_ray.work.train import examples_key

THINKING_TOKENS = 1024


@dataclass(frozen=True)
class Base:
    name: str
    source: Source
    layout: ModelLayout
    digest: str
    tied: bool
    chat: Chat


@dataclass(frozen=True)
class External:
    """A checkpoint from elsewhere."""

    entry: CheckpointSettings
    checkpoint: Checkpoint
    base: str
    digest: str
    tied: bool
    chat: Chat
    trainable_params: int
    vocabulary: int | None
    earlier: Mapping[int, "External"]
    """By step."""
    continued: Method | None = None
    """The method as a repair goes on with it, if the sweep has one."""


@dataclass(frozen=True)
class Inputs:
    config: Config
    candidates: tuple[Candidate, ...]
    """The grid's; for a search, the corners of its space, which between them name every input."""
    variants: tuple[Variant, ...]
    bases: Mapping[str, Base]
    benchmarks: Mapping[str, Mapping[Role, Sequence[Benchmark]]]
    """By domain."""
    training_sets: Mapping[tuple[str, str, str | None, int], TrainingSet]
    method_code: Mapping[str, object]
    starts: Mapping[tuple[str, str], External]
    """What GRPO goes on from, by base and path."""
    external: tuple[External, ...]
    repairs: tuple[tuple[Repair, dict[str, Any]], ...]
    materials: Mapping[tuple[str, str, str], Material]
    revisions: Mapping[str, str]
    earlier_text: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """By model: the keys of the anchor's text that the sweep was stored with, if that had no near rows."""
    row_limits: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """By model and domain: SFT's default `max_length` for a user's file."""

    def fitted(self, model: str, domain: str, settings: Train) -> Train:
        is_open = settings.algorithm == "sft" and "max_length" not in settings.model_fields_set
        limit = self.row_limits.get((model, domain)) if is_open else None
        return settings.model_copy(update={"max_length": limit}) if limit else settings

    def engine(self, model: str) -> EngineSpec:
        sweep, base = self.config.sweep, self.bases[model]
        return EngineSpec.of(sweep, base.source, base.tied, sweep.eval.max_length, base.layout.parameters)

    def base_model(self, model: str) -> PointModel:
        return PointModel.of(self.bases[model].digest, self.engine(model), self.bases[model].chat)

    def anchor_material(self, domain: str, data: DataSettings | None) -> Conversations:
        return self.materials[domain, "anchor", repr(data)].conversations

    def task_prompts(self, domain: str, prompts: DataSettings | None) -> Conversations:
        return self.materials[domain, "task", repr(prompts)].conversations

    def with_first_questions(self, limit: int) -> "Inputs":
        benchmarks = {
            domain: {role: [first_questions(x, limit) for x in group] for role, group in by_role.items()}
            for domain, by_role in self.benchmarks.items()
        }
        return replace(self, benchmarks=benchmarks)

    def training_set(self, domain: str, settings: Train) -> TrainingSet:
        return self.training_sets[_use(domain, settings)]


def _use(domain: str, settings: Train) -> tuple[str, str, str | None, int]:
    """A training set is read in one way for SFT, and in one for each reward."""
    return domain, settings.algorithm, settings.objective.reward, settings.objective.validation_rows


def read_inputs(finder: Finder, candidates: Sequence[Candidate], store: Store, downloads: bool = True) -> Inputs:
    """This digests the weights. Without `downloads`, a model whose weights are elsewhere gets a digest that names
    nothing stored, and such a checkpoint is left out.
    """
    sweep, subjects = finder.config.sweep, grid.subjects(finder.config.sweep)
    models = tuple(dict.fromkeys(subject.model for subject in subjects))
    entries = [x for x in finder.external() if downloads or finder.checkpoint(x, models)[0].has_weights()]
    external = tuple(_read_external(finder, entry, models) for entry in entries)
    for one in external:
        check_variants(grid.variants(sweep), one.checkpoint.method, finder.layout(one.base))
    domains = dict.fromkeys(subject.domain for subject in (subjects if external else (x.subject for x in candidates)))
    for domain in domains:
        require_resolvable_limits(finder, domain)
    training_sets, starts = {}, {}
    for candidate in candidates:
        model, domain = candidate.subject.model, candidate.subject.domain
        for settings in filter(None, (candidate.train, candidate.sft_start)):
            training_sets[_use(domain, settings)] = finder.training_set(domain, settings)
        if path := candidate.start_path:
            if (model, path) not in starts:
                starts[model, path] = _read_external(finder, CheckpointSettings(path=path, base=model), (model,))
            _require_same_method(starts[model, path], candidate)
    repairs = tuple(grid.repairs(sweep))
    if repairs:
        external = tuple(replace(one, continued=one.checkpoint.method_to_continue()) for one in external)
    names = dict.fromkeys([*(x.subject.model for x in candidates), *(one.base for one in external)])
    bases = {name: _read_base(finder, name, downloads, training_sets.values()) for name in names}
    inputs = Inputs(
        finder.config,
        tuple(candidates),
        tuple(grid.variants(sweep)),
        bases,
        {domain: _with_room_to_think(finder.benchmarks(domain), bases.values()) for domain in domains},
        training_sets,
        {name: code_of(name) for name in {candidate.method_name for candidate in candidates}},
        starts,
        external,
        repairs,
        _read_materials(finder, domains, candidates, [repair for repair, _ in repairs]),
        finder.revisions,
    )
    inputs = _with_judge(inputs, finder, store, downloads)
    own_files = {x: data for (x, use, *_), data in training_sets.items() if use == "sft" and data.is_users}
    limits = {(x, y): _row_limit(inputs.bases[x], data, store) for x in bases for y, data in own_files.items()}
    return replace(
        inputs, earlier_text=_earlier_text(inputs, store), row_limits={} if sweep.protocol == "release" else limits
    )


def _with_judge(inputs: Inputs, finder: Finder, store: Store, downloads: bool) -> Inputs:
    """In place of the bare grader `judge`."""

    @cache
    def judge() -> Grader:
        settings = finder.sweep.judge
        source = finder.source(settings.model) if settings and not settings.url else None
        return find_judge(settings, store, finder.sweep, source, downloads)

    def judged(task: Any) -> Any:
        return replace(task, grader=judge()) if task.grader and task.grader.name == JUDGE else task

    benchmarks = {
        domain: {role: list(map(judged, group)) for role, group in by_role.items()}
        for domain, by_role in inputs.benchmarks.items()
    }
    return replace(
        inputs, benchmarks=benchmarks, training_sets={use: judged(x) for use, x in inputs.training_sets.items()}
    )


def _row_limit(base: Base, data: TrainingSet, store: Store) -> int:
    """The model's context. An earlier default that dropped no row is the same, and its checkpoints are stored."""
    context = base.layout.context or older.ROW_LIMITS[-1]
    for limit in (context, *older.ROW_LIMITS):
        key = examples_key(data, base.chat, Sft.model_validate({"max_length": limit}))
        table = store.read_table(f"examples/{key}.parquet", ["spans"])
        if table is not None and (limit == context or len(table) == len(data.rows)):
            return limit
    return context


def _earlier_text(inputs: Inputs, store: Store) -> dict[str, tuple[str, str]]:
    """So that a stored sweep's anchored runs are not trained again, unless it asks for `lessons.near`."""
    sweep = inputs.config.sweep
    if "near" in sweep.lessons.model_fields_set:
        return {}
    uses = set((store.read_json(f"sweeps/{sweep.name}/sweep.json") or {}).get("uses", ()))
    found = {x: older.anchor_text(uses, inputs.base_model(x).key, sweep.lessons.model_dump()) for x in inputs.bases}
    return {model: keys for model, keys in found.items() if keys and store.has_table(f"lessons/{keys[0]}.parquet")}


def _read_materials(
    finder: Finder, domains: Iterable[str], candidates: Sequence[Candidate], repairs: Sequence[Repair]
) -> dict[tuple[str, str, str], Material]:
    """The base writes its own text for an anchor that has no data, and to measure a pilot's drift on."""
    anchors = *(candidate.anchor for candidate in candidates), *(repair.anchor for repair in repairs)
    data = {repr(anchor.data): anchor.data for anchor in anchors if anchor}
    prompts = {repr(repair.prompts): repair.prompts for repair in repairs}
    if any(x.is_automatic or (x.anchor and not x.anchor.data) for x in candidates):
        data["None"] = prompts["None"] = None
    found: dict[tuple[str, str, str], Material] = {}
    for domain in domains:
        found |= {(domain, "anchor", name): anchor_material(finder, domain, x) for name, x in data.items()}
        found |= {(domain, "task", name): task_prompts(finder, domain, x) for name, x in prompts.items()}
    return found


def _read_base(finder: Finder, name: str, downloads: bool, data: Iterable[TrainingSet]) -> Base:
    source = finder.source(name)
    if (
        source.folder(weights=False) / ADAPTER_CONFIG
    ).exists():  # transformers would apply it in training, and no engine would
        raise InputError(
            f"the model {name} holds an adapter: export it and name the export, or list it in `checkpoints`"
        )
    is_read = downloads or source.has_weights()
    digest, tied = (source.digest(), Weights.of_model(source.folder()).tied) if is_read else (key_of(name), False)
    chat = finder.chat(Chat(source, source))
    if chat.form.has_a_thinking_switch and "enable_thinking" not in chat.arguments and finder.sweep.protocol == "arena":
        chat = replace(chat, thinks=any(rows.teaches_thinking for rows in data))
    return Base(name, source, finder.layout(name), digest, tied, chat)


def _with_room_to_think(
    by_role: Mapping[Role, Sequence[Benchmark]], bases: Iterable[Base]
) -> dict[Role, Sequence[Benchmark]]:
    """A target's limit follows from its data, reasoning and all. The others' are for an answer alone."""
    room = THINKING_TOKENS if any(base.chat.thinks for base in bases) else 0
    return {
        role: [replace(x, max_tokens=x.max_tokens + room) if room and role != "target" else x for x in group]
        for role, group in by_role.items()
    }


def _read_external(
    finder: Finder, entry: CheckpointSettings, models: tuple[str, ...], is_earlier: bool = False
) -> External:
    checkpoint, base = finder.checkpoint(entry, models)
    checkpoint.verify(may_be_unchanged=is_earlier)
    count = checkpoint.manifest.get("trainable_params")
    count = count or checkpoint.method.count_in_checkpoint(checkpoint.source, finder.layout(base))
    digest, earlier = checkpoint.digest(), {}
    if entry.trajectory:
        if not (steps := saved_steps(finder.source(entry.path).folder(weights=False))):
            raise InputError(f"{entry.path} has no trajectory of earlier checkpoints: it holds no checkpoint-N folder")
        entries = {step: CheckpointSettings(path=str(path), base=base) for step, path in steps.items() if step}
        earlier = {
            step: x
            for step, one in entries.items()
            if (x := _read_external(finder, one, models, is_earlier=True)).digest != digest
        }
    chat, vocabulary = finder.chat(checkpoint.chat()), checkpoint.base_weights().vocabulary
    return External(entry, checkpoint, base, digest, checkpoint.is_tied(), chat, count, vocabulary, earlier)


def _require_same_method(start: External, candidate: Candidate) -> None:
    if start.checkpoint.method_name != candidate.method_name:
        raise InputError(
            f"grpo.start: {start.entry.path} is a {start.checkpoint.method_name} checkpoint, so "
            f"{candidate.method_name} cannot continue training it; export it and name the export as `model`"
        )
