import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from arena_ray import ArenaError
from arena_ray.doctor import machine, numerics, sampling
from arena_ray.doctor.specimen import random_model
from arena_ray.engines.engine import Engine
from arena_ray.methods import fused
from arena_ray.models.packing import Pack
from arena_ray.models.source import Source
from arena_ray.training.settings import Sft
from arena_ray.updates import merge
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator


def verdicts(said):
    lines = [line.split(maxsplit=1) for line in said.splitlines() if line.startswith(("  ok ", "  FAILED "))]
    return {text.partition(":")[0]: verdict for verdict, text in lines}


@pytest.mark.cluster
def test_a_sound_machine_passes_and_the_plan_then_uses_its_rates(cluster, base, cli, tmp_path):
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path)))
    before = json.loads(cli("plan", "tiny.yaml", "--json")[1])
    status, said = cli("doctor", f"--set=model={base}")
    checks = ["driver", "versions", "storage", f"model {base}", "lora step", "oft step", "merge", "spectrum", "engine"]
    assert status == 0 and verdicts(said) == dict.fromkeys([*checks, "adapter sync", "whole-model sync"], "ok"), said
    after = json.loads(cli("plan", "tiny.yaml", "--json")[1])
    assert (
        "timed on this machine" in before["assumptions"][0]
        and "measured by `arena-ray doctor`" in after["assumptions"][0]
    )
    rate = said.partition("lora step: ")[2].split()[2]
    assert f"trains at {rate} TFLOP/s" in after["assumptions"][0]
    other_engine = json.loads(cli("plan", "tiny.yaml", "--json", "--set=engine=vllm")[1])
    assert "timed on this machine" in other_engine["assumptions"][0]


def test_without_ray_and_vllm_it_runs_the_rest_and_says_what_is_missing(tmp_path):
    code = "import sys; sys.modules.update(ray=None, vllm=None, mlflow=None); from arena_ray.cli import main; main()"
    options = ["--profile=gpu", "--set=engine=vllm", "--set=model=./nowhere", "--set=train.dtype=float32"]
    done = subprocess.run(
        [sys.executable, "-c", code, "doctor", *options], cwd=tmp_path, capture_output=True, text=True
    )
    found = verdicts(done.stdout)
    assert done.returncode == 1 and "not installed: ray, vllm. Fix: " in done.stdout, done.stdout + done.stderr
    assert [found[check] for check in ("storage", "lora step", "oft step", "merge", "spectrum")] == ["ok"] * 5
    assert [found[check] for check in ("model ./nowhere", "versions", "engine")] == ["FAILED"] * 3
    assert all("Fix: " in line for line in done.stdout.splitlines() if "FAILED" in line)


def test_an_old_driver_is_named_with_the_one_that_is_needed(tmp_path, monkeypatch):
    if tiny.GPU:
        pytest.skip("this machine's driver works")
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 550.54.15\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(ArenaError, match=r"the driver is 550\.54\.15, and torch's CUDA 13\.0 needs 580 or newer"):
        machine.check_driver(needs_gpu=True)


def test_a_node_with_other_versions_is_found():
    with pytest.raises(ArenaError, match=r"peft is \S+ here, and 0\.1\.0 where"):
        machine.check_versions([], {"peft": "0.1.0"})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_whose_sequences_see_each_other_or_whose_adapter_is_left_out_fails(dtype, monkeypatch):
    def one_sequence(pack, layer, query, key, value, scoring):
        if value.shape[2] > 16:  # past the check that a model gets as it is loaded
            return scoring.attend(query, key, value).transpose(1, 2)
        return attend(pack, layer, query, key, value, scoring)

    attend, low_rank = Pack.attend, fused.low_rank
    faults = (Pack, "attend", one_sequence), (fused, "low_rank", lambda x, w, b, a, _: low_rank(x, w, b / 2, a))
    for fault in faults:
        with monkeypatch.context() as patched, pytest.raises(ArenaError, match="from stock"):
            patched.setattr(*fault)
            numerics.check_training(tiny.method("lora"), Sft(dtype=dtype))


@pytest.fixture(scope="module")
def specimen(tmp_path_factory):
    random_model().bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("specimen"))
    return folder


def test_a_merge_that_rounds_to_nearest_fails(specimen, monkeypatch):
    monkeypatch.setattr(merge, "round_stochastically", lambda values, uniforms, dtype: values.to(dtype))
    with pytest.raises(ArenaError, match="share of the update"):
        numerics.check_merge(specimen, "bfloat16")


@pytest.mark.parametrize("name", ["lora", "full"])
def test_an_engine_that_wakes_with_its_old_weights_fails(specimen, name, monkeypatch):
    sampler = Generator(EngineSpec("transformers", "bfloat16", Source(str(specimen)), False, sampling.CONTEXT))
    monkeypatch.setattr(Engine, "receive", lambda engine, tensors: engine._missing.clear())
    with pytest.raises(ArenaError, match="differ from the trainer's"):
        sampling.check_sync(tiny.method(name), Sft(), sampler, specimen, "bfloat16")
