"""What both sides of every comparison are given."""

import csv
import os
import random
from pathlib import Path

from arena_ray.hardware import this_machine
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.source import Source
from arena_ray.tasks.loading import Task
from arena_ray.tasks.sources import Locations
from arena_ray.tasks.task import DataSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DTYPE = "bfloat16" if this_machine().cpu_has_bf16 else "float32"
"""The faster on this processor, for us and for the peers."""
ATTENTIONS = "eager", "sdpa"
LOCATIONS = Locations(data_dir=Path(os.environ["DATA_DIR"]) if os.environ.get("DATA_DIR") else None)


def source():
    return Source.find(MODEL)


def folder():
    return str(source().folder())


def renderer():
    return Renderer(Chat(source(), source()))


def gsm8k(rows, rewarded=False):
    return Task(DataSettings(name="gsm8k", limit=rows), LOCATIONS).training_set(rewarded)


def tickets(every, split="train"):
    """Banking77's messages with their intents, in a random order. Only every nth intent is kept."""
    with LOCATIONS.find(f"support/banking77/{split}.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    intents = sorted({intent for _, intent in rows})[::every]
    kept = list({text: (text, intent) for text, intent in rows if intent in intents}.values())
    random.Random(0).shuffle(kept)
    return kept


def write_csv(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def short_answers(sciq, nq_open, max_tokens):
    """Two general benchmarks with generated replies, of so many questions."""
    science = {"name": "sciq", "path": "harness/sciq/validation.parquet", "columns": {"answer": "correct_answer"}}
    science |= {"prompt": "{question} Answer in one short sentence.", "grader": "nq", "limit": sciq}
    trivia = {"name": "nq_open", "prompt": "{prompt}? Answer in one short sentence.", "limit": nq_open}
    return [x | {"max_tokens": max_tokens} for x in (science, trivia)]


def peft_config(method, dropout=0.0):
    import peft

    if method == "oft":
        return peft.OFTConfig(oft_block_size=32, target_modules=MODULES, task_type="CAUSAL_LM")
    return peft.LoraConfig(r=8, lora_alpha=16, lora_dropout=dropout, target_modules=MODULES, task_type="CAUSAL_LM")


def perturbed(method, base=None):
    """A stock peft model, moved about as far as a short fine-tune moves it."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(base or folder(), dtype=torch.float32), peft_config(method)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 2e-3 * torch.randn_like(parameter)
    return model
