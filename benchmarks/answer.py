"""The same trials, points and questions, by a sweep and by the usual tools. There is no race, so the work is equal.

The target is eight intents of Banking77. The general benchmarks are ARC-Easy and PIQA.
"""

import json
import tempfile
from pathlib import Path

from arena_ray import load_results
from benchmarks import harness_tasks, inputs
from benchmarks.summary import entry
from benchmarks.whole_runs import timed, timed_usual_tools

RATES, ALPHAS = {"lora": 2e-3, "oft": 7e-4}, [0.4, 0.7, 1.0]
TRAINING = {"steps": 24, "batch_size": 8}
QUESTIONS, REPLY_TOKENS, GENERAL = 48, 16, ("arc_easy", "piqa")
HEADER = "text", "category"


def one_round(folder):
    """Each side's lap, with its target score at each point."""
    rows = inputs.tickets(every=10)
    test = inputs.write_csv(folder / "test.csv", HEADER, rows[:QUESTIONS])
    data = inputs.write_csv(folder / "train.csv", HEADER, rows[QUESTIONS:])
    sets = inputs.LOCATIONS.find("harness")
    general = [{"harness": harness_tasks.validation_set(sets, folder, name, QUESTIONS)} for name in GENERAL]

    options = {"lora": {"dropout": 0.0}, "oft": {}}
    only_scores = {"limit": None, "probe_prompts": 0, "probabilities": False, "everyday": False, "race": False}
    sweep = {
        "model": inputs.MODEL,
        "data": data,
        "target": [{"path": test, "max_tokens": REPLY_TOKENS}],
        "general": general,
        "methods": [{"name": name, "train": {"lr": rate}, **options[name]} for name, rate in RATES.items()],
        "train": TRAINING | {"anchor": "none"},
        "variants": [{"name": "interpolate", "alpha": ALPHAS}],
        "eval": only_scores,
        "analysis": {"spectra": False},
    }
    (file := folder / "answer.yaml").write_text(json.dumps(sweep))
    ours = timed("arena_ray.sweep", file, "--storage", folder / "store")
    ours["target"] = load_results("answer", storage=folder / "store")["target"].to_pylist()

    job = {"data": data, "trials": [{"method": name, "lr": rate, **TRAINING} for name, rate in RATES.items()]}
    job["tasks"] = [{"harness": harness_tasks.replying(folder, test, HEADER, REPLY_TOKENS), "chat": True}, *general]
    theirs, points = timed_usual_tools(job | {"alphas": ALPHAS}, folder)
    return ours, theirs | {"target": [point["scores"]["test"] for point in points]}


def run(rounds):
    laps = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            laps.append(one_round(Path(folder)))
    ours, theirs = zip(*laps, strict=True)
    targets = {"our_targets": ours[-1]["target"], "peer_targets": theirs[-1]["target"]}
    return {"answer_vs_peers_equal_work": entry(ours, theirs, **targets)}
