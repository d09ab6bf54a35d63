"""The automatic sweep on seven unlike tasks. Its export and a plain LoRA answer test rows under stock transformers.

It needs DATA_DIR, and takes about two hours on two cores. With ARENA_STORAGE set it resumes, and leaves the replies
there to be read. `python -m benchmarks.automatic NAME ...` runs only some of the tasks.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow.parquet as pq
from transformers import AutoTokenizer

from arena_ray import export, load_results, run_sweep
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.tasks.graders.behaviour import fault_of
from benchmarks import stock
from benchmarks.inputs import LOCATIONS, MODEL
from benchmarks.user_tasks import TASKS

DTYPE = "bfloat16"
"""Both sides train in it, which saves two fifths of the time on a processor that has it. All scoring is in fp32."""
PLAIN = {"lr": 1e-3, "epochs": 3, "schedule": "cosine", "anchor": "none", "dtype": DTYPE}
EVERYDAY_PROMPTS, EVERYDAY_TOKENS = 500, 16
RESAMPLES = 200


def everyday_prompts():
    """Ours are model-written, and no anchor holds them. The others are PIQA's goals and NQ-open's questions."""
    ours = Path(__file__).with_name("everyday_prompts.txt").read_text().splitlines()
    goals = pq.read_table(LOCATIONS.find("harness/piqa/validation.parquet"))["goal"].to_pylist()
    how_to = [goal for goal in goals if goal.endswith("?")][:150]
    trivia = LOCATIONS.find("general/nq_open/NQ-open.dev.jsonl").read_text().splitlines()
    return [*ours, *how_to, *(json.loads(line)["question"] for line in trivia)][:EVERYDAY_PROMPTS]


def stored(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def test_replies(task, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    longest = max(len(tokenizer.encode(task.reply_of(row))) for row in task.rows)
    return stock.replies(model, list(task.questions()), longest + 8)


def percent_broken(model, path):
    prompts = everyday_prompts()
    replies = stored(path, lambda: stock.replies(model, prompts, EVERYDAY_TOKENS))
    return 100 * fmean(bool(fault_of(*pair)) for pair in zip(replies, prompts, strict=True))


def plain_replies(name, task, folder):
    """A LoRA of all the rows, with no anchor. A sweep needs benchmarks, so it gets four questions."""
    sweep = {
        "name": f"{name}-plain",
        "data": [{"prompt": row[task.asks], "response": task.reply_of(row)} for row in task.rows],
        "target": [{"name": "puzzles", "limit": 2}],
        "general": [{"name": "facts", "limit": 2}],
        "train": PLAIN,
        "variants": ["interpolate"],
        "eval": {"everyday": False, "race": False, "rivals": False, "probe_prompts": 0},
    }
    point = run_sweep(sweep, storage=folder / "store")["point"][-1]
    return test_replies(task, export(f"{name}-plain:{point}", folder / f"{name}-plain", storage=folder / "store"))


def swept(name, task, folder):
    """Returns the sweep's own figures for its best point, which is exported even if it is not recommended."""
    overrides = task.settings | {"train.dtype": DTYPE}
    points = run_sweep(task.write(folder, name), overrides=overrides, storage=folder / "store").to_pylist()
    best = next(point for point in points[1:] if point["chosen"])
    export(f"{name}:{best['point']}", folder / name, storage=folder / "store")
    rows = load_results(name, storage=folder / "store", table="benchmarks").to_pylist()
    target = next(row for row in rows if row["point"] == best["point"] and row["role"] == "target")
    figures = {
        key: target[key] for key in ("measure", "score", "score_lo", "score_hi", "constant", "lookup", "few_shot")
    }
    choices = {key: best[key] for key in ("recommended", "step", "alpha")}
    return figures | choices | {"lr": json.loads(best["params"])["lr"]}


def lead_interval(task, ours, theirs):
    """Returns the 95% interval of the difference of two test scores, from resampling the questions."""
    rows = list(zip(ours, theirs, task.questions().values(), strict=True))
    draw = random.Random(0)
    leads = []
    for _ in range(RESAMPLES):
        first, second, references = zip(*draw.choices(rows, k=len(rows)), strict=True)
        leads.append(task.measure(first, references) - task.measure(second, references))
    return np.quantile(leads, [0.025, 0.975]).round(2).tolist()


def figures_of(name, folder):
    task = TASKS[name]()
    sweep = stored(folder / f"{name}-sweep.json", lambda: swept(name, task, folder))
    ours = stored(folder / f"{name}-ours.json", lambda: test_replies(task, folder / name))
    plain = stored(folder / f"{name}-plain.json", lambda: plain_replies(name, task, folder))
    references = list(task.questions().values())
    return {
        "sweep": sweep,
        "test": task.measure(ours, references),
        "plain": task.measure(plain, references),
        "lead_over_plain": lead_interval(task, ours, plain),
        "percent_not_the_tasks": 100 * fmean(not task.is_its_reply(reply) for reply in ours),
        "percent_broken": percent_broken(folder / name, folder / f"{name}-everyday.json"),
    }


def run(rounds, names=TASKS):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("ARENA_STORAGE", scratch))
        figures = {name: figures_of(name, folder) for name in names}
        figures["percent_broken_by_the_base"] = percent_broken(MODEL, folder / "base-everyday.json")
    return {"automatic": figures}


if __name__ == "__main__":
    keep_freed_memory()
    print(json.dumps(run(1, sys.argv[1:]), indent=2))
