"""What is decided for a GPU before anything runs on it, with torch told that there is one."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

import architectures
import tiny
from arena_ray import InputError
from arena_ray.config import schema
from arena_ray.config.loading import load_config
from arena_ray.engines import memory as engine_memory
from arena_ray.engines import vllm_engine
from arena_ray.engines.engine import EngineSetup
from arena_ray.models.layout import ModelLayout
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.runners import choose_runner
from arena_ray.work.train import Training
from benchmarks import precision

GIB = 2**30


@pytest.fixture
def card(monkeypatch):
    found = SimpleNamespace(total_memory=22 * GIB)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    return found


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.QWEN_7B))
    return tmp_path


def test_a_machines_gpu_is_used_unless_a_profile_is_named(card, monkeypatch):
    default, named = load_config("quickstart"), load_config("quickstart", "cpu")
    assert default.sweep.resources.gpu and choose_runner(None, default.sweep.resources) == "ray"
    assert not named.sweep.resources.gpu and named.command[-2:] == ("--profile", "cpu")
    assert default.sweep.model_dump(exclude={"resources"}) == named.sweep.model_dump(exclude={"resources"})
    for installed, engine in ((True, "vllm"), (None, "transformers")):
        monkeypatch.setattr(schema, "find_spec", lambda name, installed=installed: installed)
        assert load_config("quickstart", "gpu").sweep.engine == engine


@pytest.mark.parametrize(
    ("gib", "settings", "advice"),
    [
        (22, ["methods=[lora]"], "--set train.micro_batch_tokens=1024 would fit"),
        (19.2, ["methods=[{name: lora, rank: 64}]", "train.micro_batch_tokens=1024"], "nf4 would fit, as QLoRA"),
        (79, ["methods=[full]"], "--set resources.zero=3 --set resources.workers=4 would fit"),
        (22, ["methods=[lora]", "algorithm=grpo"], "take a smaller model"),
        (8, ["methods=[lora]"], "take a smaller model"),
    ],
)
def test_what_will_not_fit_the_card_is_refused_with_settings_that_do(card, qwen, gib, settings, advice):
    def check(*more):
        return checked_cells(Finder(load_config({"model": str(qwen)}, "gpu", [*settings, *more])))

    card.total_memory = int(gib * GIB)
    with pytest.raises(InputError, match=f"a GPU has {gib:.1f}: .*{advice}") as refusal:
        check()
    remedy = re.findall(r"--set (\S+)", str(refusal.value))
    assert check(*remedy or ["resources.gpu_memory=79"])


def test_a_rollout_engine_takes_what_its_trainer_leaves_of_the_card(card, qwen, base, tmp_path):
    def share(gib, trainer_gib):
        card.total_memory = gib * GIB
        engine = SimpleNamespace(device=torch.device("cuda", 0), dtype=torch.bfloat16, _sleeps=True)
        setup = EngineSetup(str(qwen), trainer_bytes=trainer_gib * GIB)
        return vllm_engine.VllmEngine._for_the_device(engine, setup)["gpu_memory_utilization"]

    assert [round(gib * share(gib, held)) for gib, held in ((40, 15), (80, 15), (80, 50))] == [23, 63, 28]
    described = tiny.sweep(base, tmp_path, algorithm="grpo", methods=["full"])
    (training,) = tiny.pieces(tiny.plan(described, tmp_path / "store"), Training)
    alone, sharded = training.rollout_engine(), training.rollout_engine(3, 8)
    assert alone.trainer_bytes >= 16 * tiny.stock(base).num_parameters() > 3 * sharded.trainer_bytes


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2", "llama"])
def test_a_hybrids_cache_holds_the_state_of_all_its_sequences(tmp_path, family):
    model = architectures.stock(family, architectures.save(family, tmp_path))
    output = model(tiny.TOKENS[:1], use_cache=True)
    layers = (output.get("cache_params") or output.past_key_values).layers
    states = [x for layer in layers for x in getattr(layer, "recurrent_states", {}).values()]
    layout = ModelLayout.of_config(json.loads((tmp_path / "config.json").read_text()))
    size = sum(state.numel() for state in states)
    assert layout.recurrent_state == size
    card = (engine_memory.WORKSPACE_BYTES + 2 * layout.parameters + 40.5 * 4 * size) / engine_memory.MOST_SHARE
    assert engine_memory.vllm_sizes(layout, 2, card).get("max_num_seqs") == (40 if size else None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["engine_options.max_num_seqs=8"], "only vLLM takes them"),
        (["engine=vllm", "engine_options.dtype=half"], "dtype follows from the sweep's other settings"),
    ],
)
def test_engine_options_that_cannot_hold_are_refused(base, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tiny.inputs(tiny.sweep(base, tmp_path), *settings)


@pytest.mark.parametrize("name", precision.NAMES)
def test_training_in_bf16_gains_what_fp32_does_at_grpos_rate(tmp_path, name):
    rows = tiny.transcripts((9,) * 8)
    folder = str(tiny.save_model(tmp_path, dtype=torch.bfloat16))
    found = precision.compare(folder, name, list(zip(rows[::2], rows[1::2], strict=True)), 1)
    assert found["gain"] == pytest.approx(1, abs=0.05) and found["cosine"] > 0.95
