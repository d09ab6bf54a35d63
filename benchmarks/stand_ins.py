"""Work that sleeps for as long as an H100 would take, on a clock that runs `SPEED` times as fast. No torch here.

Each piece logs the slot-seconds that it held and, of those, the ones that a full GPU would have needed.
"""

import json
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pyarrow as pa
import ray

from arena_ray.work.work import PointWork, Work

SPEED = 60
BATCH = 256


def spend(store, kind, seconds, slots=1, useful=0.0):
    time.sleep(seconds / SPEED)
    store.write(f"log/{uuid4().hex}", json.dumps([kind, slots * seconds, slots * useful, time.time()]).encode())


@dataclass(frozen=True)
class Model:
    name: str
    seconds_a_token: float
    """Of generation, on a full engine."""
    seconds_a_step: float
    """Of decoding, however few sequences are left: the time to read the weights once."""
    seconds_to_load: float
    engine_start: float


class _Marked:
    def is_done(self, store):
        return store.read(self.name) is not None


@dataclass(frozen=True)
class SleepingTraining(_Marked, Work):
    key: str
    gpu_seconds: float
    start_seconds: float

    runs_on = "workers"
    trained = SimpleNamespace(method=None)
    tools = None

    @property
    def config(self):
        return {"name": self.key}

    @property
    def name(self):
        return f"trained/{self.key}"

    def run(self, store, workers):
        spend(store, "starting jobs", self.start_seconds, workers)
        spend(store, "training", self.gpu_seconds / workers, workers, useful=self.gpu_seconds / workers)
        store.write(self.name, b"")


def fit(training, store, slot, resources, on_step, say):
    """It reserves a job's slots on one node, as Ray Train does, and starts no process in them."""
    group = ray.util.placement_group([slot.resources()] * resources.workers, "STRICT_PACK")
    group.wait(24 * 3600)
    training.run(store, resources.workers)
    ray.util.remove_placement_group(group)


@dataclass(frozen=True)
class SleepingGeneration(_Marked, PointWork):
    model: Model
    key: str
    shard: str
    questions: int
    samples: int
    max_tokens: int
    trained_by: tuple

    @property
    def name(self):
        return f"generated/{self.key}/{self.shard}"

    @property
    def needs(self):
        return self.trained_by

    @property
    def point(self):
        return self.key

    @property
    def tools_key(self):
        return self.model

    @property
    def division(self):
        return self.questions, self.samples * self.max_tokens

    @contextmanager
    def tools(self, store):
        spend(store, "starting engines", self.model.engine_start)
        yield {}

    def run(self, store, tools):
        self.save(store, self.run_parts(store, tools, [(self, range(self.questions))]))

    @staticmethod
    def run_parts(store, tools, parts):
        """Replies take any share of their limit. The last batch ends slowly, as its sequences end one by one."""
        first, _ = parts[0]
        if tools.get("held") != first.key:
            spend(store, "loading points", first.model.seconds_to_load)
            tools["held"] = first.key
        lengths = np.concatenate(
            [(np.arange(count := len(numbers) * x.samples) + 0.5) / count * x.max_tokens for x, numbers in parts]
        )
        last = np.random.default_rng(0).permutation(lengths[lengths >= lengths.max() / 8])[:BATCH]
        live = (last[:, None] > np.arange(last.max())).sum(0)
        idle = np.maximum(0, first.model.seconds_a_step - live * first.model.seconds_a_token).sum()
        useful = float(lengths.sum()) * first.model.seconds_a_token
        spend(store, "generation", useful + float(idle), useful=useful)
        return [pa.table({}) for _ in parts]

    def save(self, store, tables):
        store.write(self.name, b"")


@dataclass(frozen=True)
class NoGrading(_Marked, Work):
    generation: SleepingGeneration

    runs_on = "graders"
    tools_key = None

    def tools(self, store):
        return nullcontext()

    @property
    def name(self):
        return f"graded/{self.generation.name}"

    @property
    def point(self):
        return self.generation.point

    @property
    def needs(self):
        return (self.generation,)

    def run(self, store, tools):
        store.write(self.name, b"")
