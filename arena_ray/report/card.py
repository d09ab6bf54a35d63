"""An export's model card. It may be published, so it holds no path of this machine and none of the user's rows."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.gguf import FILE
from arena_ray.models.chat import Chat
from arena_ray.models.instruction import Instruction
from arena_ray.models.source import Source
from arena_ray.report.formats import Table
from arena_ray.report.naming import interval, number, task_name
from arena_ray.report.rivals import against_the_best_rival, rivals_table
from arena_ray.scoring.lookup import ScoredPoint
from arena_ray.scoring.rows import BenchmarkRow
from arena_ray.updates.variants import Variant

_USES = {
    "model": Template("""```python
from transformers import pipeline

model = pipeline("text-generation", "THIS_FOLDER")
chat = $chat
print(model(chat)[0]["generated_text"][-1]["content"])
```"""),
    "adapter": Template("""```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig, pipeline

base = AutoModelForCausalLM.from_pretrained($base, dtype="$dtype")
base.generation_config = GenerationConfig.from_pretrained("THIS_FOLDER")
model = pipeline("text-generation", PeftModel.from_pretrained(base, "THIS_FOLDER"), tokenizer="THIS_FOLDER")
chat = $chat
print(model(chat)[0]["generated_text"][-1]["content"])
```"""),
    "gguf": Template(f"""With llama.cpp:

```sh
llama-server --model {FILE} --temp 0
```

With Ollama, whose `/v1` endpoint also needs `"temperature": 0` in each request:

```sh
ollama create tuned --file Modelfile
ollama run tuned Hello
```"""),
}
_LIBRARIES = {"model": "transformers", "adapter": "peft", "gguf": "gguf"}
_PRIVATE_SETTINGS = ("start", "reward", "environment")


def what_to_send(told: Mapping[str, Instruction]) -> Iterator[tuple[str, list[dict[str, str]]]]:
    """Yields a sentence and a chat for each task that needs more than the user's own text."""
    for task, instruction in told.items():
        if instruction:
            slots = " and ".join(f"{{{slot}}}" for slot in dict.fromkeys(instruction.slots))
            yield f"For {task_name(task)}, send this chat, with your own text in place of {slots}:", instruction.turns()


@dataclass(frozen=True)
class Card:
    """All that an export's README.md is written from."""

    title: str
    form: str
    """`model`, `adapter` or `gguf`."""
    dtype: str | None
    base: Source
    """The original one, before any earlier stage."""
    checkpoint: Checkpoint
    variant: Variant
    chat: Chat
    told: Mapping[str, Instruction]
    """What its user must send, by the task's name."""
    scored: ScoredPoint | None

    def text(self) -> str:
        base = self.base
        rows = _rows(self.scored) if self.scored else []
        origin = f"{base.location} at commit {base.commit}" if base.commit else Path(base.location).name
        parts = [
            f"---\n{self._metadata(rows).to_yaml()}\n---",
            f"# {self.title}",
            f"A fine-tune of {origin}, whose licence applies. It was exported by arena-ray, and decodes greedily.",
            "## Run it",
        ]
        for sentence, turns in what_to_send(self.told):
            parts += [sentence, f"```json\n{_literal(turns)}\n```"]
        parts.append(self._use())
        if self.scored:
            parts += _scores(self.scored, rows, self.form)
        parts += [
            "## Settings",
            "`variant` says how much of what training changed is applied. Alpha 1 is all of it.",
            f"```json\n{json.dumps(_settings(self.checkpoint, self.variant, self.chat), indent=2)}\n```",
        ]
        return "\n\n".join(parts) + "\n"

    def _metadata(self, rows: list[BenchmarkRow]) -> ModelCardData:
        base = self.base
        results = [EvalResult("text-generation", x.benchmark, x.benchmark, x.grader, round(x.score, 1)) for x in rows]
        return ModelCardData(
            model_name=self.title,
            base_model=base.location if base.commit else None,
            library_name=_LIBRARIES[self.form],
            pipeline_tag="text-generation",
            tags=["arena-ray", "conversational"],
            eval_results=results or None,
        )

    def _use(self) -> str:
        base = self.base
        arguments = f'{_literal(base.path)}, revision="{base.commit}"' if base.commit else '"BASE_FOLDER"'
        instruction = next(iter(self.told.values()))
        turns = instruction.turns() if instruction else [{"role": "user", "content": "Hello"}]
        return _USES[self.form].substitute(chat=_literal(turns), base=arguments, dtype=self.dtype or "auto")


def _literal(value: object) -> str:
    """Returns JSON that is also Python, and that cannot end a block of code."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\u0060")


def _rows(scored: ScoredPoint) -> list[BenchmarkRow]:
    return list(
        {
            x.benchmark: x for x in scored.results.benchmarks if x.point == scored.row.point and x.role != "shown"
        }.values()
    )


def _scores(scored: ScoredPoint, rows: list[BenchmarkRow], form: str) -> Iterator[str]:
    row = scored.row
    uses = {"target": "its task", "general": "to be kept", "behaviour": "replies that are not broken"}
    uses["earlier"] = "an earlier task, whose base is the model before this stage"
    cells = [
        [
            x.benchmark,
            uses[x.role],
            x.measure or x.grader,
            str(x.questions),
            *map(number, (x.score - x.delta.value, x.score)),
            number(x.delta.value, "+.1f"),
            interval(x.delta),
        ]
        for x in rows
    ]
    header = ["benchmark", "measures", "metric", "questions", "base", "this model", "change", "95% interval"]
    yield "## Gains and losses"
    yield Table("scores", "Scores", header, cells, name_columns=3).files()["md"].decode().strip()
    notes = [
        "Scores are in percent, and were measured before quantising." if form == "gguf" else "Scores are in percent."
    ]
    if change := interval(row.target.rest_delta):
        notes.append(
            "Half of the questions served to choose among models. On the other half, its task's score changes by "
            f"{number(row.target.rest_delta.value, '+.1f')} {change}."
        )
    if row.task_only:
        notes.append("It is task-only: it no longer serves as a general assistant.")
    yield " ".join(notes)
    if rivals := rivals_table(scored.results, row):
        yield rivals.files()["md"].decode().strip()
    yield from against_the_best_rival(scored.results, row)


def _settings(checkpoint: Checkpoint, variant: Variant, chat: Chat) -> dict[str, Any]:
    manifest = checkpoint.manifest
    train = {key: x for key, x in manifest.get("train", {}).items() if x is not None and key not in _PRIVATE_SETTINGS}
    settings = {
        "method": {"name": checkpoint.method_name, **checkpoint.settings},
        "variant": {"name": variant.name, **variant.content()},
        "algorithm": manifest.get("algorithm"),
        "training_rows": manifest.get("rows"),
        "training": train,
        "seed": manifest.get("seed"),
        "system_prompt": chat.system,
        "template_arguments": chat.arguments,
    }
    return {key: value for key, value in settings.items() if value not in (None, {})}
