"""Whole sweeps of a random model in this process, with no report. They are a part of `make gpu-check`."""

import random
import time

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from arena_ray import plugins
from arena_ray.config.loading import load_config
from arena_ray.doctor.specimen import random_model
from arena_ray.errors import ArenaError
from arena_ray.lab import program
from arena_ray.lab.lab import Lab
from arena_ray.lab.schedule import Deadline
from arena_ray.lab.search import batches_of
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.planning.sizing import sized
from arena_ray.runners.local import LocalRunner
from arena_ray.scoring.results import collect
from arena_ray.store.files import Store

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
LABELS = {"up": "0123456789", "down": "abcdefghij"}
"""A prompt's label shows in the characters that it is made of."""
REWARD = "def digits(response, row):\n    return sum(map(str.isdigit, response)) / 8\n"


def save_model(folder, shape):
    """Its tokenizer has one token for each byte, and one that ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|end|>"])
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, eos_token="<|end|>").save_pretrained(folder)
    random_model(shape | {"vocab_size": 264, "eos_token_id": 256}, "bfloat16").save_pretrained(folder)


def save_rows(path, count):
    draw = random.Random(0)
    labels = [list(LABELS)[number % 2] for number in range(count)]
    prompts = ["".join(draw.choices(LABELS[label], k=draw.randint(6, 14))) for label in labels]
    pq.write_table(pa.table({"prompt": prompts, "response": labels}), path)


def swept(sweep, folder, overrides):
    """Returns the sweep's results, with the settings that the hardware chose."""
    store = Store(str(folder / "store"))
    finder = Finder(sized(load_config(sweep, None, overrides), store))
    inputs = read_inputs(finder, checked_cells(finder), store)
    store.create()
    started = time.perf_counter()
    with LocalRunner(store) as runner:
        lab = Lab(inputs, store, Deadline(), lambda plan, graph, costs: runner.run(graph), lambda text: None)
        plan = program.sweep(lab, batches_of(lab))
    if failure := next(filter(None, lab.outcomes.values()), None):
        raise ArenaError(failure)
    (results,) = collect(store, plan)
    chosen = {"profile": finder.config.profile, "dtype": inputs.cells[0].train.dtype, "choices": lab.choices}
    peak = torch.cuda.max_memory_allocated() if finder.sweep.resources.gpu else None
    return results, chosen | {"seconds": time.perf_counter() - started, "peak_bytes": peak}


def _sweep(folder, shape, name):
    save_model(folder / "model", shape)
    save_rows(folder / "rows.parquet", 160)
    return {
        "name": name,
        "model": str(folder / "model"),
        "data": {"path": str(folder / "rows.parquet")},
        "general": ["facts"],
        "engine": "transformers",
        "lessons": {"prompt_tokens": 8, "reply_tokens": 8},
        "eval": {"limit": 16, "probe_prompts": 2, "probe_tokens": 4},
    }


def automatic(folder, shape, overrides=()):
    """Pilots choose the rate and the steps, under an anchor. The model must learn what the base cannot do."""
    results, figures = swept(_sweep(folder, shape, "automatic"), folder, overrides)
    base, *tuned = (row.target.value for row in results.rows)
    if not max(tuned) > base + 30:
        raise ArenaError(
            f"the sweep learnt too little: the base scores {base:.0f}, and its best point {max(tuned):.0f}"
        )
    return figures | {"base": base, "best": max(tuned)}


def grpo(folder, shape, overrides=()):
    """The reward counts a reply's digits. It must rise, while the trainer agrees with the engine at every step."""
    settings = {"reward": "digit_reward:digits", "lr": 3e-3, "steps": 24, "batch_size": 4, "max_response_tokens": 8}
    sweep = _sweep(folder, shape, "grpo") | {"algorithm": "grpo", "grpo": settings, "variants": ["interpolate"]}
    (folder / "digit_reward.py").write_text(REWARD)
    plugins.search_also(folder)
    results, figures = swept(sweep, folder, ["eval.everyday=false", "eval.rivals=false", *overrides])
    (history,) = results.histories.values()
    rewards = [step["reward"] for step in history]
    first, last = sum(rewards[:4]) / 4, sum(rewards[-4:]) / 4
    if not last > 1.5 * first:
        raise ArenaError(f"the reward went from {first:.2f} to only {last:.2f}")
    gap = max(step["logprob_gap"] for step in history)
    return figures | {"first_reward": first, "last_reward": last, "largest_logprob_gap": gap}
