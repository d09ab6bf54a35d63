"""Every kind of architecture, against stock transformers and peft."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import architectures
import tiny
from arena_ray import InputError, apply_variant, export, read_updates
from arena_ray.engines.engine import Request
from arena_ray.models.decoder import is_packed, load_decoder
from arena_ray.models.layout import ModelLayout
from arena_ray.models.source import Source
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update
from arena_ray.work.generator import Generator
from arena_ray.work.grade import Grading

BATCH = tiny.transcripts((3, 20, 5, 11))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda family: root / family if (root / family).exists() else architectures.save(family, root / family)


def layout_of(folder):
    return ModelLayout.of_config(Source(str(folder)).config())


def documented():
    """The table of families, by model type."""
    lines = (Path(__file__).parents[1] / "docs/models.md").read_text().splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    return {family: dict(zip(header, row, strict=True)) for row in rows for family in re.findall("`(.*?)`", row[1])}


def test_the_manual_lists_the_families_that_are_tested():
    assert set(documented()) == set(architectures.FAMILIES)


def stock_loss(model):
    pairs = [(one, model(torch.tensor([one.tokens])).logits[0].log_softmax(-1)) for one in BATCH]
    return -torch.cat([x[[n - 1 for n in one.supervised], one.tokens[one.spans[0][0] :]] for one, x in pairs]).mean()


@pytest.mark.parametrize("family", architectures.FAMILIES)
def test_loss_and_gradients_are_stock_pefts(folder_of, family, tmp_path, monkeypatch):
    layout, row = layout_of(base := folder_of(family)), documented()[family]
    learner = tiny.learner(
        base, "lora", Sft(max_grad_norm=1e9, gradient_checkpointing=True), experts=bool(layout.experts)
    )
    assert (
        row["Runs"]
        == ("packed" if is_packed(learner.model) else "padded")
        == ("padded" if layout.unpackable else "packed")
    )
    assert (row["Experts"] == "yes", row["Vision"] == "yes") == (
        bool(layout.experts),
        bool(architectures.FAMILIES[family][1]),
    )
    assert layout.layers == 2 and learner.trainable_params == learner.method.count(layout)
    assert not any(re.search("vis|router|mlp.gate\\.", name) for name in learner.optimizer.parameters)
    learner.method.write_checkpoint(tiny.perturb(learner.model), [], Source(str(base)), tmp_path)
    reference = peft.PeftModel.from_pretrained(architectures.stock(family, base), tmp_path, is_trainable=True)
    (loss := stock_loss(reference)).backward()
    monkeypatch.setattr(learner.optimizer, "zero_grad", lambda: None)
    metrics = update(learner, [Batch.of(BATCH)], 1e-3)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, parameter in learner.optimizer.parameters.items():
        expected = reference.base_model.model.get_parameter(name).grad
        assert expected.norm() > 0 and torch.dist(parameter.grad.cpu(), expected) < 1e-3 * expected.norm(), name


def stock_adapter(family, base, folder, model=None, **options):
    """On every linear module, as users ask for it. That takes in the experts, the routers and the vision model."""
    targets = {"mamba2": ["in_proj"], "gemma4": r".*language_model.*_proj"}.get(family, "all-linear")
    config = peft.LoraConfig(**{"r": 2, "target_modules": targets} | options)
    live = tiny.perturb(peft.get_peft_model(model or architectures.stock(family, base), config))
    live.save_pretrained(folder)
    return live.eval()


@pytest.mark.parametrize("family", architectures.FAMILIES)
def test_the_export_of_a_stock_adapter_is_pefts_own_merge(folder_of, family, tmp_path):
    live = stock_adapter(family, base := folder_of(family), tmp_path / "adapter")
    exported = architectures.stock(family, export(tmp_path / "adapter", tmp_path / "out", base=base))
    apply_variant(applied := architectures.stock(family, base), tmp_path / "adapter", base=base)
    expected, start = live.merge_and_unload().state_dict(), architectures.stock(family, base).state_dict()
    assert tiny.distance(exported.state_dict(), expected) < 1e-6 > tiny.distance(applied.state_dict(), expected)
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    for name, change in read_updates(tmp_path / "adapter", base=base).items():
        torch.testing.assert_close(change.apply(start[name]), expected[name])


@pytest.mark.parametrize("family", architectures.FAMILIES)
def test_a_sweep_scores_what_it_exports_and_leaves_the_rest_of_the_model(folder_of, family, tmp_path):
    base = folder_of(family)
    methods = [{"name": "oft", "block_size": 8}, {"name": "full", "train": {"lr": 1e-3}}]
    described = tiny.sweep(base, tmp_path, methods=methods, analysis={"layers": [1]}, variants=["min_rho"])
    overrides = "train.steps=2", "eval.probe_prompts=2", "eval.probe_tokens=3", "eval.limit=3"
    results, _ = tiny.swept(described, tmp_path / "store", *overrides)
    assert all(row.status == "ok" and row.general_probe.kl > 0 for row in results.rows[1:]) and results.spectra
    requests = [Request(one.tokens[: one.spans[0][0]], 8, (tiny.END,)) for one in BATCH]
    for row, trial in zip(results.rows[1:], results.arena.trials, strict=True):
        model = architectures.stock(family, export(row.checkpoint, tmp_path / row.method, "min_rho"))
        generator = Generator((point := tiny.pieces(trial, Grading)[0].model).engine)
        generator.load(point)
        for request, reply in zip(requests, generator.engine.generate(requests), strict=True):
            prompt = torch.tensor([request.prompt])
            expected = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, do_sample=False)
            assert request.prompt + reply.tokens == tuple(expected[0].tolist())
            scores = tiny.stock_logprobs(model, request.prompt + reply.tokens)[-len(reply.tokens) :]
            (scored,) = generator.engine.score([request.prompt + reply.tokens], [len(request.prompt)])
            torch.testing.assert_close(
                torch.tensor([reply.logprobs, scored.logprobs]), scores.expand(2, -1), atol=2e-4, rtol=0
            )
        start = architectures.stock(family, base).state_dict()
        changed = [name for name, tensor in model.state_dict().items() if not tensor.equal(start[name])]
        assert changed and not any(re.search("vis|projector", name) for name in changed)
    whole = architectures.stock(family, results.rows[2].checkpoint)
    assert results.rows[2].trainable_params == sum(
        x.numel() for name, x in whole.named_parameters() if not re.search("vis|projector", name)
    )


@pytest.mark.parametrize("name", ["lora", "full"])
def test_a_checkpoint_of_the_language_model_alone_is_exported_as_the_whole_model(folder_of, tmp_path, name):
    text = AutoModelForCausalLM.from_pretrained(base := folder_of("qwen3_5"), dtype=torch.float32)
    if name == "lora":
        text = stock_adapter("qwen3_5", base, tmp_path / "tuned", text, rank_pattern={"model.layers.1.mlp.up_proj": 5})
    else:
        tiny.perturb(text).save_pretrained(tmp_path / "tuned")
    exported = architectures.stock("qwen3_5", export(tmp_path / "tuned", tmp_path / "out", base=base))
    torch.testing.assert_close(tiny.logits(exported), tiny.logits(text), atol=1e-4, rtol=0)


def test_an_adapter_with_the_names_of_transformers_4_is_read(folder_of, tmp_path):
    live = stock_adapter("gemma3", base := folder_of("gemma3"), tmp_path, target_modules=r".*language_model.*q_proj")
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name.replace("model.language_model", "language_model.model"): x for name, x in tensors.items()}, path)
    apply_variant(model := architectures.stock("gemma3", base), tmp_path, base=base)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(live), atol=1e-4, rtol=0)


def test_an_adapter_with_a_module_for_each_expert_is_read(folder_of, tmp_path):
    stock_adapter(
        "mixtral", base := folder_of("mixtral"), tmp_path / "adapter", target_modules=["q_proj"], lora_alpha=2
    )
    module, (b, a) = "model.layers.1.block_sparse_moe.experts.2.w3", (torch.randn(96, 2), torch.randn(2, 64))
    tensors = {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    expected = load_file(base / "model.safetensors")
    expected[f"{module}.weight"] += 0.5 * b @ a
    out = export(tmp_path / "adapter", tmp_path / "out", base=base, alpha=0.5)
    assert tiny.distance(load_file(out / "model.safetensors"), expected) < 1e-6


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_one_stack_of_experts_is_read(folder_of, family, tmp_path):
    options = {
        "target_modules": ["q_proj"],
        "target_parameters": ["1.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj"],
    }
    live = stock_adapter(family, base := folder_of(family), tmp_path, **options)
    apply_variant(model := architectures.stock(family, base), tmp_path, base=base)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(live), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["dora", "ia3", "vera"])
def test_other_methods_on_conv1d_are_stock_pefts(folder_of, tmp_path, name):
    base = folder_of("gpt2")
    learner = Learner(load_decoder(str(base), torch.float32, tiny.DEVICE), tiny.method(name), Sft(), 1)
    learner.method.write_checkpoint(tiny.perturb(learner.model), [], Source(str(base)), tmp_path)
    live = peft.PeftModel.from_pretrained(architectures.stock("gpt2", base), tmp_path)
    apply_variant(model := architectures.stock("gpt2", base), tmp_path)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(live), atol=1e-4, rtol=0)


def edited_config(folder, edit):
    (path := folder / "config.json").write_text(json.dumps(edit(json.loads(path.read_text()))))
    return folder


def test_a_head_of_its_own_reaches_the_engine_where_a_family_has_another_word_for_tying(tmp_path):
    base = edited_config(architectures.save("lfm2", tmp_path / "base"), lambda x: x | {"tie_embedding": True})
    live = stock_adapter("lfm2", base, tmp_path / "tuned", modules_to_save=["lm_head"])
    plan = tiny.plan(tiny.sweep(base, tmp_path, methods=[], checkpoints=[str(tmp_path / "tuned")]), tmp_path)
    generator = Generator((point := tiny.pieces(plan.trials[0], Grading)[-1].model).engine)
    generator.load(point)
    (scored,) = generator.engine.score([BATCH[1].tokens])
    torch.testing.assert_close(
        torch.tensor(scored.logprobs), tiny.stock_logprobs(live, BATCH[1].tokens), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("factor", [8.0, 4.0])
def test_a_full_model_is_held_against_a_config_of_transformers_4_by_what_it_means(tmp_path, factor):
    def older(config, factor):
        rope = {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": factor}}
        return config | {"text_config": {k: v for k, v in config["text_config"].items() if "rope" not in k} | rope}

    base = edited_config(
        architectures.save("gemma3", tmp_path / "base", layer_types=["sliding_attention", "full_attention"]),
        lambda x: older(x, 8.0),
    )
    tiny.perturb(architectures.stock("gemma3", base)).save_pretrained(tmp_path / "tuned")
    edited_config(base, lambda x: older(x, factor))
    with nullcontext() if factor == 8 else pytest.raises(InputError, match="rope scaling in full_attention"):
        assert read_updates(tmp_path / "tuned", base=base)


def test_buffers_that_older_files_hold_are_carried_through_a_full_fine_tune(tmp_path):
    base, layer = architectures.save("gpt_neox", tmp_path / "base"), "gpt_neox.layers.0.attention"
    buffers = {f"{layer}.bias": torch.ones(1, 1, 8, 8).bool(), f"{layer}.masked_bias": torch.tensor(-torch.inf)}
    save_file(load_file(base / "model.safetensors") | buffers, base / "model.safetensors", {"format": "pt"})
    results, _ = tiny.swept(tiny.sweep(base, tmp_path, methods=["full"]), tmp_path / "store", "train.steps=1")
    exported = load_file(export(results.rows[1].checkpoint, tmp_path / "out", alpha=0.5) / "model.safetensors")
    assert all(exported[name].equal(buffer) for name, buffer in buffers.items())


def test_experts_that_are_stored_transposed_are_exported_so(tmp_path):
    base = architectures.save("qwen3_vl_moe", tmp_path / "base")
    tensors = {
        name: x.mT.contiguous() if ".experts." in name else x
        for name, x in load_file(base / "model.safetensors").items()
    }
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    live = stock_adapter(
        "qwen3_vl_moe", base, tmp_path / "tuned", target_modules=["q_proj"], target_parameters=["experts.down_proj"]
    )
    out = export(tmp_path / "tuned", tmp_path / "out")
    assert {name: x.shape for name, x in load_file(out / "model.safetensors").items()} == {
        name: x.shape for name, x in tensors.items()
    }
    torch.testing.assert_close(
        tiny.logits(architectures.stock("qwen3_vl_moe", out)), tiny.logits(live), atol=1e-4, rtol=0
    )


ON_VLLM = """
import json, sys
import tiny
from arena_ray.training import loop
from arena_ray.work.generator import Generator
from arena_ray.work.train import Training

store, plan = tiny.prepared(json.loads(sys.argv[1]), sys.argv[2])
trainings = tiny.pieces(plan, Training)
sampler = Generator(trainings[0].rollout_engine())
spec, engine = trainings[0].engine, sampler.engine
for training in trainings:
    sampler._tensors = {}
    loop.train(training.trained, store, lambda step, total, metrics, _: print("STEP", json.dumps(metrics)), sampler=sampler)

receive = engine._receive
engine._receive = lambda tensors: receive((name, 2 * x if "norm" in name else x) for name, x in tensors)
try:
    spec.require_faithful(engine, sampler.base)
except Exception as error:
    print(error)
"""


@pytest.mark.cluster
@pytest.mark.parametrize(("family", "dtype"), [("qwen3_moe", "float32"), ("lfm2", "float32")])
def test_grpo_steps_keep_vllm_in_step_with_the_trainer(folder_of, family, dtype, tmp_path):
    """In a process of its own, as vLLM takes one engine to a process."""
    pytest.importorskip("vllm")
    methods = [
        {"name": "lora", "experts": "moe" in family, "train": {"lr": 3e-2}},
        {"name": "full", "train": {"lr": 3e-3}},
    ]
    described = tiny.sweep(
        folder_of(family), tmp_path, algorithm="grpo", methods=methods, engine="vllm", engine_dtype=dtype
    )
    described["grpo"] |= {"reward": "own_graders:checksum", "steps": 2, "kl": 0.01, "max_prompt_tokens": 64}
    done = subprocess.run(
        [sys.executable, "-c", ON_VLLM, json.dumps(described), tmp_path / "store"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    steps = [json.loads(line.removeprefix("STEP")) for line in done.stdout.splitlines() if line.startswith("STEP")]
    assert len(steps) == 4 and all(step["logprob_gap"] < (1e-3 if dtype == "float32" else 0.03) for step in steps)
    assert min(steps[1]["kl"], steps[3]["kl"]) > 5e-3  # so a stale engine would be far off
    assert "not computing the same model" in done.stdout


def test_the_plan_says_that_a_model_runs_padded(folder_of, tmp_path, cli):
    (tmp_path / "sweep.yaml").write_text(json.dumps(tiny.sweep(folder_of("lfm2"), tmp_path)))
    status, output = cli("plan", "sweep.yaml")
    assert status == 0 and "runs padded" in output


def test_experts_are_refused_for_a_model_that_has_none(base, tmp_path):
    with pytest.raises(InputError, match="has no experts"):
        tiny.inputs(tiny.sweep(base, tmp_path, methods=[{"name": "lora", "experts": True}]))
