"""A GRPO step of 4 GSM8K prompts x 8 samples of at most 64 tokens, against TRL's GRPOTrainer at its fastest.

The reward is the share of digits in a reply, so that no group has equal rewards and neither side skips any.
"""

from concurrent.futures import Future

import numpy as np
import torch

from arena_ray.engines.engine import Request
from arena_ray.methods import METHODS
from arena_ray.models import kernels
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.models.weights import Weights
from arena_ray.training.episodes import Opening
from arena_ray.training.grpo import Course, GrpoStepper
from arena_ray.training.learner import Learner
from arena_ray.training.policy_update import PolicyUpdate, Sample
from arena_ray.training.rollouts import RolloutsInTurn
from arena_ray.training.sampler import Sampler
from arena_ray.training.settings import Grpo
from arena_ray.training.weight_sync import Policy
from arena_ray.work.engines import EngineSpec
from benchmarks import inputs
from benchmarks.sft import RATE, common_settings, timing_callback
from benchmarks.summary import against_the_fastest, spread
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

    def openings(self, row, max_tokens, temperature, seeds, step, steps):
        prompt = self.renderer.prompt(self.rows[row].messages)
        return [Opening(Request(prompt, max_tokens, self.renderer.stop, temperature, seed)) for seed in seeds]

    def text(self, row):
        return self.rows[row].question

    def grade(self, row, group, step, steps):
        samples = []
        for episode in group:
            logprobs = np.array(episode.logprobs, dtype=np.float32)
            reward = digits(episode.response(self.renderer))
            samples.append(Sample(episode.transcript, logprobs, episode.truncated, reward))
        future = Future()
        future.set_result(samples)
        return future


def ours(clock, dtype, steps):
    keep_freed_memory()
    settings = Grpo(batch_size=PROMPTS, group_size=GROUP, max_response_tokens=TOKENS, dtype=dtype)
    model = load_decoder(inputs.folder(), getattr(torch, dtype), default_device())
    learner = Learner(model, METHODS["lora"]().for_rl(), settings, steps)
    engine = EngineSpec("transformers", dtype, inputs.source(), True, 1024).start()
    policy = Policy(learner, Weights.of_model(inputs.source().folder()), engine.dtype)
    course = Course(Prompts(steps), lambda step: range((step - 1) * PROMPTS, step * PROMPTS), 0, steps, steps)
    rollouts = RolloutsInTurn(policy, Sampler(engine, inputs.source()))
    stepper = GrpoStepper(settings, course, rollouts, PolicyUpdate(learner, settings, dtype != "float32"))
    for step in range(1, steps + 1):
        clock.start()
        metrics, _ = stepper.step(step, RATE)
        figures = {name: value for name, value in metrics.items() if name.endswith(("_seconds", "groups"))}
        clock.lap(length=metrics["response_length"], **figures)


def trl(clock, attention, steps):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    data = Dataset.from_list(
        [{"prompt": [message.fields() for message in row.messages]} for row in Prompts(steps).rows]
    )
    options = {
        "num_generations": GROUP,
        "max_completion_length": TOKENS,
        "shuffle_dataset": False,
    }
    trainer = GRPOTrainer(
        inputs.folder(),
        lambda completions, **_: [digits(reply[0]["content"]) for reply in completions],
        GRPOConfig(**options, **common_settings(inputs.DTYPE, attention, steps), **TRL),
        train_dataset=data,
        peft_config=inputs.peft_config("lora"),
        callbacks=[timing_callback(clock, lambda step, logs: {"length": logs["completions/mean_length"]})],
    )
    keep_freed_memory()
    kernels.use_fast_linear(trainer.model)
    trainer.train()


def run(rounds):
    sides = {f"{inputs.DTYPE} {attention}": ["trl", attention] for attention in inputs.ATTENTIONS}
    laps, _ = alternate(__name__, {"ours": ["ours", inputs.DTYPE], **sides}, rounds, warm_up=0)
    assert not any(lap["equal_reward_groups"] for lap in laps["ours"])
    parts = {x: spread([lap[f"{x}_seconds"] for lap in laps["ours"]])["median"] for x in ("sync", "rollout", "train")}
    lengths = {name: spread([lap["length"] for lap in found])["median"] for name, found in laps.items()}
    assert max(lengths.values()) < 1.1 * min(lengths.values()), lengths
    return {"grpo_vs_trl_best": against_the_fastest(laps.pop("ours"), laps, our_seconds=parts)}
