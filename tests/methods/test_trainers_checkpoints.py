"""Checkpoints as trainers leave them, and QLoRA."""

import json
import pickle
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast

import architectures
import tiny
from arena_ray import InputError, apply_variant, export, read_updates
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.models.source import Source
from arena_ray.training import loop
from arena_ray.training.sft import Batch, update


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("arena_ray.models.quantised.local_cache", lambda name: tmp_path)


def assert_same(model, live, tokens=tiny.TOKENS):
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(tokens).logits, live.eval()(tokens).logits, atol=1e-4, rtol=0)


def test_a_trainers_folder_is_its_last_checkpoint_or_a_trajectory(base, tmp_path):
    live = {
        step: tiny.stock_checkpoint(base, tmp_path / f"run/checkpoint-{step}", "lora", step / 200)
        for step in (2, 9, 10)
    }
    (tmp_path / "run/checkpoint-11").mkdir()  # as an interrupted save leaves it
    assert_same(tiny.stock(export(tmp_path / "run", tmp_path / "out")), live[10])
    entry = {"path": str(tmp_path / "run"), "trajectory": True}
    results, _ = tiny.swept(tiny.sweep(base, tmp_path, methods=[], checkpoints=[entry]), tmp_path / "store")
    found = [(row.point_label, row.checkpoint.rpartition("-")[2], row.status) for row in results.rows[1:]]
    assert found == [("alpha=0.5", "10", "ok"), ("alpha=1", "10", "ok"), ("step=2", "2", "ok"), ("step=9", "9", "ok")]


TOUCHING_TOKENS = [
    {},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"trainable_token_indices": [3, 260]},
    {"trainable_token_indices": {"embed_tokens": [3, 260], "lm_head": [5]}},
    "full",
]


def with_tokens(base, folder, options, rows, added):
    """As a user adds tokens: to the tokenizer, and by resizing the model. The base has five rows to spare."""
    model, tokenizer = tiny.stock(base), PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.add_tokens([f"<new{number}>" for number in range(added)])
    model.resize_token_embeddings(rows, mean_resizing=False)
    live = tiny.perturb(model if options == "full" else peft.get_peft_model(model, tiny.peft_config("lora", **options)))
    live.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return live


@pytest.mark.parametrize(
    ("family", "rows", "added"),
    [("llama", 264, 0), ("llama", 264, 2), ("llama", 270, 11), ("llama", 261, 2), ("qwen2", 270, 11)],
)
@pytest.mark.parametrize("options", TOUCHING_TOKENS, ids=str)
def test_new_tokens_and_tying_equal_the_live_model_and_new_rows_stay_whole(
    families, family, options, rows, added, tmp_path
):
    live = with_tokens(base := families[family], tmp_path / "tuned", options, rows, added)
    if family == "qwen2" and options == {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}:
        with pytest.raises(InputError, match="both an embedding and a head"):  # peft saved no head
            read_updates(tmp_path / "tuned")
        return
    whole = tiny.stock(export(tmp_path / "tuned", tmp_path / "whole", base=base))
    assert_same(whole, live, torch.arange(rows)[None])
    old = 259 if added else rows
    for alpha in (0, 0.5):
        apply_variant(part := tiny.stock(base), tmp_path / "tuned", base=base, alpha=alpha)
        for get in ("get_input_embeddings", "get_output_embeddings"):
            start, found, end = (getattr(model, get)().weight for model in (tiny.stock(base), part, whole))
            torch.testing.assert_close(found[old : old + added], end[old : old + added])
            torch.testing.assert_close(found[:old], start[:old].lerp(end[:old], alpha))


def test_a_checkpoint_with_new_tokens_is_swept_and_keeps_its_head_tied(base, tmp_path):
    with_tokens(base, tmp_path / "tuned", {}, 270, 11)
    described = tiny.sweep(base, tmp_path, methods=[], checkpoints=[str(tmp_path / "tuned")], chat={})
    results, _ = tiny.swept(described, tmp_path / "store", "variants.0.alpha=[0, 1]", "eval.probe_prompts=2")
    assert [row.status for row in results.rows] == ["ok"] * 3 and results.rows[2].general_probe.kl > 0
    assert "lm_head.weight" not in load_file(export(tmp_path / "tuned", tmp_path / "out") / "model.safetensors")


def test_a_pad_token_in_an_unused_row_that_did_not_train_changes_nothing(base, tmp_path):
    with_tokens(base, tmp_path, {}, 264, 1)
    assert Checkpoint.open(str(tmp_path)).base_weights().vocabulary is None


def test_new_tokens_whose_rows_were_not_saved_are_refused(base, tmp_path):
    with_tokens(base, tmp_path, {}, 270, 11).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(InputError, match="save_embedding_layers=True"):
        read_updates(tmp_path)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    ("name", "rename"),
    [
        ("lora", lambda key: f"module.{key}"),
        ("lora", lambda key: key.replace("base_model.model.", "base_model.model._orig_mod.")),
        ("lora", lambda key: key.replace(".weight", ".default.weight")),
        ("vera", lambda key: f"module.{key}"),
        ("full", lambda key: f"_orig_mod.module.{key}"),
        ("full", lambda key: key.replace(".mlp", "._checkpoint_wrapped_module.mlp")),
    ],
)
def test_wrappers_prefixes_and_pickled_tensors_are_read(base, tmp_path, name, rename, pickled):
    live = tiny.stock_checkpoint(base, tmp_path / "tuned", name)
    (path,) = (tmp_path / "tuned").glob("*.safetensors")
    tensors = {rename(key): tensor.clone() for key, tensor in load_file(path).items()}
    path.unlink()
    if pickled:
        torch.save(tensors, path.with_name("pytorch_model.bin" if name == "full" else "adapter_model.bin"))
    else:
        save_file(tensors, path)
    assert_same(tiny.stock(export(tmp_path / "tuned", tmp_path / "out", base=base)), live)


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
def test_a_pickle_that_holds_code_is_refused_and_not_run(base, tmp_path, save):
    tiny.stock_checkpoint(base, tmp_path, "lora")
    (tmp_path / "adapter_model.safetensors").unlink()
    save({"weight": _Touches(tmp_path / "ran")}, tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        read_updates(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_export_stops_at_the_checkpoints_own_end_token(tmp_path):
    base = tiny.save_model(tmp_path / "base", instruct=False)
    tiny.stock_checkpoint(base, tmp_path / "tuned", "lora")
    tiny.save_tokenizer(tmp_path / "tuned", eos="<|end|>")
    model = tiny.stock(export(tmp_path / "tuned", tmp_path / "out"))
    reply = model.generate(tiny.TOKENS[:1], max_new_tokens=9, sequence_bias=[[[tiny.END], 1e3]])[0, 12:]
    assert reply.tolist() == [tiny.END] and tiny.EOS in model.generation_config.eos_token_id


def in_nf4(base):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel computes in bf16
    return model


@pytest.mark.parametrize("name", ["lora", "dora", "adalora", "oft", "vera", "ia3"])
def test_qloras_loss_is_that_of_stock_peft_with_bitsandbytes(base, tmp_path, name):
    methods = [{"name": name, **tiny.method(name).model_dump(exclude_unset=True)}]
    (ready,) = tiny.runs(tiny.sweep(base, tmp_path, methods=methods), tmp_path / "store", "train.quantize=nf4")
    learner, batch = loop.new_learner(ready.run, ready.store, 10), tiny.transcripts((3, 20, 5))
    learner.method.write_checkpoint(tiny.perturb(learner.model), [], Source(str(base)), tmp_path)
    found = update(learner, [Batch.of(batch)], 1e-3)["loss"]
    losses = []
    for model in (in_nf4(base), tiny.stock(base)):
        model = peft.PeftModel.from_pretrained(model, tmp_path)
        scores = [tiny.stock_logprobs(model, one.tokens)[one.spans[0][0] - 1 :] for one in batch]
        losses.append(-torch.cat(scores).mean().item())
    assert found == pytest.approx(losses[0], rel=1e-5) and found != pytest.approx(losses[1], rel=1e-4)


def test_quantize_is_an_axis_and_its_points_are_merged_into_the_unquantised_base(base, tmp_path):
    described = tiny.sweep(base, tmp_path)
    results, _ = tiny.swept(described, tmp_path / "store", "train.quantize=[none, nf4]", "variants.0.alpha=1")
    _, plain, quantised = results.rows
    assert (plain.trial_label, quantised.trial_label) == ("lora rank=4 quantize=none", "lora rank=4 quantize=nf4")
    assert plain.trial == tiny.plan(described, tmp_path / "store").trials[0].key and quantised.status == "ok"
    live = peft.PeftModel.from_pretrained(tiny.stock(base), quantised.checkpoint)
    assert_same(tiny.stock(export(quantised.checkpoint, tmp_path / "out")), live)


@pytest.mark.parametrize(("override", "message"), [("methods=[pissa]", "pissa cannot"), ("algorithm=grpo", "only SFT")])
def test_what_cannot_be_quantised_is_refused(base, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        tiny.inputs(tiny.sweep(base, tmp_path), "train.quantize=nf4", override)


def test_an_adapter_of_a_base_that_is_stored_in_four_bits_equals_the_live_model(base, tmp_path):
    in_nf4(base).save_pretrained(stored := tmp_path / "four-bit")
    tiny.save_tokenizer(stored)
    live = tiny.perturb(peft.get_peft_model(in_nf4(stored), tiny.peft_config("lora")))
    live.save_pretrained(tmp_path / "tuned")
    assert Checkpoint.open(str(tmp_path / "tuned")).base.location == str(stored)
    assert_same(tiny.stock(export(tmp_path / "tuned", tmp_path / "out")), live)
    described = tiny.sweep(stored, tmp_path, methods=[], checkpoints=[str(tmp_path / "tuned")])
    assert all(row.status == "ok" for row in tiny.swept(described, tmp_path / "store")[0].rows)


def test_experts_that_are_stored_in_mxfp4_are_read_as_their_values(tmp_path):
    base = architectures.save("gpt_oss", tmp_path / "base")
    tensors, config = load_file(base / "model.safetensors"), json.loads((base / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x93, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 3, dtype=torch.uint8)
    save_file(tensors, (stored := shutil.copytree(base, tmp_path / "mxfp4")) / "model.safetensors", {"format": "pt"})
    (stored / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    tiny.stock_checkpoint(base, tmp_path / "tuned", "lora", target_modules=["q_proj"])
    stack = tiny.stock(export(tmp_path / "tuned", tmp_path / "out", base=stored)).model.layers[0].mlp.experts.down_proj
    assert stack[0, :2, 0].tolist() == [1.5 / 8, -0.5 / 8]  # the codes 3 and 9, low half first, times 2^-3
