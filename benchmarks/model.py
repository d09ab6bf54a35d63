"""From a CSV file to an exported model: `arena-ray sweep FILE --out DIR`, against a capable user of the usual tools.

That user holds out a fifth of the rows, and trains LoRA at three rates for TRL's three epochs. They try three alphas of
the best on those rows and on ARC-Easy. Off the clock, both models then answer Banking77's test split and two general
benchmarks, which neither side saw. Each round draws another file, since one file's scores say little.
"""

import random
import tempfile
from pathlib import Path
from statistics import fmean

from arena_ray import load_results, run_sweep
from benchmarks import harness_tasks, inputs
from benchmarks.summary import entry
from benchmarks.whole_runs import timed, timed_usual_tools

ROWS, HELD_OUT = 240, 48
RATES, ALPHAS, EPOCHS, BATCH = [2e-4, 7e-4, 2e-3], [0.5, 0.75, 1.0], 3, 8
GENERAL_QUESTIONS, REPLY_TOKENS = 128, 16
HEADER, SIDES = ("text", "category"), ("base", "ours", "peer")


def ours(rows, folder):
    file = inputs.write_csv(folder / "tickets.csv", HEADER, rows)
    return timed("arena_ray.sweep", file, "--out", folder / "ours", "--storage", folder / "store")


def theirs(rows, folder):
    held_out = inputs.write_csv(folder / "held_out.csv", HEADER, rows[:HELD_OUT])
    training = {"method": "lora", "steps": EPOCHS * (ROWS - HELD_OUT) // BATCH, "batch_size": BATCH}
    general = harness_tasks.validation_set(inputs.LOCATIONS.find("harness"), folder, "arc_easy", GENERAL_QUESTIONS)
    job = {
        "data": inputs.write_csv(folder / "train.csv", HEADER, rows[HELD_OUT:]),
        "trials": [training | {"lr": rate} for rate in RATES],
        "tasks": [
            {"harness": harness_tasks.labelling(folder, held_out, REPLY_TOKENS), "chat": True},
            {"harness": general},
        ],
        "alphas": ALPHAS,
        "out": str(folder / "peer"),
    }
    return timed_usual_tools(job, folder)[0]


def unseen_scores(test, folder, storage):
    """By side and benchmark."""
    sweep = {
        "name": "unseen",
        "checkpoints": [{"path": str(folder / side), "base": inputs.MODEL} for side in ("ours", "peer")],
        "target": [{"path": test, "max_tokens": REPLY_TOKENS}],
        "general": inputs.short_answers(sciq=256, nq_open=128, max_tokens=20),
        "eval": {"limit": None, "probe_prompts": 0, "probabilities": False},
        "analysis": {"spectra": False},
    }
    points = run_sweep(sweep, storage=storage, data_dir=inputs.LOCATIONS.data_dir).to_pylist()
    scores = load_results("unseen", storage=storage, table="benchmarks").to_pylist()
    return {
        side: {row["benchmark"]: row["score"] for row in scores if row["point"] == point["point"]}
        | {"no_label": point["target_no_answer"]}
        for side, point in zip(SIDES, points, strict=True)
    }


def run(rounds):
    pool, laps, scores = inputs.tickets(every=10), [], []
    with tempfile.TemporaryDirectory() as scratch:
        test = inputs.write_csv(Path(scratch, "test.csv"), HEADER, inputs.tickets(every=10, split="test"))
        for number in range(rounds):
            (folder := Path(scratch, str(number))).mkdir()
            rows = random.Random(number).sample(pool, ROWS)
            laps.append([side(rows, folder) for side in (ours, theirs)])
            scores.append(unseen_scores(test, folder, Path(scratch, "unseen")))
    means = {side: {name: fmean(x[side][name] for x in scores) for name in scores[0][side]} for side in SIDES}
    by_round = {side: [round(x[side]["test"], 1) for x in scores] for side in SIDES[1:]}
    return {"model_vs_peers": entry(*zip(*laps, strict=True), scores=means, task_by_round=by_round)}
