"""Checkpoints that stock transformers and peft saved, read into updates."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from arena_ray import InputError, apply_variant, read_updates

STOCK = ["full", "lora", "dora", "pissa", "adalora", "oft", "miss", "vera", "ia3"]


def at(base, checkpoint, **options):
    model = tiny.stock(base)
    apply_variant(model, checkpoint, base=base, **options)
    return model


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("name", STOCK)
def test_alpha_runs_from_the_base_to_stock_peft(families, family, name, tmp_path):
    base = families[family]
    live, start = tiny.stock_checkpoint(base, tmp_path, name), tiny.stock(base).state_dict()
    assert all(torch.equal(x, start[key]) for key, x in at(base, tmp_path, alpha=0).state_dict().items())
    assert (tiny.logits(live) - tiny.logits(tiny.stock(base))).abs().max() > 0.01
    torch.testing.assert_close(tiny.logits(at(base, tmp_path)), tiny.logits(live), atol=1e-4, rtol=0)
    end = (live if name == "full" else live.merge_and_unload()).state_dict()
    for key, found in at(base, tmp_path, alpha=0.3, path="dense").state_dict().items():
        expected = start[key].double() + 0.3 * (end[key].double() - start[key].double())
        torch.testing.assert_close(found.double(), expected, atol=2e-6, rtol=0)


OPTIONS = [
    ("lora", {"use_rslora": True}),
    ("lora", {"rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 7}, "alpha_pattern": {"down_proj": 3}}),
    ("lora", {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    ("lora", {"modules_to_save": ["lm_head"]}),
    ("lora", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    ("lora", {"target_modules": ["q_proj", "lm_head", "embed_tokens"]}),
    ("lora", {"bias": "all"}),
    ("dora", {"use_rslora": True, "rank_pattern": {"o_proj": 2}}),
    ("oft", {"use_cayley_neumann": False}),
    ("oft", {"num_cayley_neumann_terms": 3}),
    ("oft", {"block_share": True}),
    ("oft", {"r": 4, "oft_block_size": 0}),
    ("miss", {"init_weights": "mini", "mini_r": 4}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_pefts_options_are_heeded(families, name, options, tmp_path):
    live = tiny.stock_checkpoint(families["qwen3"], tmp_path, name, **options)
    torch.testing.assert_close(tiny.logits(at(families["qwen3"], tmp_path)), tiny.logits(live), atol=1e-4, rtol=0)


def test_a_large_rotation_merges_as_it_ran_and_reports_its_error(base, tmp_path):
    live = tiny.stock_checkpoint(base, tmp_path, "oft", size=0.15)
    torch.testing.assert_close(tiny.logits(at(base, tmp_path)), tiny.logits(live), atol=1e-4, rtol=0)
    rotation = live.base_model.model.model.layers[0].mlp.up_proj.get_delta_weight("default").detach().double()
    error = torch.linalg.matrix_norm(rotation.T @ rotation - torch.eye(64), 2)
    assert error > 0.05
    assert read_updates(tmp_path)["model.layers.0.mlp.up_proj.weight"].orthogonality_error() == pytest.approx(
        float(error), rel=1e-4
    )


@pytest.mark.parametrize(
    ("config", "formula"),
    [
        ({}, lambda q, i: i + 2 * q + 2 * q @ q + 2 * q @ q @ q + q @ q @ q @ q),
        ({"peft_version": None}, lambda q, i: i + 2 * q + 2 * q @ q + 2 * q @ q @ q + 2 * q @ q @ q @ q),
        ({"use_cayley_neumann": False}, lambda q, i: (i - q) @ torch.linalg.inv(i + q)),
    ],
)
@pytest.mark.parametrize(("path", "factor"), [("generator", 0.36), ("strength", 0.6)])
def test_ofts_paths_follow_the_map_that_it_was_trained_with(base, tmp_path, config, formula, path, factor):
    tiny.stock_checkpoint(base, tmp_path, "oft", size=0.2)
    edit(tmp_path, **config)
    module = "model.layers.1.mlp.down_proj"
    upper = torch.zeros(12, 8, 8, dtype=torch.float64)
    rows, columns = torch.triu_indices(8, 8, 1)
    upper[:, rows, columns] = load_file(tmp_path / "adapter_model.safetensors")[
        f"base_model.model.{module}.oft_R.weight"
    ].double()
    rotation = formula(factor * torch.block_diag(*(upper - upper.mT)), torch.eye(96, dtype=torch.float64))
    expected = tiny.stock(base).get_submodule(module).weight.double() @ rotation.T
    found = at(base, tmp_path, alpha=0.36, path=path).get_submodule(module).weight
    torch.testing.assert_close(found.double(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("lora", {"init_lora_weights": "pissa_niter_4"}, "changed the base model"),
        ("lora", {"init_lora_weights": "olora"}, "changed the base model"),
        ("lora", {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ("lora", {"an_option_of_the_future": True}, "an_option_of_the_future"),
        ("lora", {"r": 2}, "rank 2"),
        ("lora", {"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ("lora", {"base_model_name_or_path": "/no/such/model"}, "--base"),
        ("oft", {"coft": True}, "coft"),
        ("miss", {"init_weights": "bat"}, "bat"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(base, tmp_path, name, changes, reason):
    tiny.stock_checkpoint(base, tmp_path, name)
    edit(tmp_path, **changes)
    with pytest.raises(InputError, match=reason):
        read_updates(tmp_path)


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("shape", [{"layers": 1}, {"intermediate_size": 128}], ids=str)
def test_a_base_that_does_not_fit_is_refused(base, tmp_path, name, shape):
    tiny.stock_checkpoint(base, tmp_path / "tuned", name)
    with pytest.raises(InputError, match=r"does not fit|no module of the base"):
        read_updates(tmp_path / "tuned", base=tiny.save_model(tmp_path / "other", **shape))


@pytest.mark.parametrize("rope", [{"rope_theta": 1e6}, {"rope_scaling": {"type": "linear", "factor": 2.0}}])
def test_a_full_model_with_other_positions_is_refused(base, tmp_path, rope):
    config = shutil.copytree(base, tmp_path / "long") / "config.json"
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if "rope" not in k} | rope))
    with pytest.raises(InputError, match="its rope"):
        read_updates(config.parent, base=base)


def test_quantised_bases_pickles_and_stray_tensors_are_refused(base, tmp_path):
    tiny.stock_checkpoint(base, adapter := tmp_path / "adapter", "lora")
    config = shutil.copytree(base, tmp_path / "four-bit") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"load_in_4bit": True}}))
    with pytest.raises(InputError, match=r"16-bit.*--base"):
        read_updates(adapter, base=config.parent)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file(tensors | {"base_model.model.model.layers.0.mlp.up_proj.lora_C": torch.ones(1)}, path)
    with pytest.raises(InputError, match="lora_C"):
        read_updates(adapter)
    path.rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="is damaged, or holds more than tensors"):
        read_updates(adapter)
    with pytest.raises(InputError, match="with --base"):
        read_updates(base)


def test_a_converted_pissa_adapter_reads_as_it_ran(base, tmp_path):
    model = peft.get_peft_model(tiny.stock(base), tiny.peft_config("pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    expected = tiny.logits(tiny.perturb(model))
    model.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    torch.testing.assert_close(tiny.logits(at(base, tmp_path / "end")), expected, atol=1e-4, rtol=0)
