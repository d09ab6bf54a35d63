"""An OFT policy's weights to an engine actor: the adapter alone, against merging and sending every weight."""

import torch

from actors.engine import Request
from arena_ray.cluster.connection import connect
from arena_ray.methods import METHODS
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.models.weights import Weights, buckets
from arena_ray.training.learner import Learner
from arena_ray.training.rollout import BUCKET_BYTES, Rollouts
from arena_ray.training.settings import Grpo
from arena_ray.updates.merge import Merge
from arena_ray.work.engines import EngineSpec
from benchmarks import inputs
from benchmarks.summary import entry
from benchmarks.turns import alternate


def send_dense(learner, actor):
    """With our block-by-block merge, which is faster than peft's."""
    base, sent = Weights.of_model(inputs.source().folder()), 0
    updates = learner.method.read(learner.method.snapshot(learner.model), base)
    actor.begin_load()
    for bucket in buckets(Merge(base, updates, torch.float32), BUCKET_BYTES):
        actor.receive(bucket)
        sent += sum(tensor.nbytes for tensor in bucket.values())
    actor.end_load("dense")
    return sent


def side(clock, dense, rounds):
    learner = Learner(load_decoder(inputs.folder(), torch.float32, default_device()), METHODS["oft"](), Grpo(), 1)
    torch.manual_seed(0)
    for parameter in learner.optimizer.parameters.values():
        parameter.data.normal_(std=2e-3)
    with connect():
        from arena_ray.cluster.rollout import RolloutActor

        actor = RolloutActor(EngineSpec("transformers", "float32", inputs.source(), True, 1024))
        for _ in range(rounds):
            rollouts = Rollouts(learner, actor, Weights.of_model(inputs.source().folder()), torch.float32)
            clock.start()
            sent = send_dense(learner, actor) if dense else rollouts.sync("adapter") or rollouts.metrics["sync_bytes"]
            seconds = clock.elapsed()
            ((_, reply),) = actor.stream([Request((1, 504, 3575), 1)])
            clock.lap(seconds=seconds, bytes=sent, logprob=reply.logprobs[0])


def run(rounds):
    laps, first = alternate(__name__, {"ours": ["side", False], "dense": ["side", True]}, rounds)
    assert abs(first["ours"]["logprob"] - first["dense"]["logprob"]) < 1e-4, first
    sizes = {"bytes_ours": first["ours"]["bytes"], "bytes_peer": first["dense"]["bytes"]}
    return {
        "sync_vs_dense": entry(
            laps["ours"], laps["dense"], **sizes, bytes_ratio=sizes["bytes_peer"] / sizes["bytes_ours"]
        )
    }
