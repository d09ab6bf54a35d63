"""Sweep files, their errors, and what they stand for. Nothing here starts Ray."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tiny
from arena_ray import InputError
from arena_ray.config import grid
from arena_ray.config.loading import SHIPPED, load_config
from arena_ray.models.architecture import Architecture, empty_model
from arena_ray.models.source import Source
from arena_ray.planning.planner import Planner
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
    trials = plan(cli, "quickstart", f"model={models}", f"methods={list(COUNTS)}")["trials"]
    assert {name: tuple(x["trainable_params"] for x in trials if x["method"] == name) for name in COUNTS} == COUNTS
    assert not Path("arena-results").exists()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_direct_count_is_that_of_transformers(families, family):
    config = Source(str(families[family])).config() | {"mlp_bias": True}
    direct, built = Architecture.of_config(config), Architecture.of_model(empty_model(config))
    assert (direct.linears, direct.parameters) == (built.linears, built.parameters)


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_shipped_sweeps_suit_every_profiles_model(name):
    shapes = {
        "cpu": SMOL,
        "paper": QWEN,
        "gpu": QWEN | {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12},
    }
    for profile, shape in shapes.items():
        sweep, architecture = load_config(name, profile).sweep, Architecture.of_config(shape)
        assert all(candidate.method.count(architecture) for candidate in grid.candidates(sweep))
        for variant in grid.variants(sweep):
            variant.check(architecture.layers)


def test_table2_is_the_papers_grid_at_the_papers_settings():
    sft, grpo = (grid.candidates(load_config(name, "paper").sweep) for name in ("table2_sft", "table2_grpo"))
    assert (len(sft), len(grpo)) == (17 * 2 * 2, 3 * 2 * 2)
    assert {(x.method_name == "full", x.train.lr, x.train.batch_size, x.train.beta2) for x in sft + grpo} == {
        (True, 5e-5, 256, 0.95),
        (False, 2e-4, 256, 0.95),
        (True, 1e-6, 256, 0.999),
        (False, 1e-5, 256, 0.999),
    }


def test_later_layers_win_and_an_exponent_is_a_number(tmp_path):
    (tmp_path / "parent.yaml").write_text(
        "extends: quickstart\ntrain: {lr: 2e-4, batch_size: 3, warmup: 0.2}\nseed: [1, 2]"
    )
    text = "extends: parent.yaml\nmethods: [lora, {name: oft, train: {lr: [1e-5, 3E-5]}}]\nprofiles: {cpu: {train: {batch_size: 5, epochs: 2}}}"
    (tmp_path / "child.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    sweep = load_config(str(tmp_path / "child.yaml"), None, ["train.warmup=5e-1", "methods.0.rank=2", "seed=7"]).sweep
    found = grid.candidates(sweep)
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
        ("methods=[lorra]", "did you mean 'lora'"),
        ("methods=[{name: lora, rnak: 1}]", "methods[0].rnak: the key 'rnak' is unknown; did you mean 'rank'"),
        ("methods=[{name: oft, block_size: 24}]", "24 does not divide the widths [64, 96]"),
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
    ],
)
def test_a_mistake_gets_one_line_before_ray_starts(cli, base, tmp_path, setting, message, monkeypatch):
    monkeypatch.setattr("arena_ray.commands.sweep.connect", None)
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path)))
    status, said = cli("sweep", "tiny.yaml", "--set", setting)
    assert status == 2 and message in said.splitlines()[-1] and "Traceback" not in said


@pytest.mark.parametrize(
    ("name", "path"), [("quickstart", "train.lr"), ("sft_vs_grpo", "train.lr"), ("sft_vs_grpo", "grpo.lr")]
)
def test_a_setting_that_every_method_overrides_is_refused_with_the_way_to_set_it(name, path):
    with pytest.raises(InputError, match="would change nothing") as refusal:
        load_config(name, overrides=[f"{path}=0.5"])
    advised = load_config(name, overrides=[f"{str(refusal.value).split()[-1]}=0.5"])
    assert 0.5 in [x.train.lr for x in grid.candidates(advised.sweep)]


def test_a_setting_that_some_method_takes_is_applied():
    sweep = load_config("quickstart", overrides=["methods.1={name: oft}", "train.lr=0.5"]).sweep
    assert [x.train.lr for x in grid.candidates(sweep)] == [2e-3, 0.5]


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
    assert plan(cli, "quickstart", *settings, f"seed={list(range(100))}")["totals"]["points"] == 10_000
    axes = [f"--set=train.{key}={list(range(1, 1000))}" for key in ("max_length", "steps", "batch_size")]
    status, said = cli("plan", "quickstart", "--set=model=a", *axes)
    assert status == 2 and "the limit is 50,000" in said and time.process_time() - started < 5


def test_the_plan_warns_of_what_will_not_fit_or_is_left_out(cli):
    settings = (
        f"model={config_only('a', QWEN)}",
        "methods=[full, oft]",
        "resources.gpu=true",
        "variants=[interpolate, {name: block_drop, p: 0.5}]",
    )
    warnings = plan(cli, "quickstart", *settings, "train.dtype=bfloat16")["warnings"]
    assert [text.split(":")[0] for text in warnings] == [
        "block_drop does not apply to full, and is left out",
        "full will not fit",
    ]


def test_help_imports_nothing_heavy():
    code = "import sys, arena_ray.cli; print(*{'torch', 'ray', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def keys(described, storage, *overrides):
    """The names of a sweep's checkpoint, of its points' generations, and of their verdicts."""
    planner = tiny.planner(described, storage, *overrides)
    (trial,), (arena,) = planner.add_all(), planner.arenas.values()
    units = [(point.key, shard) for point in trial.points for shard in arena.shards]
    return trial.job.key, [(key, x.prompts_key) for key, x in units], [(key, x.key) for key, x in units]


@pytest.mark.parametrize(
    ("setting", "changed"),
    [
        ("name=other", 0),
        ("resources.workers=2", 0),
        ("train.micro_batch_tokens=7", 0),
        ("methods.0.lora_alpha=8", 0),
        ("target.0.grader=nq", 1),
        ("target.0.temperature=0.5", 2),
        ("eval.max_tokens=7", 2),
        ("engine=vllm", 2),
        ("engine_dtype=bfloat16", 2),
        ("variants.0.alpha=[0.4, 1]", 2),
        ("chat.template=plain", 3),
        ("chat.system=Hello", 3),
        ("seed=1", 3),
        ("train.lr=1e-3", 3),
        ("methods.0.dropout=0", 3),
    ],
)
def test_a_name_changes_with_what_decides_it_and_with_nothing_else(base, tmp_path, setting, changed):
    before, after = (keys(tiny.sweep(base, tmp_path), tmp_path / "s", *overrides) for overrides in ((), (setting,)))
    assert [a != b for a, b in zip(before, after, strict=True)] == [False] * (3 - changed) + [True] * changed


def test_names_follow_the_content_of_weights_and_graders_and_never_a_path(base, tmp_path, monkeypatch):
    first = keys(tiny.sweep(base, tmp_path / "a"), tmp_path / "s")
    moved = shutil.copytree(base, tmp_path / "qwen-lora-r64-base")
    assert keys(tiny.sweep(moved, tmp_path / "b"), tmp_path / "t") == first
    tiny.save_model(moved, seed=1)
    assert all(a != b for a, b in zip(keys(tiny.sweep(moved, tmp_path / "b"), tmp_path / "t"), first, strict=True))
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for limit in ("1", "10"):
        (tmp_path / "edited.py").write_text(
            f"LIMIT = {limit}\ndef grade(response, row):\n    return len(response) > LIMIT\n"
        )
        found.append(keys(tiny.sweep(base, tmp_path), tmp_path / "s", "target.0.grader=edited:grade"))
    assert found[0][:2] == found[1][:2] and found[0][2] != found[1][2]


def test_an_outside_checkpoint_is_named_with_its_base_and_takes_the_sweeps_chat(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "lora", "lora")
    found = []
    for model in (base, tiny.save_model(tmp_path / "other", seed=1)):
        described = tiny.sweep(
            model, tmp_path, methods=[], checkpoints=[{"path": str(tmp_path / "lora"), "base": str(model)}]
        )
        (trial,) = tiny.planner(described, tmp_path / "s", "chat.system=Hello").add_all()
        assert trial.points[0].chat.system == "Hello"
        found += trial.checkpoints
    assert len(set(found)) == 2


def test_runs_from_different_sft_starts_are_told_apart_and_a_search_is_checked_within_its_ranges(base, tmp_path):
    methods = [{"name": "lora", "sft": {"lr": rate}} for rate in (1e-4, 1e-3)]
    found = tiny.planner(
        tiny.sweep(base, tmp_path, algorithm="grpo", methods=methods), tmp_path, "grpo.start=sft"
    ).candidates
    assert [x.label for x in found] == ["lora sft_lr=0.0001", "lora sft_lr=0.001"]
    methods = [{"name": "oft", "block_size": {"low": 8, "high": 32}}]
    with pytest.raises(InputError, match="9 does not divide"):
        tiny.planner(tiny.sweep(base, tmp_path, methods=methods, search="optuna", trials=2), tmp_path)


def test_fetch_fills_a_folder_that_a_plan_then_reads_without_the_hub(cli, monkeypatch):
    assert cli("fetch", "quickstart", "--data-dir", "offline")[0] == 0
    monkeypatch.setattr("arena_ray.models.source._download", None)
    planner = Planner(load_config("quickstart", data_dir=Path("offline")), Store("store"))
    assert [trial.job.base.location for trial in planner.add_all()] == [
        str(Path("offline/models", planner.sweep.model).resolve())
    ] * 2
