"""Ten alphas of a LoRA on ARC-Easy, PIQA and five-shot MMLU, against lm-evaluation-harness. Each side runs once."""

import tempfile
from pathlib import Path

import local_tasks
from arena_ray import load_results
from benchmarks import inputs
from benchmarks.summary import entry
from benchmarks.whole_runs import timed_sweep, timed_usual_tools

ALPHAS = [x / 10 for x in range(1, 11)]


def run(rounds, questions=48):
    """Each of the three benchmarks has so many questions."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, data = Path(scratch), inputs.LOCATIONS.find("harness")
        inputs.perturbed("lora").save_pretrained(adapter := f"{folder}/adapter")
        tasks = [
            {"harness": local_tasks.validation_set(data, folder, "arc_easy", questions)},
            {"harness": local_tasks.validation_set(data, folder, "piqa", questions)},
            {"harness": local_tasks.mmlu(data, folder, questions // len(local_tasks.SUBJECTS)), "shots": 5},
        ]
        peer, points = timed_usual_tools({"adapters": {adapter: None}, "alphas": ALPHAS, "tasks": tasks}, folder)
        sweep = {
            "name": "harness",
            "checkpoints": [adapter],
            "target": tasks[:1],
            "general": tasks[1:],
            "variants": [{"name": "interpolate", "alpha": ALPHAS}],
            "eval": {},
        }
        ours = timed_sweep(sweep, storage := folder / "store")
        alphas = {row["point"]: row["alpha"] or 0.0 for row in load_results("harness", storage=storage).to_pylist()}
        rows = load_results("harness", storage=storage, table="benchmarks").to_pylist()
    theirs = {point["alpha"]: point["scores"] for point in points}
    same = [abs(row["score"] - theirs[alphas[row["point"]]][row["benchmark"]]) < 1e-6 for row in rows]
    return {"harness_vs_lm_eval": entry([ours], [peer], same_scores=f"{sum(same)} of {len(same)}")}
