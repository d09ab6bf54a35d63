"""SFT steps of eight GSM8K rows in fp32, against TRL's SFTTrainer. Both get the same tokens in the same batches.

With `same_kernel`, TRL gets our two CPU settings too: the matrix kernel and the allocator's.
"""

import tempfile
import time

import torch

from arena_ray.methods import METHODS
from arena_ray.models import kernels
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update
from benchmarks import inputs
from benchmarks.summary import entry
from benchmarks.turns import alternate

BATCH, RATE = 8, 2e-4
SMALL_PASSES = {"micro_batch_tokens": 256}  # about one row, as TRL holds at its best
TRL = {
    "default": {"per_device_train_batch_size": BATCH},
    "single": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH, "gradient_checkpointing": False},
}


def transcripts(steps):
    renderer = inputs.renderer()
    return [renderer.transcripts(row.messages)[0] for row in inputs.gsm8k(steps * BATCH).rows]


def tokens_of(rows, step):
    return sum(len(row.tokens) for row in rows[step * BATCH : (step + 1) * BATCH])


def ours(clock, method, settings, steps):
    keep_freed_memory()
    rows, model = transcripts(steps), load_decoder(inputs.folder(), torch.float32, default_device())
    learner = Learner(model, METHODS[method]().for_rl(), Sft(**settings), steps)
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


def common_settings(steps):
    fixed = {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_steps": steps, "logging_steps": 1}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return (
        fixed
        | quiet
        | {
            "output_dir": tempfile.mkdtemp(),
            "use_cpu": True,
            "bf16": False,
            "model_init_kwargs": {"dtype": torch.float32},
        }
    )


def trl(clock, method, settings, same_kernel, steps):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = transcripts(steps)
    masks = [[int(place >= row.spans[0][0]) for place in range(len(row.tokens))] for row in rows]
    data = Dataset.from_dict({"input_ids": [row.tokens for row in rows], "completion_mask": masks})
    config = SFTConfig(
        completion_only_loss=True, train_sampling_strategy="sequential", **common_settings(steps), **TRL[settings]
    )
    callback = timing_callback(clock, lambda step, logs: {"tokens": tokens_of(rows, step), "loss": logs["loss"]})
    trainer = SFTTrainer(
        inputs.folder(), config, train_dataset=data, peft_config=inputs.peft_config(method), callbacks=[callback]
    )
    if same_kernel:
        keep_freed_memory()
        kernels.use_fast_linear(trainer.model)
    trainer.train()


def product_rate():
    """The best fp32 rate of either kernel on a large square product, in FLOP a second."""
    a, best = torch.randn(2048, 2048), 0
    for product in (kernels.linear, torch.nn.functional.linear) * 5:
        started = time.perf_counter()
        product(a, a)
        best = max(best, 2 * 2048**3 / (time.perf_counter() - started))
    return best


def run(rounds):
    results, same_kernel = {}, {}
    for method in ("lora", "oft"):
        sides = {"ours": ["ours", method, {}], "single": ["trl", method, "single", False]}
        sides["single with our kernel"] = ["trl", method, "single", True]
        if method == "lora":
            sides["ours in small passes"] = ["ours", method, SMALL_PASSES]
            sides["default"] = ["trl", method, "default", False]
        laps, first = alternate(__name__, sides, rounds)
        assert all(abs(lap["loss"] - first["ours"]["loss"]) < 1e-3 for lap in first.values()), first
        tuned = laps.get("ours in small passes", laps["ours"])
        results[f"{'sft' if method == 'lora' else 'oft'}_vs_trl_tuned"] = entry(
            tuned,
            laps["single"],
            ratio_at_our_defaults=entry(laps["ours"], laps["single"])["ratio"],
        )
        same_kernel[method] = entry(laps["ours"], laps["single with our kernel"])
        if method == "lora":
            results["sft_vs_trl_default"] = entry(laps["ours"], laps["default"])
            rate, used = product_rate(), sum(x["flop"] for x in laps["ours"]) / sum(x["seconds"] for x in laps["ours"])
            results["product_share"] = {"ratio": used / rate, "measured_gflops": rate / 1e9, "step_gflops": used / 1e9}
    return results | {"sft_vs_trl_same_kernel": {"ratio": min(x["ratio"] for x in same_kernel.values()), **same_kernel}}
