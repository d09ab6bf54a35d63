"""A GRPO step of 4 GSM8K prompts x 8 samples of at most 64 tokens, against TRL's GRPOTrainer with our kernel.

The reward is the share of digits in a reply, so that no group has equal rewards and neither side skips any.
"""

from concurrent.futures import Future

import numpy as np
import torch

from arena_ray.cluster.connection import connect
from arena_ray.engines.engine import Request
from arena_ray.methods import METHODS
from arena_ray.models import kernels
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.models.weights import Weights
from arena_ray.training.grpo import GrpoStepper
from arena_ray.training.learner import Learner
from arena_ray.training.policy_update import PolicyUpdate, Sample
from arena_ray.training.rollout import Rollouts
from arena_ray.training.settings import Grpo
from arena_ray.work.engines import EngineSpec
from benchmarks import inputs
from benchmarks.sft import RATE, common_settings, timing_callback
from benchmarks.summary import entry, spread
from benchmarks.turns import alternate

PROMPTS, GROUP, TOKENS = 4, 8, 64
TRL = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 16}
"""On a CPU it is as fast in such small passes as in larger ones."""


def digits(text):
    return sum(map(str.isdigit, text)) / max(1, len(text))


class Prompts:
    """Stands for `GradedPrompts`, with a reward that takes no time."""

    def __init__(self, steps):
        self.renderer, self.rows = inputs.renderer(), inputs.gsm8k(steps * PROMPTS, rewarded=True).rows

    def requests(self, row, max_tokens, temperature, seeds):
        prompt = self.renderer.prompt(self.rows[row].messages)
        return [Request(prompt, max_tokens, self.renderer.stop, temperature, seed) for seed in seeds]

    def text(self, row):
        return self.rows[row].question

    def grade(self, row, group, step, steps):
        prompt = self.renderer.prompt(self.rows[row].messages)
        samples = []
        for reply in group:
            logprobs = np.array(reply.logprobs, dtype=np.float32)
            reward = digits(self.renderer.decode(reply.tokens))
            samples.append(Sample(Transcript.of_reply(prompt, reply.tokens), logprobs, reply.truncated, reward))
        future = Future()
        future.set_result(samples)
        return future


def ours(clock, steps):
    keep_freed_memory()
    settings = Grpo(batch_size=PROMPTS, group_size=GROUP, max_response_tokens=TOKENS)
    learner = Learner(
        load_decoder(inputs.folder(), torch.float32, default_device()), METHODS["lora"]().for_rl(), settings, steps
    )
    with connect():
        from actors.rollout import RolloutActor

        actor = RolloutActor(EngineSpec("transformers", "float32", inputs.source(), True, 1024))
        rollouts = Rollouts(learner, actor, Weights.of_model(inputs.source().folder()), torch.float32)
        stepper = GrpoStepper(settings, Prompts(steps), rollouts, PolicyUpdate(learner, settings, False), 0, steps)
        rollouts.sync("started")
        for step in range(steps):
            clock.start()
            metrics, _ = stepper.step(step + 1, range(step * PROMPTS, (step + 1) * PROMPTS), RATE, [], None)
            clock.lap(
                length=metrics["response_length"],
                **{k: v for k, v in metrics.items() if k.endswith(("_seconds", "groups"))},
            )


def trl(clock, steps):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    data = Dataset.from_list(
        [{"prompt": [message.fields() for message in row.messages]} for row in Prompts(steps).rows]
    )
    options = {
        "num_generations": GROUP,
        "max_completion_length": TOKENS,
        "shuffle_dataset": False,
        "gradient_checkpointing": False,
    }
    trainer = GRPOTrainer(
        inputs.folder(),
        lambda completions, **_: [digits(reply[0]["content"]) for reply in completions],
        GRPOConfig(**options, **common_settings(steps), **TRL),
        train_dataset=data,
        peft_config=inputs.peft_config("lora"),
        callbacks=[timing_callback(clock, lambda step, logs: {"length": logs["completions/mean_length"]})],
    )
    keep_freed_memory()
    kernels.use_fast_linear(trainer.model)
    trainer.train()


def run(rounds):
    laps, _ = alternate(__name__, {"ours": ["ours"], "trl": ["trl"]}, rounds, warm_up=0)
    assert not any(lap["equal_reward_groups"] for lap in laps["ours"])
    parts = {x: spread([lap[f"{x}_seconds"] for lap in laps["ours"]])["median"] for x in ("sync", "rollout", "train")}
    lengths = {name: spread([lap["length"] for lap in found])["median"] for name, found in laps.items()}
    assert max(lengths.values()) < 1.1 * min(lengths.values()), lengths
    return {"grpo_vs_trl_same_kernel": entry(laps["ours"], laps["trl"], our_seconds=parts)}
