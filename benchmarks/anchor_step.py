"""What a KL anchor at its defaults adds to an SFT step of 16 Banking77 rows. Plain and anchored steps take turns."""

import tempfile
import time
from dataclasses import replace

import tiny
from arena_ray.training import loop
from arena_ray.work.train import Training
from benchmarks import inputs
from benchmarks.summary import spread

STEPS_A_ROUND = 3


def seconds_of_steps(job, steps):
    """Yields each step's time when it is asked to take one."""
    learner, examples = loop.new_learner(job, steps), job.store.read_table(job.examples)
    with loop.stepper_of(job, learner, examples, None) as objective:
        for step in range(1, steps + 1):
            started = time.perf_counter()
            objective.step(step, range(16 * step, 16 * step + 16), 1e-4)
            yield time.perf_counter() - started


def run(rounds):
    sweep = {
        "data": {"path": str(inputs.LOCATIONS.find("support/banking77/train.csv")), "holdout": 300},
        "methods": ["lora", "oft"],
        "train": {"batch_size": 16, "anchor": "kl"},
        "lessons": {"count": 32},
    }
    with tempfile.TemporaryDirectory() as folder:
        store, plan = tiny.prepared(sweep, folder)
        results, steps = {}, 1 + STEPS_A_ROUND * rounds
        for training in tiny.pieces(plan, Training):
            tiny.run(store, training.needs)
            sides = (seconds_of_steps(job, steps) for job in (replace(training.job, anchor=None), training.job))
            _, *pairs = zip(*sides, strict=True)  # the first step warms up
            plain, anchored = zip(*pairs, strict=True)
            results[training.job.method_name] = {
                "ratio": sum(anchored) / sum(plain),
                "plain_seconds": spread(plain),
                "anchored_seconds": spread(anchored),
            }
    return {"anchored_step_vs_plain": results}
