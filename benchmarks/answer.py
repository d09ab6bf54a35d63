"""From data files to the best of 4 trials x 6 alphas, against the usual tools. Each side runs once.

The target is Banking77. The general benchmarks are ARC-Easy, PIQA and WinoGrande.
"""

import json
import tempfile
from pathlib import Path
from statistics import fmean

from datasets import load_dataset

import local_tasks
from arena_ray import load_results
from benchmarks.inputs import LOCATIONS
from benchmarks.summary import entry
from benchmarks.whole_runs import timed_sweep, timed_usual_tools

RATES = {"lora": [1e-3, 3e-3], "oft": [5e-4, 1.5e-3]}
ALPHAS = [0.25, 0.4, 0.55, 0.7, 0.85, 1.0]
GENERAL = ("arc_easy", "piqa", "winogrande")
BATCH, REPLY_TOKENS = 16, 24


def banking77(folder, questions):
    """A sample of the test set: as a file for us, and as a task for the harness."""
    rows = load_dataset("csv", data_files=str(LOCATIONS.find("support/banking77/test.csv")), split="train")
    rows.shuffle(0).take(questions).to_json(file := str(folder / "banking77.jsonl"))
    task = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": file}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "category",
        "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": REPLY_TOKENS},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    return file, local_tasks.write(folder, "banking77", task)


def against_their_pick(storage, pick):
    """`pick` is the peer's best point, as its method, learning rate and alpha."""
    rows = load_results("answer", storage=storage).to_pylist()
    points = {(x["method"], json.loads(x["params"]).get("lr"), x["alpha"]): x for x in rows}
    ours = next(point for point, row in points.items() if row["recommended"])
    return {"our_pick": ours, "peer_pick": pick, "peer_pick_is_a_contender": points[pick]["contender"]}


def run(rounds, questions=128, steps=16):
    with tempfile.TemporaryDirectory() as scratch:
        folder, data = Path(scratch), str(LOCATIONS.find("support/banking77/train.csv"))
        test_file, test_task = banking77(folder, questions)
        general = [
            {"harness": local_tasks.validation_set(LOCATIONS.find("harness"), folder, name, questions)}
            for name in GENERAL
        ]
        training = {"steps": steps, "batch_size": BATCH}
        trials = {
            f"{folder}/{method}-{rate}": {"method": method, "lr": rate, **training}
            for method, rates in RATES.items()
            for rate in rates
        }
        tasks = [{"harness": test_task, "chat": True}, *general]
        peer, points = timed_usual_tools({"data": data, "adapters": trials, "alphas": ALPHAS, "tasks": tasks}, folder)
        best = max(points[1:], key=lambda x: x["scores"]["banking77"] + fmean(x["scores"][name] for name in GENERAL))
        pick = trials[best["adapter"]]["method"], trials[best["adapter"]]["lr"], best["alpha"]

        options = {"lora": {"dropout": 0.0}, "oft": {}}
        sweep = {
            "name": "answer",
            "data": data,
            "target": [test_file],
            "general": general,
            "methods": [{"name": name, "train": {"lr": rates}, **options[name]} for name, rates in RATES.items()],
            "train": training,
            "variants": [{"name": "interpolate", "alpha": ALPHAS}],
        }
        evaluation, storage = {"max_tokens": REPLY_TOKENS, "shard_size": max(1, questions // 8)}, folder / "store"
        raced = timed_sweep(sweep | {"eval": evaluation | {"race": True}}, storage)
        result = entry([raced], [peer], slot_seconds=raced["slot_seconds"], **against_their_pick(storage, pick))

        # The same store, so this adds the answers that the race left out. The sum counts Ray's start twice.
        rest = timed_sweep(sweep | {"eval": evaluation | {"race": False}}, storage)
        both = {"seconds": raced["seconds"] + rest["seconds"], "peak_gib": max(raced["peak_gib"], rest["peak_gib"])}
        result["without_racing"] = entry([both], [peer], **against_their_pick(storage, pick))
        return {"answer_vs_peers": result | {"questions": questions, "steps": steps}}
