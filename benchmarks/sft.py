"""SFT steps of eight GSM8K rows, against TRL's SFTTrainer. Both get the same tokens in the same batches.

TRL runs with each dtype and attention kernel, and the fastest counts. It also gets our fp32 kernel and our allocator.
"""

import tempfile

import torch

from arena_ray.methods import METHODS
from arena_ray.models import kernels
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update
from benchmarks import inputs
from benchmarks.summary import against_the_fastest
from benchmarks.turns import alternate

BATCH, RATE = 8, 2e-4
ONE_ROW_A_PASS = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH}
"""TRL is fastest so on a CPU, since it then pads nothing."""


def transcripts(steps):
    renderer = inputs.renderer()
    return [renderer.transcripts(row.messages)[0] for row in inputs.gsm8k(steps * BATCH).rows]


def tokens_of(rows, step):
    return sum(len(row.tokens) for row in rows[step * BATCH : (step + 1) * BATCH])


def ours(clock, method, steps):
    keep_freed_memory()
    rows = transcripts(steps)
    model = load_decoder(inputs.folder(), getattr(torch, inputs.DTYPE), default_device())
    learner = Learner(model, METHODS[method]().for_rl(), Sft(dtype=inputs.DTYPE), steps)
    for step in range(steps):
        clock.start()
        metrics = update(learner, [Batch.of(rows[step * BATCH : (step + 1) * BATCH])], RATE)
        clock.lap(
            tokens=tokens_of(rows, step),
            loss=metrics["loss"],
            flop=flop(learner, rows[step * BATCH : (step + 1) * BATCH]),
        )


def flop(learner, rows):
    """The products with frozen weights that a step cannot avoid: forward, and backward to the inputs."""
    distinct = len({row.tokens[:end] for row in rows for end in range(1, len(row.tokens))})
    body = sum(linear.inputs * linear.outputs for linear in learner.layout.linears)
    return 4 * (body * distinct + learner.model.lm_head.weight.numel() * sum(len(row.supervised) for row in rows))


def timing_callback(clock, figures):
    from transformers import TrainerCallback

    class Timing(TrainerCallback):
        def on_step_begin(self, *_, **__):
            clock.start()

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                clock.lap(**figures(state.global_step - 1, logs))

    return Timing()


def common_settings(dtype, attention, steps):
    return {
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_steps": steps,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "output_dir": tempfile.mkdtemp(),
        "use_cpu": True,
        "gradient_checkpointing": False,
        "bf16": dtype == "bfloat16",
        "model_init_kwargs": {"dtype": getattr(torch, dtype), "attn_implementation": attention},
    }


def trl(clock, method, dtype, attention, steps):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = transcripts(steps)
    masks = [[int(place >= row.spans[0][0]) for place in range(len(row.tokens))] for row in rows]
    data = Dataset.from_dict({"input_ids": [row.tokens for row in rows], "completion_mask": masks})
    config = SFTConfig(
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        **common_settings(dtype, attention, steps),
        **ONE_ROW_A_PASS,
    )
    callback = timing_callback(clock, lambda step, logs: {"tokens": tokens_of(rows, step), "loss": logs["loss"]})
    trainer = SFTTrainer(
        inputs.folder(), config, train_dataset=data, peft_config=inputs.peft_config(method), callbacks=[callback]
    )
    keep_freed_memory()
    kernels.use_fast_linear(trainer.model)
    trainer.train()


def run(rounds):
    settings = dict.fromkeys([("float32", "sdpa"), *((inputs.DTYPE, attention) for attention in inputs.ATTENTIONS)])
    by_method, share = {}, {}
    for method in ("lora", "oft"):
        sides = {" ".join(setting): ["trl", method, *setting] for setting in settings}
        laps, first = alternate(__name__, {"ours": ["ours", method], **sides}, rounds)
        assert all(abs(lap["loss"] - first["ours"]["loss"]) < 0.02 for lap in first.values()), first
        own = laps.pop("ours")
        by_method[method] = against_the_fastest(own, laps)
        if method == "lora":
            rate = kernels.product_rate(inputs.DTYPE)
            used = sum(lap["flop"] for lap in own) / sum(lap["seconds"] for lap in own)
            share = {"ratio": used / rate, "measured_gflops": rate / 1e9, "step_gflops": used / 1e9}
    return {"sft_vs_trl_best": by_method, "product_share": share}
