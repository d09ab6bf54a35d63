"""`arena-ray export`, and the export with which other commands end."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from shutil import rmtree, which
from typing import Any

from arena_ray.checkpoints import gguf
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.export import drafted, require_exportable, write_adapter, write_model
from arena_ray.checkpoints.fidelity import count_same_replies
from arena_ray.config.grid import one_variant
from arena_ray.errors import ArenaError, InputError, unknown
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.source import Source
from arena_ray.planning.plan import Plan
from arena_ray.report.card import model_card
from arena_ray.report.naming import full_name
from arena_ray.report.recommendation import recommend
from arena_ray.report.tracking import View
from arena_ray.scoring.exchanges import reporting_halves, scores_when_served, some_exchanges
from arena_ray.scoring.lookup import ScoredPoint, find_point
from arena_ray.scoring.results import ArenaResults, collect
from arena_ray.store.files import Store
from arena_ray.updates.merge import rounding_in
from arena_ray.updates.variants import Variant

NOTABLE_NOISE = 0.05
FORMATS = ("safetensors", "gguf")


@dataclass(frozen=True)
class Export:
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
        if name == sweep and len((plan := Plan.require(self.store, sweep)).arenas) == 1:
            return self.recommended(plan, *collect(self.store, plan))
        self._scored(find_point(self.store, name).checkpoint())

    def recommended(self, plan: Plan, results: ArenaResults) -> None:
        verdict = recommend(self.store, plan, results)
        if verdict.exported is None:
            raise ArenaError(f"nothing was exported. {verdict.headline} {verdict.meaning}")
        self._scored(ScoredPoint(plan, results, verdict.exported))

    def _require_sound_options(self) -> None:
        require_exportable(self.out, self.dtype)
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
        plan, row = scored.plan, scored.row
        if row.checkpoint is None:
            raise InputError(f"that is the base model, {row.model}, which needs no export")
        trial = next(trial for trial in scored.results.arena.trials if trial.key == row.trial)
        checkpoint = Checkpoint.open(row.checkpoint, self.base or trial.base, self.data_dir)
        chat = replace(checkpoint.chat(), **trial.chat)
        if trial.base and (tokenizer := plan.config["chat"]["tokenizer"]):
            chat = replace(chat, tokenizer=Source.find(tokenizer, self.data_dir))
        self._write(checkpoint, one_variant(row.variant, json.loads(row.variant_options)), chat, scored)
        if self.register:
            version = View(self.store, plan, self.say).register(scored.results, row, self.register, self.out)
            self.say(f"registered it in MLflow as {self.register}, version {version}")

    def _write(self, checkpoint: Checkpoint, variant: Variant, chat: Chat, scored: ScoredPoint | None) -> None:
        """By default in the dtype in which it was scored. A checkpoint from elsewhere takes its base's."""
        variant, form = (
            checkpoint.accept(variant),
            "adapter" if self.adapter else "gguf" if self.format == "gguf" else "model",
        )
        dtype = self.dtype or (scored.plan.engine_dtype if scored else checkpoint.manifest.get("engine_dtype"))
        with drafted(self.out) as draft:
            (folder := draft / "model" if form == "gguf" else draft).mkdir(exist_ok=True)
            if self.adapter:
                write_adapter(checkpoint, variant, chat, folder)
            elif (noise := write_model(checkpoint, variant, chat, dtype, folder)) > NOTABLE_NOISE and dtype is None:
                self.say(
                    f"rounding to the base's dtype adds noise of {noise:.0%} of the update: --dtype float32 adds none"
                )
            if scored:
                self._check(folder, checkpoint, str(dtype), Renderer(chat), scored)
            if form == "gguf":
                gguf.write_gguf(folder, self._quantisation, Renderer(chat), draft)
                rmtree(folder)
                self._check_gguf(draft / gguf.FILE, Renderer(chat), scored)
            card = model_card(self.out.resolve().name, form, dtype, checkpoint, variant, chat, scored)
            (draft / "README.md").write_text(card, encoding="utf-8")
        self.say(f"wrote {full_name(scored.row) if scored else variant.label} to {self.out}")

    def _check(self, folder: Path, checkpoint: Checkpoint, dtype: str, renderer: Renderer, scored: ScoredPoint) -> None:
        plan = scored.plan
        if (dtype, rounding_in(dtype)) != (plan.engine_dtype, tuple(plan.rounding)):
            return self.say(f"not checked: it was scored in {plan.engine_dtype}, with other rounding")
        if not (exchanges := some_exchanges(self.store, scored)):
            return self.say("not checked: the sweep has stored no greedy reply of it to a chat")
        same = count_same_replies(folder, checkpoint.base.folder(), dtype, exchanges, renderer)
        ties = "; the others part from theirs where two tokens tie" * (same < len(exchanges))
        self.say(f"loaded with stock transformers, it gives {same} of {len(exchanges)} stored replies exactly{ties}")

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


def _is_a_checkpoint(name: str) -> bool:
    return any(Path(name).glob("*config.json")) or any(Path(name).glob("checkpoint-*"))
