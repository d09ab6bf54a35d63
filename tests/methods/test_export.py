import json
import os
import subprocess
import sys
import weakref

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, GenerationConfig

import tiny
from arena_ray import InputError, apply_variant, export
from arena_ray.models.weights import TensorFiles, Weights, save_model

ADAPTERS = ["lora", "dora", "pissa", "adalora", "oft", "miss", "vera", "ia3"]


def expected_logits(base, checkpoint, **options):
    apply_variant(model := tiny.stock(base), checkpoint, base=base, **options)
    return tiny.logits(model)


@pytest.mark.parametrize("small", [0, 2**26])
def test_changing_a_tensor_that_was_read_changes_no_later_reading(tmp_path, small, monkeypatch):
    monkeypatch.setattr("arena_ray.models.weights.SMALL_FILE_BYTES", small)
    save_file({"x": torch.ones(3)}, file := tmp_path / "model.safetensors")
    (files := TensorFiles([file]))["x"].zero_()
    assert files["x"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", [*ADAPTERS, "full"])
def test_a_model_has_the_bases_names_shapes_and_dtype(tmp_path, name):
    base = tiny.save_model(tmp_path / "base", "qwen2", dtype=torch.bfloat16)
    live = tiny.stock_checkpoint(base, tmp_path / "tuned", name)
    found, start = (
        Weights.of_model(x) for x in (export(tmp_path / "tuned", tmp_path / "out", base=base, alpha=0.5), base)
    )
    assert {k: (x.shape, x.dtype) for k, x in found.items()} == {k: (x.shape, x.dtype) for k, x in start.items()}
    exact = export(tmp_path / "tuned", tmp_path / "exact", base=base, dtype="float32")
    torch.testing.assert_close(tiny.logits(tiny.stock(exact)), tiny.logits(live), atol=1e-4, rtol=0)
    card = (tmp_path / "out/README.md").read_text()
    assert all(words in card for words in (f'"name": "{name}"', '"alpha": 0.5')) and str(base) not in card


@pytest.mark.parametrize(
    "variant", [{"alpha": 0.4}, {"variant": "min_rho"}, {"variant": "layer_drop", "layers": 0}], ids=str
)
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_loads_in_stock_peft_on_the_original_base(families, tmp_path, name, variant):
    base = families["qwen2"]
    tiny.stock_checkpoint(base, tmp_path / "tuned", name, modules_to_save=["lm_head"] if name == "lora" else None)
    loaded = peft.PeftModel.from_pretrained(
        tiny.stock(base), export(tmp_path / "tuned", tmp_path / "out", adapter=True, **variant)
    )
    torch.testing.assert_close(
        tiny.logits(loaded), expected_logits(base, tmp_path / "tuned", **variant), atol=1e-4, rtol=0
    )


def test_the_checkpoints_own_template_stop_tokens_and_untied_head_are_kept(base, tmp_path):
    live = tiny.stock_checkpoint(base, tuned := tmp_path / "tuned", "lora", modules_to_save=["lm_head"])
    tiny.save_tokenizer(tuned, template="own {{ messages[0].content }}")
    (tuned / "generation_config.json").write_text('{"eos_token_id": [5, 257]}')
    out = export(tuned, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(out).chat_template.startswith("own")
    assert GenerationConfig.from_pretrained(out).eos_token_id == [257, 5]
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    torch.testing.assert_close(tiny.logits(tiny.stock(out)), tiny.logits(live), atol=1e-4, rtol=0)


def test_shards_are_written_and_released_one_at_a_time(base, tmp_path):
    alive, most = [], 0

    def tensors():
        nonlocal most
        for name, tensor in Weights.of_model(base).items():
            most = max(most, sum(x.nbytes for ref in alive if (x := ref()) is not None))
            alive.append(weakref.ref(tensor))
            yield name, tensor

    save_model(tensors(), tmp_path, shard_bytes=70_000)
    (tmp_path / "config.json").write_text((base / "config.json").read_text())
    assert len(list(tmp_path.glob("model-*"))) > 3 and most <= 2 * 70_000
    assert torch.equal(tiny.logits(tiny.stock(tmp_path)), tiny.logits(tiny.stock(base)))


def test_a_refused_export_writes_and_loses_nothing(base, tmp_path, cli):
    tiny.stock_checkpoint(base, tmp_path / "tuned", "oft")
    with pytest.raises(InputError, match="peft has no adapter"):
        export(tmp_path / "tuned", tmp_path / "out", adapter=True, alpha=0.5, path="dense")
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]
    status, said = cli("export", "tuned", "--out", "tuned")
    assert status == 2 and "not an empty folder" in said and (tmp_path / "tuned/adapter_config.json").exists()
    assert cli("export", "tuned", "--variant", "block_drop", "--set", "p=5e-1", "--out", "out")[0] == 0


def test_stock_vllm_loads_an_export(base, tmp_path):
    pytest.importorskip("vllm")
    live = tiny.stock_checkpoint(base, tmp_path / "tuned", "oft", modules_to_save=["lm_head"])
    code = """
import sys, vllm
llm = vllm.LLM(sys.argv[1], dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**26, distributed_executor_backend="uni")
(output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, vllm.SamplingParams(temperature=0, max_tokens=6))
print("tokens", *output.outputs[0].token_ids)
"""
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    command = [sys.executable, "-c", code, export(tmp_path / "tuned", tmp_path / "out")]
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    expected = live.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)[0, 3:].tolist()
    assert " ".join(map(str, ["tokens", *expected])) in said
