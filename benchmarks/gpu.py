"""The GPU path on a random model of Qwen2.5-7B's shape: `python benchmarks/gpu.py [--toy]`.

It needs torch, transformers, peft and pydantic; no Ray and no download. It checks the numerics, and then times
LoRA and OFT steps beside transformers' Trainer with stock peft, a whole-model merge, and the spectra.
"""

import argparse
import copy
import gc
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

sys.path.insert(0, str(Path(__file__).parents[1]))

from actors.decoder import default_device, use_packing
from arena_ray.analysis.spectra import spectrum
from arena_ray.methods import METHODS
from arena_ray.models.architecture import Architecture
from arena_ray.models.chat import Transcript
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.training.sft import SftObjective
from arena_ray.updates.basis import Basis
from arena_ray.updates.merge import Merge

SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TOY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 256}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
STEPS, DEVICE = 4, default_device()


class InMemory(dict):
    """Stands for a base's files."""

    tied, embedding = False, None

    @property
    def shapes(self):
        return {name: tuple(tensor.shape) for name, tensor in self.items()}


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work):
    started = now()
    work()
    return now() - started


def peak_gib():
    """Since the last call."""
    gc.collect()
    if DEVICE.type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def new_model(shape, dtype=torch.bfloat16):
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **shape), dtype=dtype)


def batch(shape, tokens):
    """Rows of uneven length, each with a prompt of an eighth of it."""
    rows = [torch.randint(shape["vocab_size"], (tokens // part,)).tolist() for part in (2, 4, 8, 8)]
    return [Transcript(tuple(row), ((len(row) // 8, len(row)),)) for row in rows]


def labelled(row):
    start = row.spans[0][0]
    return {"input_ids": list(row.tokens), "labels": [-100] * start + list(row.tokens[start:])}


def step(learner, rows, rate=1e-4):
    return SftObjective(learner, lambda row: [rows[row]]).step(1, range(len(rows)), rate)


def check(name, shape, tokens):
    """On two layers: our bf16 loss and gradient norm against stock peft's in fp32, one row at a time."""
    shape, method = shape | {"num_hidden_layers": 2}, METHODS[name]().for_rl()
    model, rows = new_model(shape), batch(shape, tokens // 4)
    reference = copy.deepcopy(model).float()
    learner = Learner(use_packing(model), method, Sft(dtype="bfloat16"), 1)
    method.prepare(reference, 1)
    reference.load_state_dict(learner.model.state_dict())
    count, loss = sum(len(row.supervised) for row in rows), 0
    for row in rows:
        part = (
            reference(**{k: torch.tensor([v], device=DEVICE) for k, v in labelled(row).items()}).loss
            * len(row.supervised)
            / count
        )
        part.backward()
        loss += part.item()
    norm = torch.nn.utils.get_total_norm([x.grad for x in reference.parameters() if x.grad is not None]).item()
    found = step(learner, rows)
    errors = {"loss": abs(found["loss"] / loss - 1), "grad_norm": abs(found["grad_norm"] / norm - 1)}
    assert errors["loss"] < 0.01 and errors["grad_norm"] < 0.05, errors
    return errors


def time_ours(name, shape, rows, tokens):
    model = new_model(shape)
    base = InMemory(model.state_dict())
    learner = Learner(
        use_packing(model), METHODS[name]().for_rl(), Sft(dtype="bfloat16", micro_batch_tokens=tokens), STEPS
    )
    seconds = median([timed(lambda: step(learner, rows)) for _ in range(STEPS)][1:])
    found = {"seconds": seconds, "tokens_a_second": tokens / seconds, "peak_gib": peak_gib()}
    with torch.no_grad():
        updates = learner.method.read(learner.method.snapshot(model), base)
        found["merge_seconds"] = timed(lambda: sum(1 for _ in Merge(base, updates, torch.bfloat16, DEVICE)))
        weight = base[key := "model.layers.0.mlp.down_proj.weight"].float()
        found["svd_seconds"], basis = timed(lambda: Basis.of(weight)), Basis.of(weight)
        found["spectrum_seconds"] = timed(lambda: spectrum(updates[key], weight, basis))
    body = sum(linear.inputs * linear.outputs for linear in learner.architecture.linears)
    return found, 4 * (body * tokens + model.lm_head.weight.numel() * sum(len(row.supervised) for row in rows))


def time_trainer(name, shape, rows, tokens, checkpointing):
    """One row a pass, so that it pads nothing."""
    model, marks = new_model(shape), []
    modules = [linear.name for linear in Architecture.of_model(model).linears]
    model = get_peft_model(model, METHODS[name]().for_rl().peft_config(model, modules))

    class Timing(TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append(now())

    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows), "max_steps": STEPS}
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "bf16": True,
            "use_cpu": DEVICE.type == "cpu",
            "gradient_checkpointing": checkpointing,
            "remove_unused_columns": False,
        }
        try:
            Trainer(
                model,
                TrainingArguments(folder, **options, **sizes, **quiet),
                train_dataset=list(map(labelled, rows)),
                callbacks=[Timing()],
            ).train()
        except torch.OutOfMemoryError:
            return None
    seconds = median(marks[i + 1] - marks[i] for i in range(STEPS - 1))
    return {
        "seconds": seconds,
        "tokens_a_second": tokens / seconds,
        "peak_gib": peak_gib(),
        "checkpointing": checkpointing,
    }


def main(toy):
    shape, tokens, side = (TOY, 256, 256) if toy else (SEVEN_B, 8192, 8192)
    square = torch.randn(side, side, dtype=torch.bfloat16, device=DEVICE)
    rate = 2 * side**3 / min(timed(lambda: square @ square) for _ in range(10))
    results = {"device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu", "bf16_tflops": rate / 1e12}
    for name in ("lora", "oft"):
        errors, rows = check(name, shape, tokens), batch(shape, tokens)
        peak_gib()
        ours, flop = time_ours(name, shape, rows, tokens)
        theirs = None
        for checkpointing in (False, True):
            peak_gib()
            theirs = theirs or time_trainer(name, shape, rows, tokens, checkpointing)
        figures = {"ratio": theirs["seconds"] / ours["seconds"], "share_of_rate": flop / ours["seconds"] / rate}
        results[name] = figures | {"relative_errors": errors, "ours": ours, "trainer": theirs}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model, which also runs on a CPU")
    print(json.dumps(main(parser.parse_args().toy)))
