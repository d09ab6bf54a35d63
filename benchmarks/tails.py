"""What long-tailed replies cost a node of eight H100s with a 7B model, in GRPO and in scoring.

The stepper, the fleet, the backlog and the feeds are the real ones, in threads. Engines and the trainer only sleep.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from threading import Lock
from types import SimpleNamespace

import numpy as np

from arena_ray.config.loading import load_config
from arena_ray.engines.engine import Request
from arena_ray.training.episodes import Opening
from arena_ray.training.fleet import Fleet
from arena_ray.training.grpo import Course, GrpoStepper
from arena_ray.training.policy_update import Sample
from arena_ray.training.settings import Grpo
from arena_ray.training.weight_sync import Call
from arena_ray.work.backlog import Backlog, Order
from arena_ray.work.serving import Feed, Serving
from benchmarks.scheduler import DISK_BYTES_A_SECOND, MEMORY_BYTES_A_SECOND, gradings
from benchmarks.stand_ins import Model, Sleeper, reply_length

GPUS, PARAMETERS, TRAINING_FLOPS = 8, 7.6e9, 400e12
SYNC_SECONDS, PROMPT_TOKENS = 1.0, 100
SPEED = 10
WARM_UP, STEPS = 3, 12
DECODING = {"at_20000_tokens_a_second": 1 / 20_000, "at_4000_tokens_a_second": 1 / 4_000}
"""Of a full engine. The first is by a count of its arithmetic and its cache's reads. The second is `plan`'s."""


def spend(kind, seconds, useful=0.0):
    time.sleep(seconds / SPEED)


class Prompts:
    """Stands for `GradedPrompts`."""

    def openings(self, row, max_tokens, temperature, seeds, step, steps):
        return [Opening(Request((0,), max_tokens, seed=seed)) for seed in seeds]

    def text(self, row):
        return ""

    def grade(self, row, group, step, steps):
        future = Future()
        future.set_result([Sample(episode.transcript, np.zeros(1), False, 0.0) for episode in group])
        return future


class Trainer:
    """Stands for a `PolicyUpdate` and its `Policy`. Every reply is trained on, by an adapter."""

    kept = 1.0

    def __init__(self, settings, workers):
        length = np.mean([reply_length(seed, settings.max_response_tokens) for seed in range(20_000)])
        tokens = settings.batch_size * settings.group_size * (PROMPT_TOKENS + length)
        self._seconds = tokens * 4 * PARAMETERS / TRAINING_FLOPS / workers

    def __call__(self, groups, rate, anchors):
        spend("training", self._seconds)
        return {"logprob_gap": 0.0}

    def probe(self, transcript):
        return None

    def calls(self, version, in_disk_form):
        return [Call("load", (version, SYNC_SECONDS))]


def seconds_a_step(model, lag, workers, engines):
    settings = Grpo(lag=lag, kept_groups=0)
    trainer = Trainer(settings, workers)
    course = Course(Prompts(), lambda step: range(settings.batch_size), 0, 10**6, 10**6)
    with Fleet(trainer, [Sleeper(model, spend) for _ in range(engines)], lag) as fleet:
        stepper = GrpoStepper(settings, course, fleet, trainer)
        ends = []
        for step in range(1, WARM_UP + STEPS + 1):
            stepper.step(step, 0.0)
            ends.append(time.perf_counter())
    return SPEED * (ends[-1] - ends[WARM_UP - 1]) / STEPS


class DrainingFeed(Feed):
    """Gives an engine nothing until its last batch has ended."""

    def take(self, engines):
        return [] if self.begun else super().take(engines)


def seconds_to_score(model, points, kind_of_feed):
    """Of the paper's math and general benchmarks."""
    sweep = load_config("table2_sft", "paper").sweep
    names = [benchmark.name for benchmark in (*sweep.domains["math"].target, *sweep.general)]
    backlog, lock = Backlog(on_gpu=True), Lock()
    for point in range(points):
        for grading in gradings(model, str(point), names, sweep.eval.shard_size):
            backlog.add(Order(grading.generation).whole())

    def engine(_):
        sleeper = Sleeper(model, spend)
        feed, serving = kind_of_feed(backlog), Serving(None, SimpleNamespace(tools_for=lambda work: sleeper))
        started = time.perf_counter()
        while True:
            with lock:
                if not (feed.begun or backlog):
                    return SPEED * (time.perf_counter() - started)
                batch = feed.begin(feed.take(GPUS))
            feed.deliver(serving.serve(batch))

    with ThreadPoolExecutor(GPUS) as threads:
        return sum(threads.map(engine, range(GPUS)))


def run(rounds):
    """In turn, the same eight GPUs sample and train. With a lag they are split between the two."""
    figures = {}
    for name, seconds_a_token in DECODING.items():
        read, load = (2 * PARAMETERS / speed for speed in (MEMORY_BYTES_A_SECOND, DISK_BYTES_A_SECOND))
        model = Model("7B", seconds_a_token, read, load, 0)
        step = partial(seconds_a_step, model)
        workers = 4 if seconds_a_token < 1e-4 else 2
        in_turn = step(0, GPUS, GPUS)
        grpo = {f"lag_{lag}": in_turn / step(lag, workers, GPUS - workers) for lag in (1, 2)}
        scoring = {}
        for points in (1, 8, 24):
            drained, fed = (seconds_to_score(model, points, kind) for kind in (DrainingFeed, Feed))
            scoring[f"{points}_points"] = drained / fed
        figures[name] = {"grpo": grpo | {"workers": workers, "seconds_in_turn": in_turn}, "scoring": scoring}
        print(name, figures[name], flush=True)
    return {"long_tails": figures}
