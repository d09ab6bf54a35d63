"""Sweep files, their errors, and what they stand for. Nothing here starts Ray."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tiny
from arena_ray import InputError
from arena_ray.config import grid
from arena_ray.config.loading import SHIPPED, load_config
from arena_ray.models.layout import ModelLayout, empty_model
from arena_ray.models.source import Source
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.planning.inputs import read_inputs
from arena_ray.store.files import Store

QWEN = tiny.QWEN_7B
LLAMA = {
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
}
LLAMA |= {"num_hidden_layers": 28, "vocab_size": 128256, "tie_word_embeddings": True}
SMOL = LLAMA | {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
}
COUNTS = {
    "full": (7_615_616_512, 3_212_749_824),
    "oft": (17_554_432, 11_554_816),
    **dict.fromkeys(("lora", "pissa", "milora"), (20_185_088, 12_156_928)),
    "dora": (21_575_680, 12_931_072),
    "adalora": (30_279_984, 18_237_744),
    "miss": (11_124_736, 6_193_152),
    "vera": (1_440_768, 824_320),
    "ia3": (1_820_672, 917_504),
}


def config_only(folder, config):
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def plan(cli, sweep, *settings):
    status, said = cli("plan", sweep, "--json", *(word for setting in settings for word in ("--set", setting)))
    assert status == 0, said
    return json.loads(said)


def test_parameter_counts_are_the_protocols_from_a_config_alone(cli):
    models = [config_only("a", QWEN), config_only("b", LLAMA)]
    trials = plan(cli, "lora_vs_oft", f"model={models}", f"methods={list(COUNTS)}")["trials"]
    assert {name: tuple(x["trainable_params"] for x in trials if x["method"] == name) for name in COUNTS} == COUNTS
    assert not Path("arena-results").exists()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_direct_count_is_that_of_transformers(families, family):
    config = Source(str(families[family])).config() | {"mlp_bias": True}
    direct, built = ModelLayout.of_config(config), ModelLayout.of_model(empty_model(config))
    assert (direct.linears, direct.parameters) == (built.linears, built.parameters)


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_shipped_sweeps_suit_every_profiles_model(name):
    shapes = {
        "cpu": SMOL,
        "paper": QWEN,
        "gpu": QWEN | {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12},
    }
    for profile, shape in shapes.items():
        sweep, layout = load_config(name, profile).sweep, ModelLayout.of_config(shape)
        assert all(cell.method.count(layout) for cell in grid.cells(sweep))
        for variant in grid.variants(sweep):
            variant.check(layout.layers)


def test_table2_is_the_papers_grid_at_the_papers_settings():
    sft, grpo = (grid.cells(load_config(name, "paper").sweep) for name in ("table2_sft", "table2_grpo"))
    assert (len(sft), len(grpo)) == (17 * 2 * 2, 3 * 2 * 2)
    assert {(x.method_name == "full", x.train.lr, x.train.batch_size, x.train.beta2) for x in sft + grpo} == {
        (True, 5e-5, 256, 0.95),
        (False, 2e-4, 256, 0.95),
        (True, 1e-6, 256, 0.999),
        (False, 1e-5, 256, 0.999),
    }


def test_later_layers_win_and_an_exponent_is_a_number(tmp_path):
    (tmp_path / "parent.yaml").write_text(
        "extends: lora_vs_oft\ntrain: {lr: 2e-4, batch_size: 3, warmup: 0.2}\nseed: [1, 2]"
    )
    text = "extends: parent.yaml\nmethods: [lora, {name: oft, train: {lr: [1e-5, 3E-5]}}]\nprofiles: {cpu: {train: {batch_size: 5, epochs: 2}}}"
    (tmp_path / "child.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    sweep = load_config(str(tmp_path / "child.yaml"), None, ["train.warmup=5e-1", "methods.0.rank=2", "seed=7"]).sweep
    found = grid.cells(sweep)
    assert [(x.method_name, x.train.lr) for x in found] == [("lora", 2e-4), ("oft", 1e-5), ("oft", 3e-5)]
    first = found[0]
    assert (sweep.name, first.subject.seed, first.method.rank) == ("child", 7, 2)
    assert (first.train.batch_size, first.train.warmup, first.train.total_steps(50)) == (5, 0.5, 20)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("trian.lr=1", "'trian' is unknown; did you mean 'train'"),
        ("train.learning_rate=1", "train.learning_rate"),
        ("train.batchsize=1", "did you mean 'batch_size'"),
        ("train.lr=fast", "train.lr: Input should be a valid number"),
        ("train.lr=.nan", "train.lr"),
        ("train.steps=true", "train.steps"),
        ("train.lr=[]", "empty list"),
        ("train.lr={low: 1, high: 2}", "search: optuna"),
        ("trials=3", "go together"),
        ("train.batch_size=999", "only 16 usable rows"),
        ("train.learning_rate=1", "did you mean 'lr'"),
        ("methods=[{name: lora, r: 1}]", "did you mean 'rank'"),
        ("methods=[qlora]", "lora with train.quantize: nf4"),
        ("general=[safety]", "'safety' is unknown; the choices are"),
        ("methods=[lorra]", "did you mean 'lora'"),
        ("methods=[{name: lora, rnak: 1}]", "methods[0].rnak: the key 'rnak' is unknown; did you mean 'rank'"),
        ("methods=[{name: oft, block_size: 24}]", "24 does not divide the layers' input widths [64, 96]"),
        ("methods=[{name: lora, target_modules: [qproj]}]", "did you mean 'q_proj'"),
        ("methods=[no_such_module:Method]", "cannot import"),
        ("variants=[{name: interpolate, alpha: -1}]", "variants[0].alpha"),
        ("variants=[saferho]", "did you mean 'safe_rho'"),
        ("variants=[{name: block_drop, p: 0.5}]", "none of the variants applies"),
        ("engine=vlm", "did you mean 'vllm'"),
        ("algorithm=grop", "did you mean 'grpo'"),
        ("general=[if_eval]", "did you mean 'ifeval'"),
        ("general=[{name: facts, grader: maths}]", "did you mean 'math'"),
        ("general=[{name: facts, limt: 1}]", "general[0].limt: the key 'limt' is unknown; did you mean 'limit'"),
        ("data=trian.jsonl", "did you mean 'train.jsonl'"),
        ("model=./nowhere", "'./nowhere' is neither a folder nor a Hub id"),
        ("resources.workers=[2, 1]", "resources.workers"),
        ("eval.max_length=8", "do not fit the context of 8"),
        ("seed", "expected key=value"),
        ("seed=9223372036854775808", "seed: a whole number must lie within 64 bits"),
        ("train.steps=9223372036854775808", "within 64 bits"),
    ],
)
def test_a_mistake_gets_the_same_one_line_from_plan_and_from_sweep_before_any_work(
    cli, base, tmp_path, setting, message, monkeypatch
):
    monkeypatch.setattr("arena_ray.commands.sweep.started", None)
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path)))
    status, said = cli("sweep", "tiny.yaml", "--set", setting)
    assert status == 2 and message in said.splitlines()[-1] and "Traceback" not in said
    assert cli("plan", "tiny.yaml", "--set", setting) == (2, said.splitlines()[-1] + "\n")


def test_plan_gives_each_trials_schedule_and_a_time_for_this_machine(cli, base, tmp_path):
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path, train={"lr": 0.02, "batch_size": 4})))
    status, said = cli("plan", "tiny.yaml", "--set=train.epochs=3")
    assert status == 0 and "time here" in said and "H100" not in said and "GPU" not in said
    assert next(line for line in said.splitlines() if "lora" in line).split()[3:6] == ["0.02", "12", "4"]


def test_plan_prices_a_race_at_its_most_and_leaves_out_no_repair_anchor_or_probe(cli, base, tmp_path):
    target = tiny.write_rows("many.jsonl", [{"prompt": f"tell {n}", "answer": 7} for n in range(1024)])
    variants = [{"name": "interpolate", "alpha": [x / 10 for x in range(1, 11)]}]
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path, target=[target], variants=variants)))
    whole = plan(cli, "tiny.yaml")["totals"]
    assert plan(cli, "tiny.yaml", "eval.race=true")["totals"]["generated_tokens"] == whole["generated_tokens"]
    for setting in ("repair=true", "train.anchor=kl", "eval.probe_prompts=8"):
        assert plan(cli, "tiny.yaml", setting)["totals"]["gpu_hours"] > 1.001 * whole["gpu_hours"], setting


@pytest.mark.parametrize(
    ("name", "path"), [("lora_vs_oft", "train.lr"), ("sft_vs_grpo", "train.lr"), ("sft_vs_grpo", "grpo.lr")]
)
def test_a_setting_that_every_method_overrides_is_refused_with_the_way_to_set_it(name, path):
    with pytest.raises(InputError, match="would change nothing") as refusal:
        load_config(name, overrides=[f"{path}=0.5"])
    advised = load_config(name, overrides=[f"{str(refusal.value).split()[-1]}=0.5"])
    assert 0.5 in [x.train.lr for x in grid.cells(advised.sweep)]


def test_a_setting_that_some_method_takes_is_applied():
    sweep = load_config("lora_vs_oft", overrides=["methods.1={name: oft}", "train.lr=0.5"]).sweep
    assert [x.train.lr for x in grid.cells(sweep)] == [2e-3, 0.5, 2e-3]


@pytest.mark.parametrize(
    "text",
    ["a: [1", "seed: 1\nseed: 2", "- a", "a: &x [*x]", "extends: bad.yaml", "name: ../up", "profiles: {cpuu: {}}"],
)
def test_a_bad_file_is_refused(cli, text):
    Path("bad.yaml").write_text(text)
    status, said = cli("plan", "bad.yaml")
    assert status == 2 and len(said.splitlines()) == 1


def test_a_large_grid_is_planned_quickly_and_one_past_the_limit_is_refused_at_once(cli):
    settings = f"model={config_only('a', QWEN)}", "methods=[{name: lora, rank: [1, 2, 4, 8, 16, 32, 48, 64, 96, 128]}]"
    settings += (f"variants=[{{name: interpolate, alpha: {[x / 10 for x in range(1, 11)]}}}]",)
    started = time.process_time()
    assert plan(cli, "lora_vs_oft", *settings, f"seed={list(range(100))}")["totals"]["points"] == 10_000
    axes = [f"--set=train.{key}={list(range(1, 1000))}" for key in ("max_length", "steps", "batch_size")]
    status, said = cli("plan", "lora_vs_oft", "--set=model=a", *axes)
    assert status == 2 and "the limit is 50,000" in said and time.process_time() - started < 5


MERGE_KEYS = "a0: &a0 {x: 1, y: 2}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 10)
)
STEPS = f"extends: lora_vs_oft\nseed: {list(range(1000))}\ntrain: {{eval_steps: {list(range(1, 1001))}}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MERGE_KEYS, "more than 200,000 values"),
        ("name: " + "x" * 50_000_000, "2,000,000 characters"),
        (STEPS, "50,000"),
    ],
    ids=["merge keys", "long line", "seeds x eval_steps"],
)
def test_a_file_past_a_limit_is_refused_at_once(cli, text, message):
    Path("large.yaml").write_text(text)
    started = time.process_time()
    status, said = cli("plan", "large.yaml")
    assert status == 2 and message in said and time.process_time() - started < 5


@pytest.mark.parametrize("name", ["2025-13-01", "2025-12-01"])
def test_a_name_that_looks_like_a_date_is_a_name(tmp_path, name):
    (tmp_path / "dated.yaml").write_text(f"extends: lora_vs_oft\nname: {name}")
    assert load_config(str(tmp_path / "dated.yaml")).sweep.name == name


def test_the_plan_warns_of_what_will_not_fit_or_is_left_out(cli):
    settings = (
        f"model={config_only('a', QWEN)}",
        "methods=[full, oft]",
        "resources.gpu=true",
        "variants=[interpolate, {name: block_drop, p: 0.5}]",
    )
    warnings = plan(cli, "lora_vs_oft", *settings, "train.dtype=bfloat16")["warnings"]
    assert [text.split(":")[0] for text in warnings] == [
        "block_drop does not apply to full, and is left out",
        "full may not fit",
    ]


def test_help_imports_nothing_heavy():
    code = "import sys, arena_ray.cli; print(*{'torch', 'ray', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_an_outside_checkpoint_is_named_with_its_base_and_takes_the_sweeps_chat(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "lora", "lora")
    found = []
    for model in (base, tiny.save_model(tmp_path / "other", seed=1)):
        described = tiny.sweep(
            model, tmp_path, methods=[], checkpoints=[{"path": str(tmp_path / "lora"), "base": str(model)}]
        )
        (trial,) = tiny.plan(described, tmp_path / "s", "chat.system=Hello").trials
        assert trial.work[0].model.chat.system == "Hello"
        found.append(trial.checkpoints[0].key)
    assert len(set(found)) == 2


def test_runs_from_different_sft_starts_are_told_apart_and_a_search_is_checked_within_its_ranges(base, tmp_path):
    methods = [{"name": "lora", "sft": {"lr": rate}} for rate in (1e-4, 1e-3)]
    found = tiny.inputs(tiny.sweep(base, tmp_path, algorithm="grpo", methods=methods), "grpo.start=sft").cells
    assert [x.label for x in found] == ["lora sft_lr=0.0001", "lora sft_lr=0.001"]
    methods = [{"name": "oft", "block_size": {"low": 8, "high": 32}}]
    with pytest.raises(InputError, match="9 does not divide"):
        tiny.inputs(tiny.sweep(base, tmp_path, methods=methods, search="optuna", trials=2))


def test_fetch_fills_a_folder_that_a_plan_then_reads_without_the_hub(cli, monkeypatch):
    assert cli("fetch", "lora_vs_oft", "--data-dir", "offline")[0] == 0
    monkeypatch.setattr("arena_ray.models.source._download", None)
    finder = Finder(load_config("lora_vs_oft", data_dir=Path("offline")))
    (found,) = read_inputs(finder, checked_cells(finder), Store("store")).bases.values()
    assert found.source.location == str(Path("offline/models", finder.sweep.model).resolve())
