"""`arena-ray predict` against transformers' pipeline, each from its start to a written file.

The pipeline has the export's dtype, and takes the prompts in batches of like length.
`python -m benchmarks.predict MODEL FILE OUT` is that side.
"""

import csv
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.kernels import use_fast_linear
from benchmarks import inputs
from benchmarks.summary import entry
from benchmarks.whole_runs import timed

SIZES = 100, 1000
BATCH, REPLY_TOKENS = 64, 16


def column(file, name):
    with open(file, newline="") as rows:
        return [row[name] for row in csv.DictReader(rows)]


def by_pipeline(model, file, out):
    from transformers import pipeline

    keep_freed_memory()
    generate = pipeline("text-generation", model)
    generate.tokenizer.padding_side = "left"
    use_fast_linear(generate.model)
    texts = column(file, "text")
    in_order = sorted(texts, key=len)
    chats = [[{"role": "user", "content": text}] for text in in_order]
    outputs = generate(chats, batch_size=BATCH, max_new_tokens=REPLY_TOKENS, do_sample=False, return_full_text=False)
    replies = {text: output[0]["generated_text"] for text, output in zip(in_order, outputs, strict=True)}
    inputs.write_csv(out, ("text", "prediction"), [(text, replies[text]) for text in texts])


def tuned_model(folder):
    """A short run on eight intents of Banking77."""
    from arena_ray import export, run_sweep

    sweep = {
        "name": "tickets",
        "data": inputs.write_csv(folder / "tickets.csv", ("text", "category"), inputs.tickets(every=10)[:400]),
        "train": {"lr": 2e-3, "steps": 40, "anchor": "none"},
        "variants": ["interpolate"],
        "general": ["facts"],
        "eval": {"limit": 8, "rivals": False, "probe_prompts": 0, "everyday": False, "task_only": True},
    }
    run_sweep(sweep, storage=folder / "store")
    export("tickets", folder / "model", storage=folder / "store")
    return folder / "model"


def compare(model, texts, folder, rounds):
    file = inputs.write_csv(folder / "new.csv", ["text"], [[text] for text in texts])
    laps = []
    for number in range(rounds):
        ours, theirs = (folder / f"{side}-{len(texts)}-{number}.csv" for side in ("ours", "peer"))
        laps.append(
            (timed("arena_ray.cli", "predict", model, file, "--out", ours), timed(__name__, model, file, theirs))
        )
    pairs = zip(column(ours, "prediction"), column(theirs, "prediction"), strict=True)
    return entry(*zip(*laps, strict=True), same_predictions=fmean(a == b for a, b in pairs))


def run(rounds):
    texts = [text for text, _ in inputs.tickets(every=10, split="test") + inputs.tickets(every=10)]
    with tempfile.TemporaryDirectory() as scratch:
        model = tuned_model(Path(scratch))
        by_size = {f"{size} rows": compare(model, texts[:size], Path(scratch), rounds) for size in SIZES}
    return {"predict_vs_pipeline": by_size}


if __name__ == "__main__":
    by_pipeline(*sys.argv[1:])
