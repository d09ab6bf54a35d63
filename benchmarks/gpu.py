"""The speed and memory of LoRA's and OFT's steps at Qwen2.5-7B's width, beside transformers' Trainer.

Every step has other, uneven lengths, as in real data. This is the last part of `make gpu-check`.
"""

import gc
import tempfile
import time
from functools import partial

import torch
from peft import get_peft_model
from transformers import Trainer, TrainerCallback, TrainingArguments

from arena_ray.doctor.numerics import step
from arena_ray.doctor.specimen import random_model, random_rows, seconds_of
from arena_ray.hardware import GIB
from arena_ray.methods import METHODS
from arena_ray.models.decoder import default_device, make_ready
from arena_ray.models.layout import ModelLayout
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft

SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TOY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 256}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
STEPS = 4
"""The first warms up, and compiles."""


def peak_gib():
    """Returns the most that was allocated since the last call."""
    gc.collect()
    if default_device().type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated() / GIB
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def new_model(shape, dtype):
    peak_gib()
    return random_model(shape, dtype)


def labelled(row):
    start = row.spans[0][0]
    return {"input_ids": list(row.tokens), "labels": [-100] * start + list(row.tokens[start:])}


def figures(batches, seconds, first_loss):
    tokens = sum(len(row.tokens) for rows in batches[1:] for row in rows)
    return {"seconds": seconds, "tokens_a_second": tokens / seconds, "first_loss": first_loss, "peak_gib": peak_gib()}


def time_ours(name, shape, dtype, batches, is_fused):
    """Its `tflops` count only the products with frozen weights, which no step can avoid."""
    model = make_ready(new_model(shape, dtype))
    learner = Learner(model, METHODS[name]().for_rl(), Sft(dtype=dtype, compile=is_fused), STEPS)
    started = time.perf_counter()
    loss = step(learner, batches[0])["loss"]
    first_seconds = time.perf_counter() - started
    seconds = sum(seconds_of(partial(step, learner, rows)) for rows in batches[1:])
    body = sum(linear.inputs * linear.outputs for linear in learner.layout.linears)
    head = learner.layout.head_size
    flop = sum(4 * (body * len(row.tokens) + head * len(row.supervised)) for rows in batches[1:] for row in rows)
    return figures(batches, seconds, loss) | {"tflops": flop / seconds / 1e12, "first_step_seconds": first_seconds}


def time_trainer(name, shape, dtype, batches, checkpointing):
    """It takes one row a pass, so that it pads nothing. Returns None if it runs out of memory."""
    model = new_model(shape, dtype)
    marks = []
    losses = []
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
    device = {"bf16": dtype == "bfloat16", "use_cpu": default_device().type == "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, **quiet, **sizes, **order, **device, gradient_checkpointing=checkpointing)
        data = [labelled(row) for rows in batches for row in rows]
        try:
            Trainer(model, settings, train_dataset=data, callbacks=[Timing()]).train()
        except torch.OutOfMemoryError:
            return None
    return figures(batches, marks[-1] - marks[0], losses[0]) | {"checkpointing": checkpointing}


def shape_for(card):
    """A card that cannot hold all of the model takes fewer of its layers."""
    return SEVEN_B if card.memory >= 39 * GIB else SEVEN_B | {"num_hidden_layers": 4}


def beside_the_trainer(name, shape, dtype, tokens, fuses):
    batches = [random_rows(tokens, shape["vocab_size"], seed) for seed in range(STEPS)]
    results = {"layers": shape["num_hidden_layers"], "eager": time_ours(name, shape, dtype, batches, False)}
    theirs = time_trainer(name, shape, dtype, batches, False) or time_trainer(name, shape, dtype, batches, True)
    results |= {"trainer": theirs, "eager_ratio": theirs["seconds"] / results["eager"]["seconds"]}
    if fuses:
        results["fused"] = time_ours(name, shape, dtype, batches, True)
        results["fused_ratio"] = theirs["seconds"] / results["fused"]["seconds"]
    return results
