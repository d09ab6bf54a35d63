"""A tuned SmolLM2-135M, served as users serve it: by `pipeline`, by vLLM as a LoRA, and by llama.cpp."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import pipeline

from arena_ray import export, load_results, run_sweep
from arena_ray.config.loading import SHIPPED

pytestmark = pytest.mark.cluster
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = """
import json, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from transformers import AutoTokenizer

if __name__ == "__main__":
    model, adapter, questions = sys.argv[1:]
    llm = LLM(model, enable_lora=True, dtype="float32", max_model_len=128, enforce_eager=True, max_num_seqs=8)
    chats = [[{"role": "user", "content": question}] for question in json.loads(questions)]
    template = AutoTokenizer.from_pretrained(adapter).chat_template
    options = {"lora_request": LoRARequest("tuned", 1, adapter), "chat_template": template}
    replies = llm.chat(chats, SamplingParams(temperature=0, max_tokens=12), **options)
    print("\\nreplies", json.dumps([reply.outputs[0].text for reply in replies]))
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    sweep = {
        "name": "tickets",
        "model": MODEL,
        "data": {"path": str(SHIPPED / "support_tickets.csv"), "holdout": 48},
        "methods": ["lora"],
        "train": {"lr": 3e-3, "steps": 24},
        "chat": {"system": "Route it."},
        "general": [{"name": "facts", "limit": 2, "max_tokens": 2}],
        "eval": {"max_tokens": 12, "everyday": False, "probe_prompts": 0, "probabilities": False},
        "analysis": {"spectra": False},
    }
    torch.set_num_threads(2)
    run_sweep(sweep, storage=(folder := tmp_path_factory.mktemp("serving")), runner="local")
    torch.set_num_threads(1)
    return folder


@pytest.fixture(scope="module")
def replies(store):
    rows = load_results("tickets", storage=store, table="replies").to_pylist()
    return {
        x["question"]: x["response"]
        for x in [x for x in rows if (x["role"], x["point_label"]) == ("target", "alpha=1")][:8]
    }


def test_through_pipeline_with_no_arguments(store, replies, tmp_path):
    chat = pipeline("text-generation", str(export("tickets", tmp_path / "model", storage=store)))
    assert {x: chat([{"role": "user", "content": x}])[0]["generated_text"][-1]["content"] for x in replies} == replies


def test_its_adapter_through_vllms_lora_serving(store, replies, tmp_path, monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    adapter = export("tickets", tmp_path / "adapter", adapter=True, storage=store)
    (script := tmp_path / "serve.py").write_text(SERVE)
    command = [sys.executable, script, MODEL, adapter, json.dumps(list(replies))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert json.loads(re.search(r"^replies (.*)", done.stdout, re.MULTILINE)[1]) == list(replies.values())


def test_its_q8_file_through_llama_server(store, cli):
    """The export fails if the server's prompt tokens differ from ours."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not installed")
    status, said = cli("export", "tickets", "--format", "gguf", "--out", "quantised", "--storage", store)
    assert status == 0, said
    after, before = map(float, re.search(r"scores ([\d.]+) .* against ([\d.]+)", said).groups())
    assert before > 30 and abs(after - before) < 5  # one question of 24
    assert 'SYSTEM """Route it."""' in Path("quantised/Modelfile").read_text()
