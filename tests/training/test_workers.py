"""Two Ray Train workers, with and without DeepSpeed, against one process. One worker group runs every case."""

import pytest
import ray
import ray.train
from ray.train.torch import TorchTrainer

import tiny
from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.methods import METHODS
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator

pytestmark = pytest.mark.cluster

SFT = "train.steps=6", "train.lr=2e-3", "train.micro_batch_tokens=24", "train.checkpoint_every=2"
GRPO = (
    "algorithm=grpo",
    "grpo.reward=own_graders:digits",
    "train.steps=3",
    "grpo.max_response_tokens=12",
    "grpo.mini_batch_size=2",
)
CASES = {name: (name, 0, ()) for name in METHODS} | {
    "zero 2": ("full", 2, ()),
    "zero 3": ("full", 3, ("train.gradient_checkpointing=true",)),
    "adalora where the profile asks for zero": ("adalora", 3, ()),
    "a rank with no work": ("lora", 0, ("train.batch_size=1",)),
    "zero 3 with a rank with no work": ("full", 3, ("train.batch_size=1",)),
    "grpo": ("lora", 0, GRPO),
    "grpo under zero 3": ("full", 3, (*GRPO, "grpo.kl=0.1")),
    "zero 3 in bf16": ("full", 3, ("train.dtype=bfloat16", "train.lr=1e-4")),
}
CASES |= {
    f"fp32 weights in bf16 under zero {x}": ("full", x, ("train.dtype=bfloat16", "train.lr=1e-5")) for x in (2, 3)
}


def make_runs(base, folder):
    found = {}
    for number, (case, (name, _, overrides)) in enumerate(CASES.items()):
        described = tiny.sweep(base, folder, methods=[{"name": name, **tiny.method(name).content()}])
        (found[case],) = tiny.runs(described, folder / str(number), *SFT, *overrides)
    return found


@pytest.fixture(scope="module")
def trained(cluster, base, tmp_path_factory):
    pytest.importorskip("deepspeed")
    alone, together = (make_runs(base, tmp_path_factory.mktemp(name)) for name in ("alone", "together"))
    stages = {case: stage for case, (_, stage, _) in CASES.items()}

    def run(ready, zero=0):
        spec = EngineSpec("transformers", "float32", ready.run.base, True, 512)
        ready.train(lambda *_: None, zero, Generator(spec) if ready.run.settings.algorithm == "grpo" else None)

    def work():
        import deepspeed
        import torch.distributed

        def initialize(model, config, initialize=deepspeed.initialize, **others):
            """It would move a model that is not yet sharded to each GPU, whole."""
            is_sharded = not any(parameter.numel() for parameter in model.parameters())
            assert is_sharded == (config["zero_optimization"]["stage"] == 3)
            return initialize(model=model, config=config, **others)

        deepspeed.initialize = initialize
        for case, ready in together.items():
            run(ready, stages[case])
            torch.distributed.barrier()

    for case, ready in together.items():
        if case.startswith("zero"):  # these go on from a state that one process left
            with pytest.raises(ZeroDivisionError):
                ready.train(lambda step, *_: 1 / (step - 2))
    scaling = ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
    TorchTrainer(
        work, scaling_config=scaling, run_config=ray.train.RunConfig(storage_path=str(tmp_path_factory.mktemp("ray")))
    ).fit()
    for ready in alone.values():
        run(ready)
    return alone, together


@pytest.mark.parametrize("case", CASES)
def test_two_workers_reach_the_weights_of_one(trained, base, case):
    alone, together = (runs[case] for runs in trained)
    expected, found = tiny.weights(alone.checkpoint()), tiny.weights(together.checkpoint())
    start = dict(tiny.stock(base).named_parameters())
    moved, apart = (
        sum(float((expected[name] - x[name]).detach().norm()) ** 2 for name in start) ** 0.5 for x in (start, found)
    )
    assert apart < (0.1 if "bf16" in case else 2e-3) * moved
    histories = [
        ready.store.read_json_in(ready.run.checkpoint_name(), MANIFEST)["history"] for ready in (alone, together)
    ]
    for one, two in zip(*histories, strict=True):
        for name in {"loss", "grad_norm", "reward"} & one.keys():
            assert two[name] == pytest.approx(one[name], rel=0.03 if "bf16" in case else 1e-3, abs=1e-6)


def test_a_checkpoint_of_bf16_training_keeps_the_master_weights(trained):
    weight = tiny.weights(trained[1]["zero 3 in bf16"].checkpoint())["model.layers.0.mlp.up_proj.weight"]
    assert (weight != weight.bfloat16().float()).float().mean() > 0.9
