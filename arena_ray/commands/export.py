"""`arena-ray export`, and the export with which other commands end."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree, which
from tempfile import TemporaryDirectory
from typing import Any

from arena_ray.checkpoints import gguf
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.export import remove_local_paths, require_dtype, write_adapter, write_model
from arena_ray.checkpoints.fidelity import count_same_replies
from arena_ray.checkpoints.task_file import Reading, TaskFile
from arena_ray.commands.outputs import drafted, require_exportable
from arena_ray.config.grid import one_variant
from arena_ray.config.schema import Evaluation
from arena_ray.errors import ArenaError, InputError, unknown
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.instruction import Instruction
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import Source
from arena_ray.planning.plan import Plan
from arena_ray.report.card import Card, what_to_send
from arena_ray.report.heartbeat import is_finished
from arena_ray.report.naming import seed_name
from arena_ray.report.recommendation import recommend
from arena_ray.report.registry import write_flavor
from arena_ray.report.tracking import View
from arena_ray.scoring.exchanges import instructions, reporting_halves, scores_when_served, some_exchanges
from arena_ray.scoring.lookup import ScoredPoint, find_point
from arena_ray.scoring.results import ArenaResults, collect
from arena_ray.store.files import Store
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Variant

NOTABLE_NOISE = 0.05
SERVED_REPLY_TOKENS = 512
FORMATS = ("safetensors", "gguf")


@dataclass(frozen=True)
class Export:
    """The options of one export. Its methods find the model to export, write it and check it."""

    out: Path
    store: Store
    say: Callable[[str], None]
    base: str | None = None
    data_dir: Path | None = None
    dtype: str | None = None
    adapter: bool = False
    format: str = "safetensors"
    quantize: str | None = None
    register: str | None = None

    def named(self, name: str, variant: str, options: Mapping[str, Any]) -> None:
        """A folder or a Hub id is a checkpoint. Any other name is a sweep, or a point in one."""
        self._require_sound_options()
        sweep = name.partition(":")[0]
        if "/" in sweep or "://" in name or _is_a_checkpoint(name) or sweep not in self.store.names("sweeps"):
            if self.register:
                raise InputError("--register links a model to its run, so give the sweep or its point by name")
            checkpoint = Checkpoint.open(name, self.base, self.data_dir)
            return self._write(checkpoint, one_variant(variant, options), checkpoint.chat(), None)
        if options or variant != "interpolate":
            raise InputError(f"name the point, as in '{sweep}:lora alpha=0.5': --alpha and --variant are for a folder")
        plan = Plan.require(self.store, sweep)
        if name == sweep and self._gives_way(plan):
            self.say(f"{sweep} has not finished, so this exports its last finished version, {plan.previous}")
            return self.named(str(plan.previous), variant, options)
        if name == sweep and len(plan.arenas) == 1:
            return self.recommended(plan, *collect(self.store, plan))
        self._scored(find_point(self.store, name).checkpoint())

    def _gives_way(self, plan: Plan) -> bool:
        """Until a sweep finishes, its name still exports what it did before."""
        return plan.previous in self.store.names("sweeps") and not is_finished(self.store, plan.name)

    def recommended(self, plan: Plan, results: ArenaResults) -> None:
        verdict = recommend(self.store, plan, results)
        if verdict.exported is None:
            raise ArenaError(f"nothing was exported. {verdict.headline} {verdict.meaning}")
        self._scored(ScoredPoint(plan, results, verdict.exported))

    def _require_sound_options(self) -> None:
        require_dtype(self.dtype)
        require_exportable(self.out, self.store)
        if self.format not in FORMATS:
            raise unknown("format", self.format, FORMATS)
        if self.format == "gguf" and self.adapter:
            raise InputError("a GGUF file holds the whole model: leave out --adapter")
        if self.format == "gguf":
            gguf.require_convertible(self._quantisation)
        elif self.quantize:
            raise InputError("--quantize is for --format gguf")

    @property
    def _quantisation(self) -> str:
        return (self.quantize or "Q8_0").upper()

    def _scored(self, scored: ScoredPoint) -> None:
        row = scored.row
        if row.checkpoint is None:
            raise InputError(f"that is the base model, {row.model}, which needs no export")
        if self.adapter and scored.results.arena.start:
            raise InputError(
                "this model went on from another, and no one adapter holds both updates: leave out --adapter"
            )
        checkpoint, variant, chat = scored.model(self.store, self.base, self.data_dir)
        self._write(checkpoint, variant, chat, scored)
        if self.register:
            self._register(checkpoint, scored, self.register)

    def _register(self, checkpoint: Checkpoint, scored: ScoredPoint, name: str) -> None:
        arena = scored.results.arena
        instruction = next(iter(instructions(self.store, arena).values()), Instruction())
        reply_tokens = max(SERVED_REPLY_TOKENS, *(benchmark.greedy_tokens or 0 for benchmark in arena.benchmarks))
        dtype = self.dtype or scored.plan.engine_dtype
        base = checkpoint.base if self.adapter else None
        with TemporaryDirectory() as flavor:
            write_flavor(Path(flavor), instruction, base, dtype, reply_tokens)
            view = View(self.store, scored.plan, self.say)
            version = view.register(scored.results, scored.row, name, self.out, Path(flavor))
        self.say(f"registered it in MLflow as {name}, version {version}")

    def _write(self, checkpoint: Checkpoint, variant: Variant, chat: Chat, scored: ScoredPoint | None) -> None:
        """By default in the dtype in which it was scored. A checkpoint from elsewhere takes its base's."""
        variant = checkpoint.accept(variant)
        form = "adapter" if self.adapter else "gguf" if self.format == "gguf" else "model"
        dtype = self.dtype or (scored.plan.engine_dtype if scored else checkpoint.manifest.get("engine_dtype"))
        told = self._instructions(checkpoint, scored)
        origin = checkpoint.base
        if scored and scored.results.arena.start:
            origin = Source.find(scored.results.arena.model, self.data_dir)
        with drafted(self.out) as draft:
            folder = draft / "model" if form == "gguf" else draft
            folder.mkdir(exist_ok=True)
            self._write_weights(checkpoint, variant, chat, dtype, folder)
            if scored:
                self._check(folder, checkpoint, str(dtype), Renderer(chat), scored, told)
            if form == "gguf":
                gguf.write_gguf(folder, self._quantisation, Renderer(chat), _context(checkpoint, scored), draft)
                rmtree(folder)
                self._check_gguf(draft / gguf.FILE, Renderer(chat), scored)
            else:
                _task_file(next(iter(told.values())), scored, origin).write(draft)
            card = Card(self.out.resolve().name, form, dtype, origin, checkpoint, variant, chat, told, scored)
            (draft / "README.md").write_text(card.text(), encoding="utf-8")
        for sentence, turns in what_to_send(told):
            self.say(f"{sentence}\n  {json.dumps(turns, ensure_ascii=False)}")
        self.say(f"wrote {seed_name(scored.row, scored.results.arena) if scored else variant.label} to {self.out}")

    def _instructions(self, checkpoint: Checkpoint, scored: ScoredPoint | None) -> dict[str, Instruction]:
        """Returns what the model's user must send, by the task's name."""
        if scored and scored.results.arena.of_role("target"):
            return instructions(self.store, scored.results.arena)
        return {"its task": checkpoint.instruction}

    def _write_weights(
        self, checkpoint: Checkpoint, variant: Variant, chat: Chat, dtype: str | None, folder: Path
    ) -> None:
        if self.adapter:
            write_adapter(checkpoint, variant, chat, folder)
        elif (noise := write_model(checkpoint, variant, chat, dtype, folder)) > NOTABLE_NOISE and dtype is None:
            self.say(f"rounding to the base's dtype adds noise of {noise:.0%} of the update: --dtype float32 adds none")
        remove_local_paths(folder)

    def _check(
        self,
        folder: Path,
        checkpoint: Checkpoint,
        dtype: str,
        renderer: Renderer,
        scored: ScoredPoint,
        told: Mapping[str, Instruction],
    ) -> None:
        plan = scored.plan
        if (dtype, rounding_in(dtype)) != (plan.engine_dtype, tuple(plan.rounding)):
            return self.say(f"not checked: it was scored in {plan.engine_dtype}, with other rounding")
        if not (exchanges := some_exchanges(self.store, scored, told)):
            return self.say("not checked: the sweep has stored no greedy reply of it to a chat")
        same = count_same_replies(folder, checkpoint.base.folder(), dtype, exchanges, renderer)
        said = f"checked and passed: under stock transformers, it gives {same} of {len(exchanges)} stored replies"
        ties = f", and each other reply differs from a token that is a near tie in {dtype}"
        self.say(f"{said} exactly{ties if same < len(exchanges) else ''}")

    def _check_gguf(self, file: Path, renderer: Renderer, scored: ScoredPoint | None) -> None:
        halves = reporting_halves(self.store, scored) if scored else []
        if not (halves and which(gguf.SERVER)):
            needed = (
                f"{gguf.SERVER} on the path"
                if halves
                else "a sweep's point whose target has greedy replies and no judge"
            )
            return self.say(f"what quantising cost is not measured, which takes {needed}")
        for benchmark, half in halves:
            longest = max(len(renderer.prompt(exchange.messages)) for exchange, *_ in half)
            with gguf.served(file, longest + (benchmark.greedy_tokens or 0) + 1) as server:
                before, after = scores_when_served(server, renderer, benchmark, half)
            self.say(
                f"{self._quantisation} in llama.cpp scores {after:.1f} on the test half of {benchmark.name} "
                f"({len(half)} questions), against {before:.1f} before quantising: {after - before:+.1f} points"
            )


def _task_file(instruction: Instruction, scored: ScoredPoint | None, origin: Source) -> TaskFile:
    task = TaskFile(
        system=instruction.system, template=instruction.template, base=origin.name if origin.commit else None
    )
    if scored and scored.results.arena.of_role("target"):
        target = scored.results.arena.of_role("target")[0]
        task.instruction = scored.plan.config.get("instruction")
        task.reading = Reading(**target.reading)
        task.labels = target.labels
        task.max_tokens = target.greedy_tokens or task.max_tokens
    return task


def _context(checkpoint: Checkpoint, scored: ScoredPoint | None) -> int:
    """Returns the longest chat that an engine takes when it scores this model."""
    longest = (scored.plan.evaluation if scored else Evaluation()).max_length
    return min(longest, ModelLayout.of_config(checkpoint.base.config()).context or longest)


def _is_a_checkpoint(name: str) -> bool:
    return any(Path(name).glob("*config.json")) or any(Path(name).glob("checkpoint-*"))
