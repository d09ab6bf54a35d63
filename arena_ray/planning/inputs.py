"""A sweep's inputs: its models, data and checkpoints, found, read and digested. Planning opens no other file."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.trainer_folder import saved_steps
from arena_ray.config import grid
from arena_ray.config.cell import Cell, describe
from arena_ray.config.continuation import EarlierStage
from arena_ray.config.loading import Config
from arena_ray.config.schema import CheckpointSettings
from arena_ray.errors import InputError
from arena_ray.methods import Full, Method, code_of
from arena_ray.methods.adapter import ADAPTER_CONFIG
from arena_ray.models.chat import Chat
from arena_ray.models.instruction import Instruction
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.planning.checks import check_variants
from arena_ray.planning.earlier import anchoring_prompts, rows_to_keep, validation_prompts
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import Load
from arena_ray.planning.judges import find_judge
from arena_ray.planning.plan import Role
from arena_ray.planning.resolution import require_resolvable_limits
from arena_ray.planning.rivals import training_exchanges
from arena_ray.planning.teachers import Material, anchor_material, bare_prompts, task_prompts
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.store.migration import Migration
from arena_ray.tasks.graders import Grader
from arena_ray.tasks.ordering import first_questions, middle_questions
from arena_ray.tasks.task import Benchmark, DataSettings, TrainingSet
from arena_ray.training.settings import Repair, Train, Use
from arena_ray.updates.variants import Interpolate, Variant
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel
from arena_ray.work.teach import Conversations
from arena_ray.work.train import KeyedCheckpoint

THINKING_TOKENS = 1024
HELD_OUT_FACTOR = 4


@dataclass(frozen=True)
class Base:
    """A model that runs start from and that points are measured against."""

    name: str
    source: Source
    layout: ModelLayout
    digest: str
    tied: bool
    chat: Chat
    trainer_bytes: int
    """The most that any run keeps on the GPU while an engine samples for it. Every engine leaves that much room."""
    start: Source
    """What runs start from. That is the base, unless the sweep goes on from a tuned model."""
    start_digest: str


@dataclass(frozen=True)
class External:
    """A checkpoint that was trained elsewhere. It can be scored, and a run can start from it as from another run."""

    entry: CheckpointSettings
    checkpoint: Checkpoint
    base: str
    digest: str
    tied: bool
    chat: Chat
    trainable_params: int
    vocabulary: int | None
    earlier: Mapping[int, "External"]
    """Its trajectory, by step."""
    method: Method
    """If the sweep repairs it, this has the settings under which its training can go on."""

    @property
    def method_name(self) -> str:
        return self.checkpoint.method_name

    @property
    def method_code(self) -> object:
        return code_of(self.method_name)

    @property
    def label(self) -> str:
        return self.entry.name or describe(self.method_name, {"from": self.entry.path})

    @property
    def algorithm(self) -> str:
        return self.checkpoint.manifest.get("algorithm", "sft")

    @property
    def rate(self) -> float | None:
        """The learning rate that it was trained at, where that is known."""
        return self.checkpoint.manifest.get("train", {}).get("lr")

    @property
    def instruction(self) -> Instruction:
        return self.checkpoint.instruction

    def content(self) -> dict[str, Any]:
        return {"checkpoint": self.digest}

    def final_checkpoint(self, store: Store) -> Checkpoint:
        return self.checkpoint


@dataclass(frozen=True)
class Inputs:
    """All that a sweep has read."""

    config: Config
    cells: tuple[Cell, ...]
    """The grid's. For a search they are the corners of its space, which between them name every input."""
    variants: tuple[Variant, ...]
    bases: Mapping[str, Base]
    benchmarks: Mapping[str, Mapping[Role, Sequence[Benchmark]]]
    """By domain."""
    training_sets: Mapping[tuple[str, Use], TrainingSet]
    """By domain and use. A training set is read in one way for SFT, and in one for each reward."""
    method_code: Mapping[str, object]
    starts: Mapping[tuple[str, str], External]
    """What GRPO goes on from, by base and path."""
    external: tuple[External, ...]
    repairs: tuple[tuple[Repair, dict[str, Any]], ...]
    materials: Mapping[tuple[str, str, str], Material]
    exchanges: Mapping[str, Conversations]
    """By domain, the training rows as the rivals are given them."""
    kept_rows: Mapping[str, Conversations]
    """By domain, the training rows of a user's file."""
    revisions: Mapping[str, str]
    migration: Migration
    few_shot: bool = True
    """Whether the base with examples is among the rivals. A tight budget leaves it out."""

    def keyed(self, external: External) -> KeyedCheckpoint:
        return KeyedCheckpoint(key_of(self.bases[external.base].digest, external.digest), external.checkpoint)

    def engine(self, model: str) -> EngineSpec:
        sweep, base = self.config.sweep, self.bases[model]
        spec = EngineSpec.of(sweep, base.source, base.tied, sweep.eval.max_length, base.layout.parameters)
        sends_models = any(cell.train.sample_tokens and cell.method.syncs_whole_model for cell in self.cells)
        takes_handles = sends_models and spec.kind == "vllm" and spec.gpus == 1
        return replace(spec, trainer_bytes=base.trainer_bytes, takes_handles=takes_handles)

    def base_model(self, model: str) -> PointModel:
        return PointModel.of(self.bases[model].digest, self.engine(model), self.bases[model].chat)

    def start_model(self, model: str) -> PointModel:
        """Returns the point that runs start from."""
        base = self.bases[model]
        if self.config.continuation is None:
            return self.base_model(model)
        checkpoint = Checkpoint(base.start, base.source, "full", Full(), is_planned=True)
        keyed = KeyedCheckpoint(key_of(base.digest, base.start_digest), checkpoint)
        return PointModel.of(base.digest, self.engine(model), base.chat, (keyed, Interpolate()))

    @property
    def stages(self) -> Sequence[EarlierStage]:
        return self.config.continuation.stages if self.config.continuation else ()

    def earlier_prompts(self, domain: str, use: Literal["anchor", "validation"]) -> list[Conversations]:
        """Returns those of each earlier stage."""
        return [self.materials[domain, f"earlier {use}", str(x)].conversations for x in range(len(self.stages))]

    def rows_to_keep(self, domain: str) -> list[Conversations]:
        """Returns the training rows of each earlier stage, and then the sweep's own. A later stage needs them."""
        own = [self.kept_rows[domain]] if domain in self.kept_rows else []
        return [*(Conversations(stage.chats) for stage in self.stages), *own]

    def anchor_material(self, domain: str, data: DataSettings | None) -> Conversations:
        return self.materials[domain, "anchor", repr(data)].conversations

    def task_prompts(self, domain: str, prompts: DataSettings | None) -> Conversations:
        return self.materials[domain, "task", repr(prompts)].conversations

    def bare_prompts(self, domain: str) -> Conversations:
        """Returns the task's prompts without the sweep's instruction."""
        return self.materials[domain, "bare", ""].conversations

    def with_first_questions(self, limit: int) -> "Inputs":
        """Cuts the benchmarks as `eval.limit` would. Held-out rows keep more, as they give the result."""

        def cut(benchmark: Benchmark) -> Benchmark:
            if benchmark.is_held_out:
                return middle_questions(benchmark, HELD_OUT_FACTOR * limit)
            return first_questions(benchmark, limit)

        benchmarks = {
            domain: {role: list(map(cut, group)) for role, group in by_role.items()}
            for domain, by_role in self.benchmarks.items()
        }
        sweep = self.config.sweep
        limited = sweep.model_copy(update={"eval": sweep.eval.model_copy(update={"limit": limit})})
        return replace(self, benchmarks=benchmarks, config=replace(self.config, sweep=limited))

    def training_set(self, domain: str, settings: Train) -> TrainingSet:
        return self.training_sets[domain, settings.use]


def read_inputs(finder: Finder, cells: Sequence[Cell], store: Store, downloads: bool = True) -> Inputs:
    """This digests the weights. Without `downloads`, a model whose weights are elsewhere gets a digest that names
    nothing stored, and such a checkpoint is left out.
    """
    sweep = finder.config.sweep
    subjects = grid.subjects(finder.config.sweep)
    models = tuple(dict.fromkeys(subject.model for subject in subjects))
    entries = [x for x in finder.external() if downloads or finder.checkpoint(x, models)[0].has_weights()]
    external = tuple(_read_external(finder, entry, models) for entry in entries)
    for given in external:
        check_variants(grid.variants(sweep), given.method, finder.layout(given.base))
    domains = dict.fromkeys(subject.domain for subject in (subjects if external else (x.subject for x in cells)))
    for domain in domains:
        require_resolvable_limits(finder, domain)
    training_sets, starts = {}, {}
    for cell in cells:
        model, domain = cell.place
        training_sets[domain, cell.train.use] = finder.training_set(domain, cell.train.use)
        if cell.sft_start:
            may_lack_replies = getattr(cell.train, "start", None) == "auto"
            with suppress(InputError) if may_lack_replies else nullcontext():
                training_sets[domain, cell.sft_start.use] = finder.training_set(domain, cell.sft_start.use)
        if path := cell.start_path:
            if (model, path) not in starts:
                starts[model, path] = _read_external(finder, CheckpointSettings(path=path, base=model), (model,))
            _require_same_method(starts[model, path], cell)
    cells = [_with_a_possible_start(cell, training_sets) for cell in cells]
    repairs = tuple(grid.repairs(sweep))
    if repairs:
        external = tuple(replace(given, method=given.checkpoint.method_to_continue()) for given in external)
    names = dict.fromkeys([*(x.subject.model for x in cells), *(given.base for given in external)])
    bases = {name: _read_base(finder, name, downloads, training_sets.values(), cells) for name in names}
    inputs = Inputs(
        finder.config,
        tuple(cells),
        tuple(grid.variants(sweep)),
        bases,
        {domain: _with_room_to_think(finder.benchmarks(domain), bases.values()) for domain in domains},
        training_sets,
        {name: code_of(name) for name in {cell.method_name for cell in cells}},
        starts,
        external,
        repairs,
        _read_materials(finder, domains, cells, [repair for repair, _ in repairs], training_sets.values()),
        {domain: training_exchanges(finder, domain) for domain in domains},
        {domain: rows_to_keep(data) for (domain, _), data in training_sets.items() if data.is_users},
        finder.revisions,
        Migration(store, sweep.name, sweep.content(), sweep.lessons.model_fields_set),
    )
    return _with_judge(inputs, finder, store, downloads)


def _with_a_possible_start(cell: Cell, training_sets: Mapping[tuple[str, Use], TrainingSet]) -> Cell:
    """A cell with `start: auto` has no SFT to start from if its file has no replies."""
    if cell.sft_start and (cell.subject.domain, cell.sft_start.use) not in training_sets:
        return replace(cell, sft_start=None)
    return cell


def _with_judge(inputs: Inputs, finder: Finder, store: Store, downloads: bool) -> Inputs:
    """Puts the sweep's judge in place of the bare grader `judge`.

    A judge that gives rewards runs inside the trainer, beside the engine that samples. A process holds only one vLLM.
    """

    @cache
    def judge(engine: str) -> Grader:
        settings = finder.sweep.judge
        source = finder.source(settings.model) if settings and not settings.url else None
        options = finder.sweep.engine_options if engine == finder.sweep.engine else {}
        sweep = finder.sweep.model_copy(update={"engine": engine, "engine_options": options})
        return find_judge(settings, store, sweep, source, downloads)

    def judged(task: Any) -> Any:
        if not (task.grader and task.grader.kind.needs_a_judge):
            return task
        return replace(task, grader=judge("transformers" if isinstance(task, TrainingSet) else finder.sweep.engine))

    benchmarks = {
        domain: {role: list(map(judged, group)) for role, group in by_role.items()}
        for domain, by_role in inputs.benchmarks.items()
    }
    return replace(
        inputs, benchmarks=benchmarks, training_sets={use: judged(x) for use, x in inputs.training_sets.items()}
    )


def _read_materials(
    finder: Finder,
    domains: Iterable[str],
    cells: Sequence[Cell],
    repairs: Sequence[Repair],
    data: Iterable[TrainingSet],
) -> dict[tuple[str, str, str], Material]:
    """The base writes its own text for an anchor that has no data, and to measure a pilot's drift on."""
    of_cells = [x.train.anchor for cell in cells for x in (cell, cell.first)]
    anchors = *of_cells, *(repair.anchor for repair in repairs)
    of_anchors = {repr(anchor.data): anchor.data for anchor in anchors if anchor}
    prompts = {repr(repair.prompts): repair.prompts for repair in repairs}
    writes_own_text = any(anchor and not anchor.data for anchor in of_cells)
    has_pilots = any(cell.automatic or getattr(cell.train, "start", None) == "auto" for cell in cells)
    watches_drift = any(rows.grader and rows.validation for rows in data)
    if finder.sweep.halving or writes_own_text or has_pilots or watches_drift:
        of_anchors["None"] = prompts["None"] = None
    materials: dict[tuple[str, str, str], Material] = {}
    for domain in domains:
        materials |= {(domain, "anchor", name): anchor_material(finder, domain, x) for name, x in of_anchors.items()}
        materials |= {(domain, "task", name): task_prompts(finder, domain, x) for name, x in prompts.items()}
        if finder.sweep.instruction and any(anchors):
            materials[domain, "bare", ""] = bare_prompts(finder, domain, finder.sweep.instruction)
        scored = [
            x.question
            for group in finder.benchmarks(domain).values()
            for benchmark in group
            for x in benchmark.questions
        ]
        for number, stage in enumerate(finder.config.continuation.stages if finder.config.continuation else ()):
            prompts_of_stage = anchoring_prompts(stage, scored, finder.sweep.lessons.count)
            materials[domain, "earlier anchor", str(number)] = Material(prompts_of_stage)
            materials[domain, "earlier validation", str(number)] = Material(validation_prompts(stage))
    return materials


def _read_base(finder: Finder, name: str, downloads: bool, data: Iterable[TrainingSet], cells: Sequence[Cell]) -> Base:
    source = finder.source(name)
    adapter_config = source.folder(weights=False) / ADAPTER_CONFIG
    if adapter_config.exists():  # transformers would apply it in training, and no engine would
        raise InputError(
            f"the model {name} holds an adapter: export it and name the export, or list it in `checkpoints`"
        )
    is_read = downloads or source.has_weights()
    digest, tied = (source.digest(), Weights.of_model(source.folder()).tied) if is_read else (key_of(name), False)
    chat = finder.chat(Chat(source, source))
    if chat.form.has_a_thinking_switch and "enable_thinking" not in chat.arguments and finder.sweep.protocol == "arena":
        chat = replace(chat, thinks=any(rows.teaches_thinking for rows in data))
    held = [Load.of(finder, cell).beside_the_engine for cell in cells if cell.subject.model == name]
    start, start_digest = source, digest
    if (continuation := finder.config.continuation) and continuation.source:
        start = continuation.source
        start_digest = continuation.source.digest()
        tied &= Weights.of_model(start.folder()).tied
    elif continuation:
        start_digest = key_of(continuation.stored)
    return Base(name, source, finder.layout(name), digest, tied, chat, max(held, default=0), start, start_digest)


def _with_room_to_think(
    by_role: Mapping[Role, Sequence[Benchmark]], bases: Iterable[Base]
) -> dict[Role, Sequence[Benchmark]]:
    """A target's limit follows from its data, reasoning and all. The others' are for an answer alone."""
    room = THINKING_TOKENS if any(base.chat.thinks for base in bases) else 0
    return {
        role: [
            replace(x, max_tokens=x.max_tokens + room) if room and role not in ("target", "earlier") else x
            for x in group
        ]
        for role, group in by_role.items()
    }


def _read_external(
    finder: Finder, entry: CheckpointSettings, models: tuple[str, ...], is_earlier: bool = False
) -> External:
    checkpoint, base = finder.checkpoint(entry, models)
    checkpoint.verify(may_be_unchanged=is_earlier)
    count = checkpoint.manifest.get("trainable_params")
    count = count or checkpoint.method.count_in_checkpoint(checkpoint.source, finder.layout(base))
    digest = checkpoint.digest()
    earlier = {}
    if entry.trajectory:
        if not (steps := saved_steps(finder.source(entry.path).folder(weights=False))):
            raise InputError(f"{entry.path} has no trajectory of earlier checkpoints: it holds no checkpoint-N folder")
        entries = {step: CheckpointSettings(path=str(path), base=base) for step, path in steps.items() if step}
        saved = {step: _read_external(finder, x, models, is_earlier=True) for step, x in entries.items()}
        earlier = {step: external for step, external in saved.items() if external.digest != digest}
    chat = finder.chat(checkpoint.chat())
    vocabulary = checkpoint.base_weights().vocabulary
    tied = checkpoint.is_tied()
    return External(entry, checkpoint, base, digest, tied, chat, count, vocabulary, earlier, checkpoint.method)


def _require_same_method(start: External, cell: Cell) -> None:
    if start.checkpoint.method_name != cell.method_name:
        raise InputError(
            f"grpo.start: {start.entry.path} is a {start.checkpoint.method_name} checkpoint, so "
            f"{cell.method_name} cannot continue training it; export it and name the export as `model`"
        )
