"""How time and memory grow at ten times the rows, the sequence length and the points."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from arena_ray.methods import METHODS
from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import DataSettings
from arena_ray.training.examples import tokenize
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update
from benchmarks import inputs
from benchmarks.turns import alternate

ALPHAS = [x / 10 for x in range(1, 11)]


def rows(clock, count, rounds):
    """Reading, checking and tokenizing a training set of GSM8K's rows, repeated."""
    chats, renderer = [[x.fields() for x in row.messages] for row in inputs.gsm8k(2000).rows], inputs.renderer()
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"messages": chats[n % len(chats)]}) + "\n" for n in range(count))
        Path(path := f"{folder}/rows.jsonl").write_text("".join(lines))
        for _ in range(rounds):
            clock.start()
            assert (
                len(tokenize(Task(DataSettings(path=path), Locations()).training_set(False), renderer, Sft())) == count
            )
            clock.lap()


def tokens(clock, count, rounds):
    """A LoRA step on one sequence, with no layer recomputed."""
    learner = Learner(load_decoder(inputs.folder(), torch.float32, default_device()), METHODS["lora"](), Sft(), rounds)
    batch = Batch.of([Transcript(tuple(range(count)), ((count // 4, count),))])
    for _ in range(rounds):
        clock.start()
        update(learner, [batch], 1e-4)
        clock.lap()


def tiny_model(folder):
    """Random, with two narrow layers and the real tokenizer."""
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(inputs.folder(), num_hidden_layers=2, head_dim=32, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(inputs.folder()).save_pretrained(folder)
    return folder


def points(count):
    """A whole sweep of a tiny model at ten alphas a trial, with its memory as each third is scored."""
    with tempfile.TemporaryDirectory() as folder:
        sweep = {
            "model": tiny_model(f"{folder}/base"),
            "methods": ["lora"],
            "seed": list(range(count // len(ALPHAS))),
            "train": {"steps": 2},
            "variants": [{"name": "interpolate", "alpha": ALPHAS}],
            "general": ["facts"],
            "eval": {"limit": 12, "max_tokens": 4, "samples": 1, "probe_prompts": 0, "everyday": False},
            "analysis": {"spectra": False},
        }
        Path(folder, "grid.yaml").write_text(json.dumps(sweep))
        command = [sys.executable, "-m", "arena_ray.sweep", "grid.yaml"]
        started, sizes = time.perf_counter(), []
        driver = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        for line in driver.stdout:
            if line.startswith("scored"):
                sizes.append(driver.memory_info().rss / 2**30)
        assert driver.wait() == 0 and len(sizes) == count + 1
    return {"seconds": time.perf_counter() - started, "process_gib": [round(x, 3) for x in sizes[:: count // 3][1:]]}


def run(rounds):
    """Each is measured once."""
    growth = {}
    for kind, count in (("rows", 2000), ("rows", 20000), ("tokens", 256), ("tokens", 2560)):
        laps, _ = alternate(__name__, {kind: [kind, count]}, 1, warm_up=int(kind == "tokens"))
        growth[f"{count} {kind}"] = laps[kind][0]
    return {"growth": growth | {f"{count} points": points(count) for count in (30, 300)}}
