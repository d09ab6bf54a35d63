"""Ten alphas of a LoRA on three benchmarks with vLLM: one engine, against merging, saving and starting one for each."""

import json
import os
import subprocess
import sys
import tempfile

ALPHAS = [x / 10 for x in range(1, 11)]
BENCHMARKS, QUESTIONS, TOKENS = ("svamp", "ifeval", "nq_open"), 8, 32


def requests():
    from benchmarks import inputs

    renderer = inputs.renderer()
    questions = [question for name in BENCHMARKS for question in inputs.benchmark(name, limit=QUESTIONS).questions]
    return [renderer.prompt(question.messages) for question in questions], renderer.stop


def ours(clock, adapter, rounds):
    from actors.engine import Request
    from arena_ray.checkpoints.checkpoint import Checkpoint
    from arena_ray.cluster.connection import connect
    from arena_ray.updates.variants import Interpolate
    from arena_ray.work.engines import EngineSpec

    (prompts, stop), checkpoint = requests(), Checkpoint.open(adapter)

    class Host:
        def __init__(self):
            self.engine = EngineSpec("vllm", "float32", checkpoint.base, True, 1024).start()

        def point(self, alpha):
            self.engine.load(checkpoint.merge(Interpolate(alpha=alpha), self.engine.dtype), str(alpha))
            return [
                reply.tokens for reply in self.engine.generate([Request(prompt, TOKENS, stop) for prompt in prompts])
            ]

    with connect():
        import ray

        for _ in range(rounds):
            clock.start()
            host = ray.remote(num_cpus=ray.cluster_resources()["CPU"])(Host).remote()
            clock.lap(replies=[ray.get(host.point.remote(alpha)) for alpha in ALPHAS])
            ray.kill(host)


def restart(clock, adapter, rounds):
    import peft
    import torch
    from peft.helpers import rescale_adapter_scale
    from transformers import AutoModelForCausalLM

    from benchmarks import inputs

    asked = json.dumps(requests())
    for _ in range(rounds):
        clock.start()
        replies = []
        for alpha in ALPHAS:
            model = peft.PeftModel.from_pretrained(
                AutoModelForCausalLM.from_pretrained(inputs.folder(), dtype=torch.float32), adapter
            )
            with tempfile.TemporaryDirectory() as folder, rescale_adapter_scale(model, alpha):
                model.merge_and_unload().save_pretrained(folder)
                subprocess.run([sys.executable, "-m", "benchmarks.curve", folder, asked], check=True, stdout=sys.stderr)
                with open(f"{folder}/replies.json") as file:
                    replies.append(json.load(file))
        clock.lap(replies=replies)


def generate(folder, prompts, stop):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")
    from vllm import LLM, SamplingParams

    options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**31, "distributed_executor_backend": "uni"}
    llm = LLM(folder, dtype="float32", max_model_len=1024, skip_tokenizer_init=True, **options)
    sampling = SamplingParams(temperature=0, max_tokens=TOKENS, stop_token_ids=stop, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    with open(f"{folder}/replies.json", "w") as file:
        json.dump([list(output.outputs[0].token_ids) for output in outputs], file)


def run(rounds):
    from benchmarks import inputs
    from benchmarks.summary import entry
    from benchmarks.turns import alternate

    with tempfile.TemporaryDirectory() as adapter:
        inputs.perturbed("lora").save_pretrained(adapter)
        laps, first = alternate(__name__, {name: [name, adapter] for name in ("ours", "restart")}, rounds, warm_up=0)
    same = [
        a == b for pair in zip(*(x["replies"] for x in first.values()), strict=True) for a, b in zip(*pair, strict=True)
    ]
    assert sum(same) >= 0.98 * len(same), "the two sides generated different replies"
    result = entry(laps["ours"], laps["restart"], same_replies=f"{sum(same)} of {len(same)}")
    del result["ours"]["peak_gib"], result["peer"]["peak_gib"]  # the engines are other processes
    return {"curve_vs_restart": result}


if __name__ == "__main__":
    generate(sys.argv[1], *json.loads(sys.argv[2]))
