"""What the product exists to run, as far as a CPU allows. The GPUs are only declared to Ray."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import nodes
import tiny
from arena_ray import load_results
from arena_ray.store.files import Store

pytestmark = pytest.mark.cluster

SIZE = (
    "domains.math={data: {name: gsm8k, limit: 16}, target: [gsm8k]}",
    "methods.0.block_size=128",
    "variants.0.alpha=[0.4, 1]",
    "train.lr=2e-4",
    "train.batch_size=4",
    "train.steps=2",
    "eval={limit: 4, max_tokens: 8, probe_prompts: 2, probe_tokens: 4}",
    "analysis.layers=[0]",
    "resources={cpus: 1, workers: 2, trials: 2, engines: 1, graders: 1}",
)


def small_qwen(folder):
    """In bf16, with the biases of Qwen2.5's first layer and room for BBH's prompts, at a byte a token."""
    shape = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "max_position_embeddings": 8192}
    tiny.save_model(folder, "qwen2", tied=False, dtype=torch.bfloat16, instruct=False, **shape)
    tensors = load_file(folder / "model.safetensors")
    for name, largest in (("q_proj", 69), ("k_proj", 175)):
        bias = tensors[f"model.layers.0.self_attn.{name}.bias"]
        bias *= largest / bias.abs().max()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.xdist_group("ray start")
def test_doctor_and_oft_grid_in_the_paper_profile_through_ray_job_submit(tmp_path, real_data, s3):
    pytest.importorskip("vllm")
    options = ["--profile=paper", f"--storage={s3}", f"--data-dir={real_data}"]
    options += [f"--set={x}" for x in (f"model={small_qwen(tmp_path / 'model')}", *SIZE)]
    with nodes.private(tmp_path), nodes.head(tmp_path, "--num-cpus=3", "--num-gpus=3") as (_, address):

        def submit(*command):
            job = [nodes.RAY, "job", "submit", f"--address={address}", "--", sys.executable, *command]
            return subprocess.run(job, capture_output=True, text=True, timeout=1500)

        doctor = submit(
            str(Path(nodes.RAY).with_name("arena-ray")),
            "doctor",
            *(x for x in options if not re.search("methods|variants", x)),
        )
        sweep = submit("-m", "arena_ray.sweep", "oft_grid", *options)

    assert sweep.returncode == 0, sweep.stdout
    assert re.search(r"Trial name +status +.*lr.*step.*loss", sweep.stdout) and "2 TERMINATED" in sweep.stdout
    lines = [line.split(maxsplit=1) for line in doctor.stdout.splitlines() if line.startswith(("  ok ", "  FAILED "))]
    failed = [text.partition(":")[0] for verdict, text in lines if verdict != "ok"]
    assert failed == ([] if tiny.GPU else ["driver"]), doctor.stdout
    for check in ("engine", "adapter sync", "whole-model sync", "lora on 2 workers", "ZeRO-3 on 2 workers"):
        assert f"ok     {check}: " in doctor.stdout

    config = json.loads(Store(s3).read("sweeps/oft_grid/config.json"))["sweep"]
    assert (config["engine"], config["engine_dtype"], config["sft"]["dtype"]) == ("vllm", "bfloat16", "bfloat16")
    assert config["resources"]["gpu"]
    base, *points = load_results("oft_grid", storage=s3).to_pylist()
    assert len(points) == 2 * 3 and {row["status"] for row in (base, *points)} == {"ok"}
    assert all(row["rounding_error"] > 0 and row["kl_general"] is not None for row in points)
    benchmarks = load_results("oft_grid", storage=s3, table="benchmarks")["benchmark"].to_pylist()
    assert benchmarks == ["gsm8k", "ifeval", "nq_open", "bbh", "everyday"] * 7
    assert len(load_results("oft_grid", storage=s3, table="spectra")) == 2 * 7
