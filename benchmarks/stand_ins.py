"""Work that sleeps for as long as an H100 would take, on a clock that runs `SPEED` times as fast.

Each piece logs the slot-seconds that it held and, of those, the ones that a full GPU would have needed.
"""

import json
import math
import random
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace
from uuid import uuid4

import pyarrow as pa
import ray

from arena_ray.engines.engine import Engine, Request
from arena_ray.store.keys import seed_of
from arena_ray.training.episodes import Episodes, Opening
from arena_ray.work.work import PointWork, Work

SPEED = 60
BATCH = 256
LEAST_SLEEP = 2.0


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


class SleepingEngine(Engine):
    """Batches as vLLM does. A step takes as long as reading the weights once, or as its tokens' arithmetic.

    A reply's length is drawn from its seed and is only slept: one token comes back.
    """

    max_length = 2**20
    _begin_load = _receive = _end_load = _score = None

    def __init__(self, model, wait):
        """`wait` takes some seconds, and those of them that a full GPU would have needed."""
        super().__init__()
        self._model, self._wait = model, wait
        self._tokens_left = {}

    def _submit(self, ticket, request):
        self._tokens_left[ticket] = reply_length(request.seed, request.max_tokens)

    def _cancel(self, tickets):
        self._tokens_left.clear()

    def _step(self):
        """Goes on to the end of the next reply."""
        running = list(islice(self._tokens_left, BATCH))
        steps = min(self._tokens_left[ticket] for ticket in running)
        useful = steps * len(running) * self._model.seconds_a_token
        self._wait(max(useful, steps * self._model.seconds_a_step), useful)
        for ticket in running:
            self._tokens_left[ticket] -= steps
        ended = [ticket for ticket in running if not self._tokens_left[ticket]]
        for ticket in ended:
            del self._tokens_left[ticket]
        return [(ticket, [0], [0.0]) for ticket in ended]


def reply_length(seed, limit):
    """Log-normal, with a median of a twelfth of the limit. One reply in a thousand reaches the limit."""
    return int(min(limit, max(1, random.Random(seed).lognormvariate(math.log(limit / 12), 0.8))))


class Sleeper:
    """Stands for a `Generator`. Short waits are added up, since a sleep overruns."""

    takes_disk_form = False

    def __init__(self, model, spend):
        self.engine = SleepingEngine(model, self._wait)
        self.episodes = Episodes(self.engine)
        self.play = self.episodes.play
        self._spend = spend
        self._owed = self._useful = 0.0

    def _wait(self, seconds, useful):
        self._owed += seconds
        self._useful += useful
        if self._owed > LEAST_SLEEP or len(self.episodes) <= 1:
            self._spend("generation", self._owed, useful=self._useful)
            self._owed = self._useful = 0.0

    @property
    def has_room(self):
        return len(self.episodes) <= BATCH

    def load(self, version, seconds):
        if self.engine.version != version:
            self._spend("loading weights", seconds)
            self.engine.version = version

    def get_ready(self):
        pass

    def sleep(self):
        self.engine.sleep()


class _Marked:
    def is_done(self, store):
        return store.read(self.name) is not None


@dataclass(frozen=True)
class SleepingTraining(_Marked, Work):
    key: str
    gpu_seconds: float
    start_seconds: float

    runs_on = "workers"
    trained = SimpleNamespace(method=None, settings=None)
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


def fit(training, site, on_step, say):
    """It reserves a job's slots on one node, as Ray Train does, and starts no process in them."""
    group = ray.util.placement_group([site.slot.resources()] * site.resources.workers, "STRICT_PACK")
    group.wait(24 * 3600)
    training.run(site.store, site.resources.workers)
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
        yield Sleeper(self.model, partial(spend, store))

    def run(self, store, tools):
        raise NotImplementedError("a runner serves it in parts")

    def begin(self, store, tools, questions, on_end):
        tools.load(self.key, self.model.seconds_to_load)
        seeds = [seed_of(self.shard, number, sample) for number in questions for sample in range(self.samples)]
        ended = []

        def on_episode(episode):
            ended.append(episode)
            if len(ended) == len(seeds):
                on_end(pa.table({}))

        for seed in seeds:
            tools.episodes.begin(Opening(Request((0,), self.max_tokens, seed=seed)), on_episode)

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
