"""From a CSV file to an exported model: `arena-ray sweep FILE --out DIR`, against a capable user of the usual tools.

That user holds out a fifth of the rows, and trains LoRA at three rates for TRL's three epochs. They try three alphas of
the best on those rows and on ARC-Easy. Off the clock, both models then answer questions that neither side saw.
"""

import tempfile
from pathlib import Path

from arena_ray import load_results, run_sweep
from benchmarks import harness_tasks, inputs
from benchmarks.summary import entry
from benchmarks.whole_runs import timed, timed_usual_tools

ROWS, HELD_OUT, TEST_ROWS = 240, 48, 200
RATES, ALPHAS, EPOCHS, BATCH = [2e-4, 7e-4, 2e-3], [0.5, 0.75, 1.0], 3, 8
GENERAL_QUESTIONS, REPLY_TOKENS = 128, 16
HEADER = "text", "category"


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


def unseen_scores(rows, folder):
    """By side and benchmark."""
    sweep = {
        "name": "unseen",
        "checkpoints": [{"path": str(folder / side), "base": inputs.MODEL} for side in ("ours", "peer")],
        "target": [{"path": inputs.write_csv(folder / "test.csv", HEADER, rows), "max_tokens": REPLY_TOKENS}],
        "general": inputs.short_answers(sciq=256, nq_open=128, max_tokens=20),
        "eval": {"limit": None, "probe_prompts": 0, "probabilities": False},
        "analysis": {"spectra": False},
    }
    points = run_sweep(sweep, storage=folder / "store", data_dir=inputs.LOCATIONS.data_dir)["point"].to_pylist()
    scores = load_results("unseen", storage=folder / "store", table="benchmarks").to_pylist()
    return {
        side: {row["benchmark"]: row["score"] for row in scores if row["point"] == point}
        for side, point in zip(("base", "ours", "peer"), points, strict=True)
    }


def run(rounds):
    """Every round makes the same two models, so only the last round's are scored."""
    rows, laps = inputs.tickets(every=10), []
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(rounds):
            (folder := Path(scratch, str(number))).mkdir()
            laps.append([side(rows[:ROWS], folder) for side in (ours, theirs)])
        scores = unseen_scores(rows[ROWS : ROWS + TEST_ROWS], folder)
    return {"model_vs_peers": entry(*zip(*laps, strict=True), scores=scores)}
