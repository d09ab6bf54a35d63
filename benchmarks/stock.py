"""Adapters trained by stock transformers and peft, as users bring them."""

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from arena_ray.tasks.loading import Task
from benchmarks import inputs


def train(method, data, folder, steps, rate, batch_size=8):
    torch.manual_seed(0)
    tokenizer, examples = AutoTokenizer.from_pretrained(inputs.MODEL), []
    for row in Task(data, inputs.LOCATIONS).training_set(False).rows:
        chat = [message.fields() for message in row.messages]
        tokens = tokenizer.apply_chat_template(chat).input_ids
        prompt = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True).input_ids)
        examples.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    base = AutoModelForCausalLM.from_pretrained(inputs.MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, inputs.peft_config(method))
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no"}
    settings = TrainingArguments(
        folder, max_steps=steps, learning_rate=rate, per_device_train_batch_size=batch_size, **quiet
    )
    Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), examples).train()
    model.save_pretrained(folder)
