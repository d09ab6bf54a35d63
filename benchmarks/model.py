"""From a CSV file to an exported model: `arena-ray sweep FILE --out DIR`, against a capable user of the usual tools.

That user holds out a fifth of the rows, and trains LoRA at three rates for TRL's three epochs. They try three alphas of
the best on those rows and on ARC-Easy. Off the clock, both models then answer other rows of the task and two
general benchmarks, which neither side saw. Each round draws another file, since one file's scores say little.

Our cache starts empty. So the first file pays for the base's replies to the built-in prompts, and later files do not.
"""

import os
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from arena_ray import load_results, run_sweep
from benchmarks import harness_tasks, inputs, user_tasks
from benchmarks.summary import entry
from benchmarks.whole_runs import timed, timed_usual_tools

ROWS, HELD_OUT = 240, 48
RATES, ALPHAS, EPOCHS, BATCH = [2e-4, 7e-4, 2e-3], [0.5, 0.75, 1.0], 3, 8
GENERAL_QUESTIONS = 128
SIDES = "base", "ours", "peer"


@dataclass(frozen=True)
class Job:
    """A task, with the rows that its files are drawn from and those that it is tested on."""

    header: tuple[str, str]
    pool: list[tuple[str, str]]
    test: list[tuple[str, str]]
    reply_tokens: int
    metric: str


def labels():
    """Eight intents of Banking77."""
    pool, test = (inputs.tickets(every=10, split=split) for split in ("train", "test"))
    return Job(("text", "category"), pool, test, 16, "exact_match")


def long_replies():
    """E2E's descriptions of restaurants, one for each input."""
    restaurants = user_tasks.restaurants()
    rows = list({row["mr"]: row["ref"] for row in restaurants.rows + restaurants.test_rows}.items())
    return Job(("prompt", "response"), rows[:-100], rows[-100:], 80, "chrf")


def ours(job, rows, folder):
    file = inputs.write_csv(folder / "rows.csv", job.header, rows)
    return timed("arena_ray.sweep", file, "--out", folder / "ours", "--storage", folder / "store")


def theirs(job, rows, folder):
    held_out = inputs.write_csv(folder / "held_out.csv", job.header, rows[:HELD_OUT])
    target = harness_tasks.replying(folder, held_out, job.header, job.reply_tokens, job.metric)
    general = harness_tasks.validation_set(inputs.LOCATIONS.find("harness"), folder, "arc_easy", GENERAL_QUESTIONS)
    training = {"method": "lora", "steps": EPOCHS * (ROWS - HELD_OUT) // BATCH, "batch_size": BATCH}
    described = {
        "data": inputs.write_csv(folder / "train.csv", job.header, rows[HELD_OUT:]),
        "trials": [training | {"lr": rate} for rate in RATES],
        "tasks": [{"harness": target, "chat": True, "metric": job.metric}, {"harness": general}],
        "alphas": ALPHAS,
        "out": str(folder / "peer"),
    }
    return timed_usual_tools(described, folder)[0]


def unseen_scores(job, folder, storage):
    """By side and benchmark."""
    test = inputs.write_csv(folder / "test.csv", job.header, job.test)
    sweep = {
        "name": "unseen",
        "checkpoints": [{"path": str(folder / side), "base": inputs.MODEL} for side in ("ours", "peer")],
        "target": [{"path": test, "max_tokens": job.reply_tokens}],
        "general": inputs.short_answers(sciq=256, nq_open=128, max_tokens=20),
        "engine_dtype": inputs.DTYPE,
        "eval": {"limit": None, "probe_prompts": 0, "probabilities": False},
        "analysis": {"spectra": False},
    }
    points = run_sweep(sweep, storage=storage, data_dir=inputs.LOCATIONS.data_dir).to_pylist()
    scores = load_results("unseen", storage=storage, table="benchmarks").to_pylist()
    return {
        side: {row["benchmark"]: row["score"] for row in scores if row["point"] == point["point"]}
        for side, point in zip(SIDES, points, strict=True)
    }


def compare(job, rounds, storage):
    laps, scores = [], []
    for number in range(rounds):
        rows = random.Random(number).sample(job.pool, ROWS)
        with tempfile.TemporaryDirectory() as folder:
            laps.append([side(job, rows, Path(folder)) for side in (ours, theirs)])
            scores.append(unseen_scores(job, Path(folder), storage))
    means = {side: {name: fmean(x[side][name] for x in scores) for name in scores[0][side]} for side in SIDES}
    return entry(*zip(*laps, strict=True), scores=means)


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, ARENA_CACHE=f"{scratch}/cache"):
        storage = f"{scratch}/store"
        return {"model_vs_peers": {job.__name__: compare(job(), rounds, storage) for job in (labels, long_replies)}}
