"""`make gpu-check`: what only a GPU can show, in one JSON file. It needs no network, Ray, vLLM or MLflow.

A part that fails is recorded, and the others go on. The file is written again after each.
"""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch

from arena_ray.doctor import numerics
from arena_ray.doctor.specimen import random_model, random_rows
from arena_ray.engines.engine import EngineSetup, Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.errors import cause
from arena_ray.hardware import this_machine
from arena_ray.methods import METHODS
from arena_ray.models.decoder import default_device, load_decoder, only_the_cpu
from arena_ray.models.weights import Weights
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.updates.merge import Merge
from benchmarks import gpu

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
MOST_SECONDS = 400
"""No part is begun after this, so that the check ends within eight minutes."""


def _learner(folder, name, settings):
    method = METHODS[name]().for_rl()
    model = load_decoder(str(folder), getattr(torch, method.weights_dtype(settings.dtype)), default_device())
    torch.manual_seed(0)
    return Learner(model, method, settings, 8)


def step_against_the_cpu(folder, name, settings):
    """After one update, the CPU takes the same state in fp32, and both take a step on rows of other lengths."""
    first, second = (random_rows(tokens, 256, seed) for seed, tokens in enumerate((300, 400)))
    learner = _learner(folder, name, settings)
    numerics.step(learner, first, rate=1e-3)
    state = {key: tensor.to("cpu", copy=True) for key, tensor in learner.state()}
    metrics = numerics.step(learner, second)
    with only_the_cpu():
        reference = _learner(folder, name, Sft(compile=False))
        reference.restore(state, 1)
        expected = numerics.step(reference, second)
    gaps = {key: abs(metrics[key] / expected[key] - 1) for key in ("loss", "grad_norm")}
    for key, gap in gaps.items():
        numerics.require_close(f"its {key} differs from the CPU's", gap, numerics.TOLERANCES[settings.dtype])
    return gaps


def _engine(folder, dtype):
    engine = TransformersEngine(EngineSetup(str(folder), dtype))
    engine.sleep()
    base = Weights.of_model(folder)
    base.pin_for(engine.device)
    engine.load(Merge(base, {}, engine.dtype, engine.device), "base")
    return engine


def engine_against_the_cpu(folder, dtype):
    """The CPU scores in fp32 what the engine has sampled, after a sleep."""
    rows = random_rows(300, 256, 0)
    requests = [Request(row.tokens, 4 + 3 * seed, temperature=seed % 2, seed=seed) for seed, row in enumerate(rows)]
    replies = _engine(folder, dtype).generate(requests)
    sequences = [request.prompt + reply.tokens for request, reply in zip(requests, replies, strict=True)]
    with only_the_cpu():
        scores = _engine(folder, "float32").score(sequences, [len(request.prompt) for request in requests])
    sampled, expected = (torch.tensor([x for entry in side for x in entry.logprobs]) for side in (replies, scores))
    gap = float((sampled - expected).abs().mean())
    numerics.require_close("its log-probabilities differ from the CPU's", gap, numerics.TOLERANCES[dtype])
    return {"logprob_gap": gap}


def whole_sweep(name, folder, shape, overrides):
    from benchmarks import gpu_sweeps  # only these parts need all of requirements/gpu-check.txt

    return getattr(gpu_sweeps, name)(folder / name, shape, overrides)


def checks(folder, dtype, is_tiny):
    """Yields the name and the work of each part that needs no compiler and times nothing."""
    model = folder / "model"
    shape = gpu.TOY if is_tiny else SMALL
    random_model(shape, "bfloat16").save_pretrained(model)
    for name in METHODS:
        yield f"{name} step", partial(step_against_the_cpu, model, name, Sft(dtype=dtype, compile=False))
    recomputing = Sft(dtype=dtype, compile=False, gradient_checkpointing=True)
    yield "recomputed step", partial(step_against_the_cpu, model, "lora", recomputing)
    yield "engine", partial(engine_against_the_cpu, model, dtype)
    yield "merge", lambda: numerics.check_merge(model, dtype).text
    yield "spectrum", lambda: numerics.check_spectrum(model).text
    short = ["train.steps=32", "train.batch_size=8", "eval.everyday=false"] if is_tiny else []
    yield "automatic sweep", partial(whole_sweep, "automatic", folder, shape, short)
    yield "grpo sweep", partial(whole_sweep, "grpo", folder, shape, [])


def parts(folder, card, is_tiny):
    dtype = card.dtype if card else "bfloat16"
    yield from checks(folder, dtype, is_tiny)
    shape, tokens = (gpu.TOY, 256) if is_tiny else (gpu.shape_for(card), 8192)
    fuses = not is_tiny and dtype == "bfloat16"
    for name in ("lora", "oft"):
        yield f"{name} speed", partial(gpu.beside_the_trainer, name, shape, dtype, tokens, fuses)
    for name in ("lora", "oft") if fuses else ():
        yield (
            f"{name} fused step",
            partial(step_against_the_cpu, folder / "model", name, Sft(dtype=dtype, compile=True)),
        )


def outcome_of(work):
    started = time.perf_counter()
    try:
        outcome = {"passed": True, "figures": work()}
    except Exception as error:
        traceback.print_exc()
        outcome = {"passed": False, "cause": cause(error)}
    return outcome | {"seconds": round(time.perf_counter() - started, 1)}


def main(out, is_tiny):
    card = this_machine().card
    if card is None and not is_tiny:
        sys.exit("torch finds no GPU here. `--tiny` runs a small form of the check on the CPU.")
    os.environ.pop("ARENA_PROFILE", None)
    started = time.perf_counter()
    results = {"device": card.name if card else "cpu", "torch": torch.__version__, "parts": {}}
    with tempfile.TemporaryDirectory() as folder:
        for name, work in parts(Path(folder), card, is_tiny):
            is_late = time.perf_counter() - started > MOST_SECONDS
            outcome = {"passed": False, "cause": "no time was left for it"} if is_late else outcome_of(work)
            results["parts"][name] = outcome
            results["seconds"] = round(time.perf_counter() - started, 1)
            out.write_text(json.dumps(results, indent=2))
            print(f"ok     {name}" if outcome["passed"] else f"FAILED {name}: {outcome['cause']}", flush=True)
    print(f"wrote {out}")
    return all(outcome["passed"] for outcome in results["parts"].values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--tiny", action="store_true", help="a tiny model and no compiler, which also runs on a CPU")
    arguments = parser.parse_args()
    sys.exit(0 if main(arguments.out, arguments.tiny) else 1)
