"""LoRA and OFT steps at Qwen2.5-7B's shape, beside transformers' Trainer: `python benchmarks/gpu.py [--toy]`.

It needs torch, transformers, peft and pydantic; no Ray and no download. Every step has other, uneven lengths, as in
real data. It only times: `arena-ray doctor` checks the numbers.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from peft import get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments

sys.path.insert(0, str(Path(__file__).parents[1]))

from arena_ray.doctor.numerics import step
from arena_ray.doctor.specimen import in_dtype, random_model, random_rows, seconds_of
from arena_ray.methods import METHODS
from arena_ray.models.decoder import default_device, make_ready
from arena_ray.models.layout import ModelLayout
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft

SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TOY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 256}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
STEPS, DEVICE = 4, default_device()  # the first warms up


def peak_gib():
    """Since the last call."""
    gc.collect()
    if DEVICE.type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def new_model(shape):
    model = in_dtype(random_model(shape), "bfloat16")
    peak_gib()
    return model


def labelled(row):
    start = row.spans[0][0]
    return {"input_ids": list(row.tokens), "labels": [-100] * start + list(row.tokens[start:])}


def figures(batches, seconds, first_loss):
    tokens = sum(len(row.tokens) for rows in batches[1:] for row in rows)
    return {"seconds": seconds, "tokens_a_second": tokens / seconds, "first_loss": first_loss, "peak_gib": peak_gib()}


def time_ours(name, shape, batches, tokens):
    """Also returns the FLOP of the products with frozen weights, which no step can avoid."""
    model, settings = make_ready(new_model(shape)), Sft(dtype="bfloat16", micro_batch_tokens=tokens)
    learner = Learner(model, METHODS[name]().for_rl(), settings, STEPS)
    loss = step(learner, batches[0])["loss"]
    seconds = sum(seconds_of(partial(step, learner, rows)) for rows in batches[1:])
    body, head = sum(x.inputs * x.outputs for x in learner.layout.linears), model.lm_head.weight.numel()
    flop = sum(4 * (body * len(row.tokens) + head * len(row.supervised)) for rows in batches[1:] for row in rows)
    return figures(batches, seconds, loss), flop


def time_trainer(name, shape, batches, checkpointing):
    """One row a pass, so that it pads nothing. None if it runs out of memory."""
    model, marks, losses = new_model(shape), [], []
    modules = [linear.name for linear in ModelLayout.of_model(model).linears]
    model = get_peft_model(model, METHODS[name]().for_rl().peft_config(model, modules))

    class Timing(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:  # reading it has waited for the GPU
                marks.append(time.perf_counter())
                losses.append(logs["loss"])

    quiet = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(batches[0]), "max_steps": STEPS}
    order = {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    device = {"bf16": True, "use_cpu": DEVICE.type == "cpu", "gradient_checkpointing": checkpointing}
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, **quiet, **sizes, **order, **device)
        data = [labelled(row) for rows in batches for row in rows]
        try:
            Trainer(model, settings, train_dataset=data, callbacks=[Timing()]).train()
        except torch.OutOfMemoryError:
            return None
    return figures(batches, marks[-1] - marks[0], losses[0]) | {"checkpointing": checkpointing}


def main(toy):
    shape, tokens, side = (TOY, 256, 256) if toy else (SEVEN_B, 8192, 8192)
    square = torch.randn(side, side, dtype=torch.bfloat16, device=DEVICE)
    rate = 2 * side**3 / min(seconds_of(lambda: square @ square) for _ in range(10))
    results = {"device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu", "bf16_tflops": rate / 1e12}
    batches = [random_rows(tokens, shape["vocab_size"], seed) for seed in range(STEPS)]
    results["lengths"] = [[len(row.tokens) for row in rows] for rows in batches]
    for name in ("lora", "oft"):
        ours, flop = time_ours(name, shape, batches, tokens)
        theirs = time_trainer(name, shape, batches, False) or time_trainer(name, shape, batches, True)
        ratios = {"ratio": theirs["seconds"] / ours["seconds"], "share_of_rate": flop / ours["seconds"] / rate}
        results[name] = ratios | {"ours": ours, "trainer": theirs}
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model, which also runs on a CPU")
    print(json.dumps(main(parser.parse_args().toy)))
