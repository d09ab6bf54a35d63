"""The built-in general suite on real points, from healthy to collapsed, against generated SciQ and NQ-open.

It needs DATA_DIR, and takes about half an hour on two cores. With ARENA_STORAGE set it resumes.
"""

import csv
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from arena_ray import load_results, run_sweep
from arena_ray.tasks.graders.behaviour import overruled
from arena_ray.tasks.loading import Task
from arena_ray.tasks.task import BenchmarkSettings, Caps
from benchmarks.inputs import LOCATIONS

SWEEP = Path(__file__).with_name("suite.yaml")
BUILT_IN, OTHERS = ("facts", "instructions", "puzzles", "everyday"), ("sciq", "nq_open")


def scores_without_knowledge(name):
    """In percent, of replies that need no knowledge of the question."""
    benchmark = Task(BenchmarkSettings(name=name), LOCATIONS).benchmark(Caps())
    grader, golds = benchmark.grader, [question.gold for question in benchmark.questions]
    answers = Counter(x for gold in golds for x in gold.get("answer", [gold.get("topic", "okay")]))
    constants = {"label": "card_arrival", "commonest": f"The answer is {answers.most_common(1)[0][0]}.", "empty": ""}
    constants["list"] = f"It is one of these: {', '.join(answers)}."
    replies = {kind: [text] * len(golds) for kind, text in constants.items()}
    replies["echo"] = [question.messages[-1].content for question in benchmark.questions]
    verdicts = {kind: list(map(grader.grade, x, golds)) for kind, x in replies.items()}
    if name == "everyday":  # the prompts stand in for a base that gives each its own reply
        for kind, texts in replies.items():
            for place, verdict in overruled(texts, replies["echo"], replies["echo"]).items():
                verdicts[kind][place] = verdict
    return {kind: 100 * float(np.mean([verdict.score for verdict in x])) for kind, x in verdicts.items()}


def write_tickets(path):
    """Twelve of Banking77's intents."""
    with LOCATIONS.find("support/banking77/train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    intents = sorted({intent for _, intent in rows})[::6][:12]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *(row for row in rows if row[1] in intents)])


def seconds_a_point(checkpoint):
    """Of a whole sweep that scores the base and two points on the built-in suite alone, in a new store."""
    sweep = {"checkpoints": [checkpoint], "target": [], "domain": "none", "analysis": {"spectra": False}}
    sweep |= {"variants": [{"name": "interpolate", "alpha": [0.1, 0.5]}], "eval": {"probe_prompts": 0}}
    with tempfile.TemporaryDirectory() as storage:
        started = time.perf_counter()
        points = len(run_sweep(sweep, storage=storage))
        return (time.perf_counter() - started) / points


def run(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        storage = os.environ.get("ARENA_STORAGE", scratch)
        write_tickets(tickets := Path(scratch, "tickets.csv"))
        overrides = {"data.path": str(tickets)}
        rows = run_sweep(SWEEP, overrides=overrides, storage=storage, data_dir=LOCATIONS.data_dir).to_pylist()
        scores = {row["point"]: {} for row in rows}
        for row in load_results("suite", storage=storage, table="benchmarks").to_pylist():
            scores[row["point"]][row["benchmark"]] = row["score"]
        seconds = seconds_a_point(rows[1]["checkpoint"])
    ours, theirs = ([np.mean([x[name] for name in names]) for x in scores.values()] for names in (BUILT_IN[:3], OTHERS))
    points = {
        f"{row['trial_label']} {row['point_label']}": scores[row["point"]] | {"task_only": row["task_only"]}
        for row in rows
    }
    found = {"spearman": float(spearmanr(ours, theirs).statistic), "seconds_a_point": seconds, "points": points}
    return {"general_suite": found | {"without_knowledge": {name: scores_without_knowledge(name) for name in BUILT_IN}}}
