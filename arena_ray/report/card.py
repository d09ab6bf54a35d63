"""An export's model card. It may be published, so it holds no path of this machine and none of the user's rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.checkpoints.gguf import FILE
from arena_ray.models.chat import Chat
from arena_ray.report.formats import Table
from arena_ray.report.naming import interval, number
from arena_ray.scoring.lookup import ScoredPoint
from arena_ray.scoring.rows import BenchmarkRow
from arena_ray.updates.variants import Variant

_CHAT = '[{"role": "user", "content": "Hello"}]'
_USES = {
    "model": f"""```python
from transformers import pipeline
chat = pipeline("text-generation", "THIS_FOLDER")
print(chat({_CHAT})[0]["generated_text"][-1]["content"])
```""",
    "adapter": f"""```python
from transformers import GenerationConfig, pipeline
chat = pipeline("text-generation", "THIS_FOLDER", dtype="DTYPE")
print(chat({_CHAT}, generation_config=GenerationConfig.from_pretrained("THIS_FOLDER")))
```""",
    "gguf": f"""```sh
llama-server --model {FILE} --temp 0
ollama create tuned --file Modelfile
ollama run tuned Hello
```""",
}
_LIBRARIES = {"model": "transformers", "adapter": "peft", "gguf": "gguf"}


def model_card(
    title: str,
    form: str,
    dtype: str | None,
    checkpoint: Checkpoint,
    variant: Variant,
    chat: Chat,
    scored: ScoredPoint | None,
) -> str:
    """`form` is `model`, `adapter` or `gguf`."""
    base, rows = checkpoint.base, _rows(scored) if scored else []
    metadata = ModelCardData(
        model_name=title,
        base_model=base.location if base.commit else None,
        library_name=_LIBRARIES[form],
        pipeline_tag="text-generation",
        tags=["arena-ray", "conversational"],
        eval_results=[
            EvalResult("text-generation", x.benchmark, x.benchmark, x.grader, round(x.score, 1)) for x in rows
        ]
        or None,
    )
    origin = f"{base.location} at commit {base.commit}" if base.commit else Path(base.location).name
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {title}",
        f"A fine-tune of {origin}, whose licence applies. It was exported by arena-ray, and decodes greedily.",
        "## Run it",
        _USES[form].replace("DTYPE", dtype or "auto"),
        *(_scores(scored, rows, form) if scored else ()),
        "## Settings",
        "`variant` says how much of what training changed is applied. Alpha 1 is all of it.",
        f"```json\n{json.dumps(_settings(checkpoint, variant, chat), indent=2)}\n```",
    ]
    return "\n\n".join(parts) + "\n"


def _rows(scored: ScoredPoint) -> list[BenchmarkRow]:
    return list(
        {
            x.benchmark: x for x in scored.results.benchmarks if x.point == scored.row.point and x.role != "shown"
        }.values()
    )


def _scores(scored: ScoredPoint, rows: list[BenchmarkRow], form: str) -> Iterator[str]:
    row, uses = scored.row, {"target": "its task", "general": "to be kept", "behaviour": "replies that are not broken"}
    cells = [
        [
            x.benchmark,
            uses[x.role],
            x.grader,
            str(x.questions),
            *map(number, (x.score - x.delta.value, x.score)),
            number(x.delta.value, "+.1f"),
            interval(x.delta),
        ]
        for x in rows
    ]
    header = ["benchmark", "measures", "grader", "questions", "base", "this model", "change", "95% interval"]
    yield "## Gains and losses"
    yield Table("scores", "Scores", header, cells, name_columns=3).files()["md"].decode().strip()
    notes = [
        "Scores are in percent" + ", and were measured before quantising." * (form == "gguf") + "." * (form != "gguf")
    ]
    if change := interval(row.target.rest_delta):
        notes.append(
            "Half of the questions served to choose among models. On the other half, its task's score changes by "
            f"{number(row.target.rest_delta.value, '+.1f')} {change}."
        )
    yield " ".join(notes + ["It is task-only: it no longer serves as a general assistant."] * row.task_only)


def _settings(checkpoint: Checkpoint, variant: Variant, chat: Chat) -> dict[str, Any]:
    manifest = checkpoint.manifest
    train = {key: x for key, x in manifest.get("train", {}).items() if x is not None and key not in ("start", "reward")}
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
