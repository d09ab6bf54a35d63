"""A tuned SmolLM2-135M, served as users serve it: by `pipeline`, by vLLM as a LoRA, by llama.cpp and by Ollama."""

import io
import json
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout

import mlflow
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer, pipeline

import tiny
from arena_ray import export, load_results, run_sweep
from arena_ray.checkpoints.ollama import modelfile
from arena_ray.config.loading import SHIPPED
from arena_ray.models.chat import Chat, Renderer
from arena_ray.models.message import Message
from arena_ray.models.source import Source
from ollama_server import Ollama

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
        "train": {"lr": 3e-3, "steps": 24, "anchor": "none"},
        "variants": ["interpolate"],
        "general": [{"name": "facts", "limit": 2, "max_tokens": 2}],
        "eval": {"max_tokens": 12, "everyday": False, "probe_prompts": 0},
    }
    folder = tmp_path_factory.mktemp("serving")
    run_sweep(sweep, storage=folder, runner="local")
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


@pytest.fixture(scope="module")
def quantised(store):
    """The folder of its GGUF file, and what the export said. That fails if llama.cpp's prompt tokens are not ours."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not installed")
    with redirect_stdout(said := io.StringIO()):
        folder = export("tickets", store / "quantised", format="gguf", register="quantised", storage=store)
    return folder, said.getvalue()


def test_its_q8_file_through_llama_server(quantised):
    after, before = map(float, re.search(r"scores ([\d.]+) .* against ([\d.]+)", quantised[1]).groups())
    assert before > 30 and abs(after - before) < 5  # one question of 24


def test_its_q8_file_through_mlflows_registry(store, quantised, replies):
    (folder,) = (path.parent for path in (store / "mlflow").rglob("MLmodel"))
    served = mlflow.pyfunc.load_model(str(folder)).predict(list(replies))
    assert sum(map(str.__eq__, served, replies.values())) >= len(replies) - 1


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not installed")
    with Ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_its_modelfile_gives_the_stored_prompts_and_replies_under_ollama(store, quantised, replies, ollama):
    """SmolLM2's template has a default system prompt, which Ollama's own look-alike lacks."""
    ollama.create("tuned", quantised[0] / "Modelfile")
    tables = (pq.read_table(path, columns=["prompt"]) for path in (store / "generations").rglob("*.parquet"))
    stored_prompts = {prompt for table in tables for prompt in table["prompt"].to_pylist()}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    same = 0
    for question, reply in replies.items():
        chat = [{"role": "user", "content": question}]
        served = ollama.chat("tuned", chat)
        assert ollama.prompt("tuned", chat) in stored_prompts
        assert served["prompt_eval_count"] == len(tokenizer.encode(ollama.prompt("tuned", chat)))
        same += served["message"]["content"] == reply
    assert same >= len(replies) - 1  # eight bits may tip one
    long_chat = [{"role": "user", "content": "Where is my parcel? " * 900}]
    assert ollama.chat("tuned", long_chat, num_predict=1)["prompt_eval_count"] > 4500


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "llama3_2", "gemma3", "phi3"])
def test_ollama_writes_a_chat_as_the_models_own_template_does(base, quantised, ollama, tmp_path, template):
    renderer = Renderer(Chat(Source(str(base)), Source(str(base)), tiny.real_template(template)))
    (tmp_path / "model.gguf").symlink_to(quantised[0] / "model.gguf")
    (tmp_path / "Modelfile").write_text(modelfile("model.gguf", renderer, 512))
    ollama.create("other", tmp_path / "Modelfile")
    turns = [
        Message("system", 'Be """brief""".'),
        Message("user", "{{ .Hi }}"),
        Message("assistant", "Hi."),
        Message("user", "Bye"),
    ]
    for chat in (turns[1:2], turns[:2], turns[1:], turns):
        expected = renderer.text(chat).removeprefix("<|bos|>")
        assert ollama.prompt("other", [turn.fields() for turn in chat]) == expected
