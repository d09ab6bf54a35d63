"""The real scheduler on the shape of `table2_sft`: four nodes that declare eight GPUs each, and work that sleeps.

It takes about 25 minutes, in which the processor is mostly idle. Ray's own delays are real, and so count sixtyfold.
"""

import json
import math
import os
import secrets
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import ray
from huggingface_hub.constants import HF_HOME
from ray.cluster_utils import Cluster

from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.connection import connect, private_environment
from arena_ray.cluster.workers import run_on_workers
from arena_ray.config import grid
from arena_ray.config.loading import load_config
from arena_ray.runners.on_ray import RayRunner
from arena_ray.store.files import Store
from arena_ray.tasks.catalog import BENCHMARKS, SIZES
from arena_ray.work.cost import REPLY_SHARE, Rates
from arena_ray.work.engines import EngineSpec
from arena_ray.work.graph import Graph
from benchmarks import inputs, stand_ins
from benchmarks.stand_ins import SPEED, Model, NoGrading, SleepingGeneration, SleepingTraining

NODES, GPUS = 4, 8
PARAMETERS = {"Qwen/Qwen2.5-7B": 7.6e9, "meta-llama/Llama-3.2-3B-Instruct": 3.2e9}
TRAINING_TOKENS = {"math": 780 * 256 * 4000, "medical": 364 * 256 * 2000}  # steps x rows x an assumed length
UNLISTED_SIZE = 700  # assumed, for the four medical benchmarks whose size the catalogue does not have
MEMORY_BYTES_A_SECOND, DISK_BYTES_A_SECOND = 2.5e12, 1e9


def measured_starts(store):
    """Seconds from asking for a Ray Train job, or for a vLLM engine of the 135M model, until it can work."""
    source, seconds = inputs.source(), {}

    def load_the_model():
        import peft  # noqa: F401

        EngineSpec("transformers", "float32", source, True, 1024).start()

    def start_vllm():
        EngineSpec("vllm", "float32", source, True, 1024).start()

    starts = {
        "job": lambda: run_on_workers(load_the_model, store, Slot(1, 0), 1, {}),
        "engine": lambda: ray.get(ray.remote(max_calls=1)(start_vllm).remote()),
    }
    for name, start in starts.items():
        started = time.perf_counter()
        start()
        seconds[name] = time.perf_counter() - started
    return seconds


def shape(sweep, starts):
    """The work, and the GPU-hours that `plan` reckons for its trials."""
    rates, models, bases, work, planned = Rates(400e12, 60e12), {}, set(), [], 0.0
    for name, count in PARAMETERS.items():
        step, load = (2 * count / speed for speed in (MEMORY_BYTES_A_SECOND, DISK_BYTES_A_SECOND))
        models[name] = Model(name, 2 * count / rates.generation_flops, step, load, starts["engine"] + load)
    for number, cell in enumerate(grid.cells(sweep)):
        model, domain, key = models[cell.subject.model], cell.subject.domain, f"trial-{number}"
        names = [benchmark.name for benchmark in (*sweep.domains[domain].target, *sweep.general)]
        if (model, domain) not in bases:
            bases.add((model, domain))
            work += gradings(model, f"base-{number}", names, sweep.eval.shard_size)
        flops = TRAINING_TOKENS[domain] * PARAMETERS[model.name] * cell.method.flops_per_weight
        training = SleepingTraining(key, flops / rates.training_flops, starts["job"] + model.seconds_to_load)
        work += [training, *(own := gradings(model, key, names, sweep.eval.shard_size, training))]
        tokens = REPLY_SHARE * sum(math.prod(x.generation.division) for x in own)
        planned += (training.gpu_seconds + tokens * model.seconds_a_token) / 3600
    return work, planned


def gradings(model, key, benchmarks, shard_size, *trained_by):
    found = []
    for name in benchmarks:
        entry, size = BENCHMARKS[name], SIZES.get(name, UNLISTED_SIZE)
        for start in range(0, size, shard_size):
            asked = min(shard_size, size - start), entry.samples, entry.max_tokens
            found.append(NoGrading(SleepingGeneration(model, key, f"{name}-{start}", *asked, trained_by)))
    return found


@contextmanager
def local_nodes(cpus):
    """With a head that has no CPU."""
    memory = {"object_store_memory": 2**27}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory})
    try:
        for _ in range(NODES):
            cluster.add_node(num_cpus=cpus, num_gpus=GPUS, **memory)
        os.environ["RAY_ADDRESS"] = cluster.address
        yield
    finally:
        cluster.shutdown()


def run_sweep(sweep, store):
    """Returns the measured starts, and the GPU-hours that were planned."""
    with local_nodes(GPUS * int(sweep.resources.cpus)), connect():
        starts = measured_starts(store)
        work, planned = shape(sweep, starts)
        with RayRunner(store, sweep.resources, "tune", stand_ins.fit) as runner:
            runner.run(graph := Graph(store, work))
    assert not any(graph.outcomes.values()) and not Graph(store, work), graph.outcomes
    return starts, planned


def run(rounds):
    sweep = load_config("table2_sft", "paper").sweep
    with tempfile.TemporaryDirectory() as folder:
        (store := Store(f"{folder}/store")).create()
        (token := Path(folder, "token")).write_text(secrets.token_hex(32))
        own = {"HF_HOME": HF_HOME, "RAY_AUTH_TOKEN_PATH": str(token), "OMP_NUM_THREADS": "1"}
        # In a fresh process, since Ray reads its token and its address only once.
        with (
            patch.dict(os.environ, private_environment(Path(folder)) | own),
            ProcessPoolExecutor(1, get_context("spawn")) as fresh,
        ):
            starts, planned = fresh.submit(run_sweep, sweep, store).result()
        log = [json.loads(store.read(name)) for name in store.sizes("log")]
    held, useful = Counter(), sum(useful for _, _, useful, _ in log) / 3600
    for kind, seconds, _, _ in log:
        held[kind] += seconds / 3600
    ends = [end for *_, end in log]
    hours = NODES * GPUS * (max(ends) - min(ends)) * SPEED / 3600
    figures = {"ratio": (held["training"] + held["generation"]) / hours, "share_at_full_rate": useful / hours}
    figures |= {"gpu_hours": hours, "planned_gpu_hours": planned, "held_gpu_hours": dict(held), "start_seconds": starts}
    return {"cluster_busy_share": figures}
