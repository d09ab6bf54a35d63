"""What is decided for a GPU before anything runs on it, on configurations of real size and a stand-in's answers."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

import architectures
import tiny
from arena_ray import InputError, run_sweep
from arena_ray.cluster import ray_internals
from arena_ray.config.loading import load_config
from arena_ray.engines import memory as engine_memory
from arena_ray.engines import vllm_engine
from arena_ray.engines.engine import EngineSetup
from arena_ray.engines.packed_decoding import KeyValueCache
from arena_ray.hardware import Hardware
from arena_ray.models import packing
from arena_ray.models.decoder import logits, run_layers
from arena_ray.models.layout import ModelLayout
from arena_ray.planning import sizing
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.store.files import Store
from arena_ray.work.train import Training
from benchmarks import precision
from live_bytes import LiveBytes
from stand_in import GIB, Gpu


def qwen3(hidden, inner, layers, heads, tied=False):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": 128}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 151936}
    return sizes | {"model_type": "qwen3", "tie_word_embeddings": tied, "max_position_embeddings": 40960}


SMALL_QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
MODELS = {
    "Qwen/Qwen3-1.7B": qwen3(2048, 6144, 28, 16, tied=True),
    "Qwen/Qwen3-4B": qwen3(2560, 9728, 36, 32, tied=True),
    "Qwen/Qwen3-4B-Instruct-2507": qwen3(2560, 9728, 36, 32, tied=True),
    "Qwen/Qwen3-8B": qwen3(4096, 12288, 36, 32),
    "Qwen/Qwen3-14B": qwen3(5120, 17408, 40, 40),
    "Qwen/Qwen3-32B": qwen3(5120, 25600, 64, 64),
    "Qwen/Qwen2.5-7B": tiny.QWEN_7B,
    "Qwen/Qwen2.5-1.5B-Instruct": tiny.QWEN_7B | SMALL_QWEN | {"tie_word_embeddings": True},
}
TICKETS = str(Path(__file__).parents[1] / "sweeps/support_tickets.csv")


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """The models have their real sizes and no weights. Each benchmark has a few rows in its authors' layout."""
    folder = tmp_path_factory.mktemp("data")
    for name, config in MODELS.items():
        tiny.save_tokenizer(folder / "models" / name)
        (folder / "models" / name / "config.json").write_text(json.dumps(config | {"eos_token_id": tiny.END}))
    (folder / "datasets").mkdir()
    sums = [{"question": f"What is {n} + 1?", "response": f"\\boxed{{{n + 1}}}", "answer": n + 1} for n in range(80)]
    rows = {
        "openr1.train": sums[16:],
        **dict.fromkeys(("math500.test", "amc23.test", "aime24.test"), sums[:16]),
        "nq_open.test": [{"question": f"who is number {n}", "answer": [f"name{n}"]} for n in range(16)],
    }
    for name, listed in rows.items():
        tiny.write_rows(folder / f"datasets/{name}.jsonl", listed)
    return folder


@pytest.fixture
def plan(cli, data_dir, monkeypatch):
    """Plans a command. Returns its first line, all that it printed, and its JSON."""
    monkeypatch.setattr(sizing, "find_spec", lambda name: True)

    def run(*words):
        words = "plan", *words, "--data-dir", data_dir, "--set", "general=[nq_open]"
        status, said = cli(*words)
        if status:
            raise InputError(said)
        return said.splitlines()[0], said, json.loads(cli(*words, "--json")[1])

    return run


def test_the_readmes_command_on_one_card_is_bf16_vllm_and_one_process(plan, monkeypatch):
    Gpu(monkeypatch, "A10G")
    first, _, estimate = plan(TICKETS, "--model", "Qwen/Qwen3-4B")
    assert first.startswith(
        "profile gpu: Qwen/Qwen3-4B, trained in bfloat16, scored by vllm in bfloat16, on 1 x NVIDIA A10G with 22 GiB; "
        "sweep support_tickets, in this process"
    )
    assert 14 * GIB < estimate["trials"][0]["memory_per_gpu_bytes"] < 22 * GIB
    assert [task.name for task in load_config(TICKETS).sweep.general] == ["ifeval", "nq_open", "bbh"]


@pytest.mark.parametrize(
    ("card", "count", "model", "dtype"),
    [("H100", 8, "Qwen/Qwen3-4B-Instruct-2507", "bfloat16"), ("T4", 1, "Qwen/Qwen3-1.7B", "float32")],
)
def test_the_model_the_dtype_and_the_runner_follow_the_cards(plan, monkeypatch, card, count, model, dtype):
    Gpu(monkeypatch, card, count)
    first, _, _ = plan(TICKETS)
    assert f"{model}, trained in {dtype}, scored by vllm in {dtype}" in first and ("on Ray" in first) == (count > 1)
    config, named = load_config(TICKETS), load_config(TICKETS, "cpu")
    assert (config.sweep.resources.trials, config.sweep.resources.engines) == (count, count)
    assert not named.sweep.resources.gpu and named.command[-2:] == ("--profile", "cpu")


def test_vllm_is_taken_where_it_is_installed_and_worth_its_start_and_a_stored_sweep_keeps_its_engine(
    monkeypatch, tmp_path
):
    def engine(sweep, *overrides, is_installed=True):
        monkeypatch.setattr(sizing, "find_spec", lambda name: is_installed or None)
        return sizing.with_arithmetic(load_config(sweep, None, overrides), store).sweep.engine

    Gpu(monkeypatch, "H100")
    store = Store(str(tmp_path))
    assert (engine(TICKETS), engine(TICKETS, is_installed=False)) == ("vllm", "transformers")
    assert (engine("quickstart"), engine("quickstart", "algorithm=grpo")) == ("transformers", "vllm")
    stored = {"name": "quickstart", "config": {"engine": "vllm", "resources": {"gpu": True}}, "arenas": []}
    store.write_json("sweeps/quickstart/sweep.json", stored)
    assert engine("quickstart") == "vllm"


def test_a_head_with_no_gpu_takes_the_defaults_of_its_clusters_cards(plan, monkeypatch):
    workers = {"CPU": 192, "GPU": 8, "accelerator_type:H100": 1}
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    monkeypatch.setattr(ray_internals, "nodes_from_outside", lambda: ([{"CPU": 0}], [(workers, 4)]))
    first, _, estimate = plan("oft_grid")
    assert "Qwen/Qwen2.5-1.5B-Instruct, trained in bfloat16" in first and "32 x H100 with 79 GiB" in first
    assert len(estimate["trials"]) == 9 and estimate["wall_time"]["gpus"] == 32


def test_a_mac_is_told_that_it_runs_on_its_cpu(plan, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    assert "on this Mac's CPU" in plan(TICKETS, "--model", "Qwen/Qwen3-1.7B")[0]


def test_an_8b_model_on_22_gib_gets_a_context_that_vllms_cache_can_hold(plan, monkeypatch):
    Gpu(monkeypatch, "A10G")
    assert "with a context of 4,096 tokens" in plan(TICKETS, "--model", "Qwen/Qwen3-8B")[0]
    layout = ModelLayout.of_config(MODELS["Qwen/Qwen3-8B"])
    share = engine_memory.vllm_sizes(layout, 2, 22 * GIB, int(21.6 * GIB))["gpu_memory_utilization"]
    cache = share * 22 * GIB - 2 * layout.parameters - engine_memory.WORKSPACE_BYTES
    assert 4096 < cache / (36 * 2 * 8 * 128 * 2) < 16384
    with pytest.raises(InputError, match=r"eval\.max_length=8192 would fit"):
        plan(TICKETS, "--model", "Qwen/Qwen3-8B", "--set", "eval.max_length=16384")


def test_a_model_too_large_to_train_takes_a_4_bit_base_and_one_too_large_to_score_is_refused(plan, monkeypatch):
    Gpu(monkeypatch, "A10G")
    first, _, estimate = plan(TICKETS, "--model", "Qwen/Qwen3-8B", "--set", "methods=[{name: lora, rank: 96}]")
    assert "on a 4-bit base" in first and "quantize=nf4" in estimate["trials"][0]["label"]
    with pytest.raises(InputError, match=r"a GPU has 22.0: .*take a smaller model"):
        plan(TICKETS, "--model", "Qwen/Qwen3-14B")
    with pytest.raises(InputError, match=r"an engine for Qwen/Qwen3-14B needs"):
        plan(TICKETS, "--set", "judge.model=Qwen/Qwen3-14B")


def test_a_32b_model_gets_engines_that_span_gpus(data_dir, monkeypatch, tmp_path):
    def resources(card, *settings):
        Gpu(monkeypatch, card, 8)
        settings = "model=Qwen/Qwen3-32B", "engine=vllm", "general=[nq_open]", *settings
        return sizing.sized(load_config(TICKETS, None, settings, data_dir), Store(str(tmp_path))).sweep.resources

    assert resources("H100").engine_gpus == 1
    assert resources("H100", "algorithm=grpo").rollout_engines
    assert resources("H100", "engine_dtype=float32").engine_gpus == 2


def test_the_plan_gives_wall_time_and_money_for_the_card_and_the_dtype(plan, monkeypatch):
    def rate(estimate):
        return float(re.search(r"trains at (\S+) TFLOP", estimate["assumptions"][0])[1])

    Gpu(monkeypatch, "H100")
    _, said, fast = plan(TICKETS, "--set", "resources.price=3")
    time = fast["wall_time"]
    assert time["training_seconds"] > 0 < time["scoring_seconds"] and time["money"] == pytest.approx(
        time["seconds"] / 1200
    )
    assert time["seconds"] == pytest.approx(3600 * fast["totals"]["gpu_hours_left"])
    assert re.search(r"on one GPU: .* to train and .* to score. At 3 for a GPU-hour, that costs \d", said)
    assert 0.3 * 989 < rate(fast) < 0.45 * 989 and rate(plan(TICKETS, "--set", "train.dtype=float32")[2]) < 67
    Gpu(monkeypatch, "A10G")
    assert rate(plan(TICKETS)[2]) < 70


@pytest.mark.parametrize(("prompt", "reply"), [(100, 28), (3000, 512)])
def test_the_transformers_engines_largest_batch_fits_22_gib_on_fake_tensors(monkeypatch, prompt, reply):
    monkeypatch.setattr(packing, "has_varlen_kernel", lambda value: True)
    monkeypatch.setattr("arena_ray.models.kernels.USES_ONEDNN", False)
    config = MODELS["Qwen/Qwen3-4B"]
    layout = ModelLayout.of_config(config)
    rows = engine_memory.batch_tokens(layout, 2, 21 * GIB - 2 * layout.parameters) // (prompt + reply)
    pack = packing.Pack([(row, *range(prompt - 1)) for row in range(rows)], torch.device("cpu"))
    cache = KeyValueCache(pack, prompt + reply)
    with FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as live, torch.no_grad():
        AttentionInterface.register("arena_packed", packing.attention)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
        model.set_attn_implementation("arena_packed")
        hidden = run_layers(model, pack.tokens, pack.positions, cache)[0, :rows]
        scores = logits(model.config, hidden, model.lm_head.weight, None)
        held = [scores.log_softmax(-1).exp().cumsum(-1) for _ in range(2)]
    assert len(held) == 2 and 15 * GIB < live.peak < 21 * GIB


@pytest.mark.parametrize(
    ("gib", "settings", "advice"),
    [
        (22, ["methods=[lora]", "train.micro_batch_tokens=8192"], "--set train.micro_batch_tokens=auto would fit"),
        (20.2, ["methods=[{name: lora, rank: 96}]"], "nf4 would fit, as QLoRA"),
        (79, ["methods=[full]"], "--set resources.zero=3 --set resources.workers=2 would fit"),
        (22, ["methods=[lora]", "algorithm=grpo"], "take a smaller model"),
        (8, ["methods=[lora]"], "take a smaller model"),
    ],
)
def test_what_will_not_fit_the_card_is_refused_with_settings_that_do(monkeypatch, data_dir, gib, settings, advice):
    def check(*more):
        return checked_cells(Finder(load_config({"model": "Qwen/Qwen2.5-7B"}, None, [*settings, *more], data_dir)))

    Gpu(monkeypatch).properties.total_memory = int(gib * GIB)
    with pytest.raises(InputError, match=f"a GPU has {gib:.1f}: .*{advice}") as refusal:
        check()
    remedy = re.findall(r"--set (\S+)", str(refusal.value))
    assert check(*remedy or ["resources.gpu_memory=79"])


def test_vllm_can_sleep_and_takes_what_its_trainer_and_other_programs_leave(monkeypatch, data_dir, base, tmp_path):
    def taken(gib, trainer_gib, others_gib=0):
        gpu.properties.total_memory, gpu.held_by_others = gib * GIB, others_gib * GIB
        engine = SimpleNamespace(device=torch.device("cuda", 0), dtype=torch.bfloat16, _takes_handles=False)
        setup = EngineSetup(str(data_dir / "models/Qwen/Qwen2.5-7B"), trainer_bytes=trainer_gib * GIB)
        options = vllm_engine.VllmEngine._for_the_device(engine, setup)
        assert options["enable_sleep_mode"]
        return round(gib * options["gpu_memory_utilization"])

    gpu = Gpu(monkeypatch)
    assert [taken(40, 15), taken(80, 15), taken(80, 50), taken(80, 0), taken(80, 0, 30)] == [23, 63, 28, 68, 49]
    with pytest.raises(InputError, match=r"has 10\.0 GiB free"):
        taken(80, 0, 70)
    described = tiny.sweep(base, tmp_path, algorithm="grpo", methods=["full"])
    alone, sharded = (
        tiny.pieces(tiny.plan(described, tmp_path / "store", *settings), Training)[0].rollout_engine()
        for settings in ([], ["resources.zero=3", "resources.workers=8"])
    )
    assert alone.trainer_bytes >= 16 * tiny.stock(base).num_parameters() > 3 * sharded.trainer_bytes


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text", "mamba2"])
def test_the_cache_of_a_token_is_that_of_transformers(tmp_path, family):
    model = architectures.stock(family, architectures.save(family, tmp_path))
    output = model(tiny.TOKENS[:1, :2], use_cache=True)
    layers = (output.get("cache_params") or output.past_key_values).layers
    cached = sum(x.keys.numel() + x.values.numel() for x in layers if getattr(x, "keys", None) is not None)
    assert 2 * ModelLayout.of_config(json.loads((tmp_path / "config.json").read_text())).cached_values == cached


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
    assert engine_memory.vllm_sizes(layout, 2, card, 2 * card).get("max_num_seqs") == (40 if size else None)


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


def test_a_cpu_with_bf16_takes_it_for_a_bf16_model_unless_the_sweep_names_a_dtype_or_is_stored(tmp_path):
    def dtypes(model, *overrides, has_bf16=True):
        hardware = Hardware(cpu_has_bf16=has_bf16)
        config = load_config("quickstart", None, [f"model={tmp_path / model}", *overrides], hardware=hardware)
        sweep = sizing.with_arithmetic(config, store).sweep
        return sweep.sft.get("dtype", "float32"), sweep.engine_dtype

    def store_with(config):
        store.write_json("sweeps/quickstart/sweep.json", {"name": "quickstart", "config": config, "arenas": []})

    store = Store(str(tmp_path / "store"))
    narrow, wide = ("bfloat16", "bfloat16"), ("float32", "float32")
    for dtype in ("bfloat16", "float32"):
        tiny.save_model(tmp_path / dtype, dtype=getattr(torch, dtype))
    assert dtypes("bfloat16") == narrow
    assert dtypes("bfloat16", has_bf16=False) == dtypes("float32") == wide
    assert dtypes("bfloat16", "train.dtype=float32") == dtypes("bfloat16", "engine_dtype=float32") == wide
    store_with({"engine_dtype": "float32", "sft": {}})
    assert dtypes("bfloat16") == wide
    store_with({"engine_dtype": "bfloat16", "sft": {"dtype": "bfloat16"}})
    assert dtypes("bfloat16", has_bf16=False) == narrow


def test_a_sweep_of_another_name_takes_the_checkpoints_of_a_stored_fp32_sweep(tmp_path):
    described = tiny.sweep(tiny.save_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path)
    run_sweep(described | {"engine_dtype": "float32"}, storage=tmp_path / "store")
    config = load_config(described | {"name": "tiny-chosen"}, hardware=Hardware(cpu_has_bf16=True))

    def dtype_in(folder):
        return sizing.with_arithmetic(config, Store(str(tmp_path / folder))).sweep.engine_dtype

    assert (dtype_in("store"), dtype_in("empty")) == ("float32", "bfloat16")
