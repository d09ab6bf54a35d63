"""What people do without this project: TRL trains, peft merges, and lm-evaluation-harness scores each point.

It is all one process, so nothing is imported or loaded twice. It has the faster dtype, eager attention in training,
and our fp32 kernel and allocator settings.

`python -m benchmarks.usual_tools JOB.json` writes `scores.json` beside the job. The first of its tasks is the target.
A job with `out` tries alphas only of the trial that is best on that, and saves the point with the best sum of scores.
"""

import json
import sys
from copy import deepcopy
from itertools import product
from pathlib import Path

import peft
import torch
from datasets import load_dataset
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.kernels import use_fast_linear
from benchmarks import inputs

GENERATING_BATCH, SCORING_BATCH = 64, 16


def train(base, trial, data, folder):
    """With no recomputed layers, and a loss on the replies alone."""
    from trl import SFTConfig, SFTTrainer

    def as_chat(row):
        prompt, reply = row.values()
        return {
            "prompt": [{"role": "user", "content": prompt}],
            "completion": [{"role": "assistant", "content": reply}],
        }

    rows = load_dataset("csv", data_files=data, split="train")
    config = SFTConfig(
        folder,
        learning_rate=trial["lr"],
        max_steps=trial["steps"],
        per_device_train_batch_size=trial["batch_size"],
        lr_scheduler_type="cosine",
        warmup_steps=trial["steps"] // 10,
        adam_beta2=0.95,
        weight_decay=0.01,
        gradient_checkpointing=False,
        bf16=inputs.DTYPE == "bfloat16",
        use_cpu=True,
        report_to="none",
        save_strategy="no",
    )
    model = deepcopy(base)
    model.set_attn_implementation("eager")
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=rows.map(as_chat, remove_columns=rows.column_names),
        peft_config=inputs.peft_config(trial["method"]),
    )
    use_fast_linear(trainer.model)
    trainer.train()
    trainer.model.save_pretrained(folder)
    return folder


@torch.no_grad()
def merged(base, adapter, alpha):
    """LoRA's B and OFT's generator are both linear in alpha."""
    model = peft.PeftModel.from_pretrained(deepcopy(base), adapter)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "oft_R" in name:
            parameter *= alpha
    return model.merge_and_unload()


def scores(model, tokenizer, tasks, manager):
    """In percent, by task. A task in a chat is generated, and the others are scored by likelihood."""
    use_fast_linear(model := deepcopy(model).eval())
    found = {}
    for task in tasks:
        is_chat, name = task.get("chat", False), f"local_{Path(task['harness']).stem}"
        results = simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=GENERATING_BATCH if is_chat else SCORING_BATCH),
            tasks=[name],
            num_fewshot=task.get("shots"),
            apply_chat_template=is_chat,
            task_manager=manager,
            bootstrap_iters=0,
            log_samples=False,
        )["results"]
        metric = task.get("metric", "exact_match" if is_chat else "acc")
        found[Path(task["harness"]).stem] = results[name][f"{metric},none"] * (1 if metric == "chrf" else 100)
    return found


def main(file):
    job, folder = json.loads(file.read_text()), file.parent
    base = AutoModelForCausalLM.from_pretrained(inputs.MODEL, dtype=inputs.DTYPE)
    tokenizer = AutoTokenizer.from_pretrained(inputs.MODEL)
    manager = TaskManager(include_path=folder, include_defaults=False)
    (target, *general), known = job["tasks"], {}

    def scored(adapter, alpha, tasks):
        """No point answers a task twice."""
        found = known.setdefault((adapter, alpha), {})
        lacking = [task for task in tasks if Path(task["harness"]).stem not in found]
        found |= scores(merged(base, adapter, alpha), tokenizer, lacking, manager)
        return found

    adapters = [train(base, trial, job["data"], f"{folder}/adapter-{n}") for n, trial in enumerate(job["trials"])]
    if "out" in job:
        adapters = [max(adapters, key=lambda adapter: sum(scored(adapter, 1.0, [target]).values()))]
    points = [{"scores": scores(base, tokenizer, general if "out" in job else job["tasks"], manager)}]
    points += [{"at": at, "scores": scored(*at, job["tasks"])} for at in product(adapters, job["alphas"])]
    if "out" in job:
        best = max(points[1:], key=lambda point: sum(point["scores"].values()))
        merged(base, *best["at"]).save_pretrained(job["out"])
        tokenizer.save_pretrained(job["out"])
    (folder / "scores.json").write_text(json.dumps(points))


if __name__ == "__main__":
    keep_freed_memory()
    main(Path(sys.argv[1]))
