"""A name changes with all that decides the result under it, and with nothing else."""

import json
import random
import shutil
import sys
from importlib import invalidate_caches
from pathlib import Path

import pytest
from safetensors.torch import load_file

import tiny
from arena_ray.config.schema import Analysis, ChatSettings, Evaluation, LessonSettings, Resources, Sweep
from arena_ray.methods import METHODS
from arena_ray.tasks.task import BenchmarkSettings, DataSettings
from arena_ray.training.settings import Grpo, Sft
from arena_ray.updates.variants import VARIANTS
from arena_ray.work.decompose import Decomposition
from arena_ray.work.grade import Grading
from arena_ray.work.probe import Probing
from arena_ray.work.train import Training

NOTHING = set()
VERDICTS = {"verdicts"}
REPLIES = {"generations", "verdicts"}
POINT = REPLIES | {"probes"}
EVERYTHING = POINT | {"checkpoints", "spectra"}

# By setting: another value, and the kinds of stored work whose names must change with it.
TRAIN = {
    **{key: (value, EVERYTHING) for key, value in {"lr": 0.5, "batch_size": 2, "steps": 5, "warmup": 0.3}.items()},
    **dict.fromkeys(("beta1", "beta2", "weight_decay", "max_grad_norm"), (0.7, EVERYTHING)),
    "epochs": (3, EVERYTHING),
    "dtype": ("bfloat16", EVERYTHING),
    "anchor": ("kl", EVERYTHING),
    "validation_rows": (2, EVERYTHING),
    "eval_steps": ([2], NOTHING),
    **dict.fromkeys(("micro_batch_tokens", "checkpoint_every", "keep_checkpoints"), (3, NOTHING)),
    **dict.fromkeys(("gradient_checkpointing", "compile"), (True, NOTHING)),
}
SECTIONS = {
    "sft": (
        Sft,
        TRAIN
        | {
            "max_length": (99, EVERYTHING),
            "schedule": ("constant", EVERYTHING),
            "quantize": ("nf4", EVERYTHING),
            "loss": ("pairs", EVERYTHING),
        },
    ),
    "grpo": (
        Grpo,
        TRAIN
        | dict.fromkeys(("group_size", "mini_batch_size", "max_prompt_tokens", "max_response_tokens"), (9, EVERYTHING))
        | dict.fromkeys(("temperature", "clip", "dual_clip", "kl", "importance_cap"), (1.5, EVERYTHING))
        | {"schedule": ("cosine", EVERYTHING), "reward": ("own_graders:digits", EVERYTHING)}
        | {"start": ("sft", EVERYTHING), "max_logprob_gap": (0.5, NOTHING), "kept_groups": (1, NOTHING)}
        | dict.fromkeys(("mask_truncated", "importance_correction"), (True, EVERYTHING))
        | {"clip_high": (0.3, EVERYTHING), "scale_rewards": (False, EVERYTHING), "divisor": ("reply", EVERYTHING)}
        | {"ratio": ("sequence", EVERYTHING), "reward_weights": (None, NOTHING), "lag": (1, EVERYTHING)},
    ),
    "eval": (
        Evaluation,
        {
            "limit": (1, POINT),
            "max_tokens": (3, REPLIES),
            "samples": (3, NOTHING),  # it only caps a shipped benchmark's own
            "max_length": (500, POINT),
            "seed": (5, REPLIES),
            "shard_size": (5, REPLIES),
            **dict.fromkeys(("max_drop", "tolerance"), (100, NOTHING)),
            "max_drop_of": ("estimate", NOTHING),
            "task_only": (True, NOTHING),
            "everyday": (True, REPLIES),
            "race": (True, NOTHING),
            "rivals": (True, NOTHING),
            "probabilities": (False, NOTHING),
            "probe_prompts": (3, {"probes"}),
            "probe_tokens": (5, {"probes"}),
        },
    ),
    "chat": (
        ChatSettings,
        {
            "template": ("plain", EVERYTHING),
            "system": ("Hello", EVERYTHING),
            "arguments": ({"enable_thinking": True}, EVERYTHING),
            "tokenizer": ("other_tokenizer", EVERYTHING),
        },
    ),
    "analysis": (
        Analysis,
        {
            "spectra": (False, {"spectra"}),
            "layers": ([1], {"spectra", "probes"}),
            "modules": (["q_proj"], {"spectra", "probes"}),
        },
    ),
    "resources": (
        Resources,
        {"gpu": (True, NOTHING), "gpu_memory": (24, NOTHING), "price": (2.5, NOTHING)}
        | dict.fromkeys(("cpus", "workers", "zero", "trials", "engines", "graders", "rollout_engines"), (3, NOTHING)),
    ),
    "data": (
        DataSettings,
        {
            "name": ("mine", NOTHING),
            "path": ("other.jsonl", EVERYTHING),
            "columns": ({"response": "answer"}, EVERYTHING),
            "prompt": ("Do {prompt}", EVERYTHING),
            "grader": ("bbh", NOTHING),
            "limit": (8, EVERYTHING),
            "holdout": (4, EVERYTHING),
            "balance": (False, NOTHING),  # these labels are even
        },
    ),
    "target.0": (
        BenchmarkSettings,
        {
            "name": ("mine", NOTHING),
            "path": ("other.jsonl", POINT),
            "columns": ({"answer": "other"}, VERDICTS),
            "prompt": ("Do {prompt}", POINT),
            "grader": ("bbh", VERDICTS),
            "limit": (1, POINT),
            "samples": (2, REPLIES),
            "temperature": (0.9, REPLIES),
            "max_drop": (100, NOTHING),
            "max_tokens": (3, REPLIES),
        },
    ),
    "": (
        Sweep,
        {
            "name": ("other", NOTHING),
            "domain": ("other", NOTHING),
            "budget": ("9h", NOTHING),
            "halving": (True, EVERYTHING),  # it has defaults of its own for the schedule and the held-out rows
            "unanchored_run": (True, NOTHING),
            "instruction": ("Say:", EVERYTHING),
            "published": (True, NOTHING),
            "revisions": ({"some/model": "main"}, NOTHING),  # what is read then counts by its content
            "protocol": ("release", EVERYTHING),
            "model": ("other_model", EVERYTHING),
            "seed": (4, EVERYTHING),
            "algorithm": ("grpo", EVERYTHING),
            "methods": (["dora"], EVERYTHING),
            "variants": (["min_rho"], POINT),
            "engine": ("vllm", POINT),
            "engine_dtype": ("bfloat16", POINT),
        },
    ),
}
PICK_THE_ROWS = {
    "config",
    "split",
    "file",
    "revision",
    "ignore",
    "group_by",
    "rubric",
}  # which then count by their content
OF_THE_HARNESS = {"harness", "shots", "metric"}  # tests/tasks/test_harness.py has these
HOLD_OTHERS = {
    "sft",
    "grpo",
    "eval",
    "chat",
    "analysis",
    "resources",
    "data",
    "target",
    "general",
    "domains",
    "lessons",
    "demo",
    "judge",
    "engine_options",
}
ADD_TRIALS = {"checkpoints", "search", "trials", "repair", "stages"}
TESTED_APART = {"environment", "engine_gpus", "teacher", "after"}  # each needs more than a changed value
CHANGES = {f"{name}.{key}".lstrip("."): change for name, (_, own) in SECTIONS.items() for key, change in own.items()}


@pytest.fixture
def described(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_tokenizer("other_tokenizer", eos="<|eos|>")
    shutil.copytree(base, "model")
    found = tiny.sweep("model", ".", variants=[{"name": "interpolate", "alpha": 0.5}])
    tiny.write_rows("sevens.jsonl", [{"prompt": f"say {n}", "answer": 7, "other": 8} for n in range(12)])
    tiny.write_rows("other.jsonl", [{"prompt": f"tell {n}", "answer": n} for n in range(12)])
    found["target"] = [{"path": "sevens.jsonl", "temperature": 0.5}]
    return found | {"analysis": {"spectra": True, "layers": [0]}, "eval": found["eval"] | {"probe_prompts": 2}}


def names(described, changes=None):
    """By kind, those of the trial's first point."""
    settings = [f"{key}={json.dumps(value)}" for key, value in (changes or {}).items()]
    (trial,) = tiny.plan(described, "store", *settings).trials
    point, checkpoint = trial.points[0].key, trial.checkpoints[0].key
    gradings = [piece for piece in tiny.pieces(trial, Grading) if piece.model.key == point]
    return {
        "checkpoints": [piece.name for piece in tiny.pieces(trial, Training)],
        "generations": [piece.needs[0].name for piece in gradings],
        "verdicts": [piece.name for piece in gradings],
        "probes": [piece.name for piece in tiny.pieces(trial, Probing) if piece.model.key == point],
        "spectra": [piece.name for piece in tiny.pieces(trial, Decomposition) if piece.keyed.key == checkpoint],
    }


def changed(before, after):
    return {kind for kind in before if before[kind] != after[kind]}


@pytest.mark.parametrize("section", SECTIONS)
def test_every_setting_is_accounted_for(section):
    """A new setting fails this until it is listed above with what it decides."""
    kind, listed = SECTIONS[section]
    passed_over = {
        "": HOLD_OTHERS | ADD_TRIALS,
        "data": PICK_THE_ROWS,
        "target.0": PICK_THE_ROWS | OF_THE_HARNESS,
    }.get(section, set())
    assert set(kind.model_fields) - TESTED_APART == (set(listed) | passed_over) - TESTED_APART


@pytest.mark.parametrize("path", CHANGES)
def test_a_setting_renames_what_it_decides_whatever_else_is_set(described, path):
    if path == "model":
        tiny.save_model("other_model", seed=1)
    if path == "data.holdout":
        described["data"] = "other.jsonl"  # whose answers vary
    value, decided = CHANGES[path]
    context = {"algorithm": "grpo"} if path.startswith("grpo.") else {}
    before = names(described, context)
    idle = sorted(key for key, (_, kinds) in CHANGES.items() if not kinds and not key.startswith(("data.", path)))
    for _ in range(2):
        others = {key: CHANGES[key][0] for key in random.Random(path + str(_)).sample(idle, 4)}
        assert changed(before, names(described, context | others | {path: value})) == decided, others


def test_an_engine_option_decides_results_unless_it_only_sizes_the_engine(described):
    for algorithm, decided in (("sft", POINT), ("grpo", EVERYTHING)):
        before, sized, quantised = (
            names(described, {"algorithm": algorithm, "engine": "vllm", "engine_options": options})
            for options in ({}, {"max_num_seqs": 8}, {"kv_cache_dtype": "fp8"})
        )
        assert (changed(before, sized), changed(before, quantised)) == (NOTHING, decided)


@pytest.mark.parametrize("setting", ["engine=vllm", "engine_dtype=float16", "data.grader=bbh"])
def test_the_sampler_and_the_reward_decide_a_grpo_run(described, setting):
    key, value = setting.split("=")
    assert (
        changed(names(described, {"algorithm": "grpo"}), names(described, {"algorithm": "grpo", key: value}))
        == EVERYTHING
    )


@pytest.mark.parametrize(
    "setting",
    [f"lessons.{key}" for key in LessonSettings.model_fields] + ["train.anchor.weight", "train.anchor.rows"],
)
def test_every_setting_of_an_anchor_decides_an_anchored_run_and_lessons_decide_no_other(described, setting):
    anchored = {"train.anchor": "kl"}
    assert changed(names(described, anchored), names(described, anchored | {setting: 5})) == EVERYTHING
    assert setting.startswith("train") or names(described) == names(described, {setting: 7})


OTHER = {"target_modules": ["q_proj"], "rank": 2, "init_rank": 9, "block_size": 16, "dropout": 0.3, "exact": True}
OTHER |= {"lora_alpha": 3, "orthogonality": 0.1, "d_initial": 0.3, "rslora": True}
OTHER |= {"lr_ratio": 4, "prune": False, "principal_rank": 3, "starts_at_base": False}


@pytest.mark.parametrize("name", METHODS)
def test_every_setting_of_a_method_decides_its_checkpoint(described, name):
    entry = {"name": name, **tiny.SETTINGS[name]}
    before = names(described, {"methods": [entry]})
    for key in (
        set(METHODS[name].model_fields)
        - {"full": {"target_modules"}, "adalora": {"rslora"}}.get(name, set())
        - {"experts"}
    ):
        assert changed(before, names(described, {"methods": [entry | {key: OTHER[key]}]})) == EVERYTHING, key


@pytest.mark.parametrize("name", VARIANTS)
def test_every_setting_of_a_variant_decides_its_point(described, name):
    first = {"alpha": 0.5, "p": 0.5, "layers": "0"}
    second = {"alpha": 0.6, "path": "dense", "only_shrink": True, "p": 0.6, "seed": 1, "layers": "1"}
    entry = {"name": name} | {key: value for key, value in first.items() if key in VARIANTS[name].model_fields}
    before = names(described, {"methods": ["oft"], "variants": [entry]})
    for key in VARIANTS[name].model_fields:
        after = names(described, {"methods": ["oft"], "variants": [entry | {key: second[key]}]})
        assert changed(before, after) == POINT, key


def replace_in(path, old, new):
    content = Path(path).read_bytes()
    assert old in content
    Path(path).write_bytes(content.replace(old, new, 1))


def edit_last_byte(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("edit", "decided"),
    [
        (lambda: edit_last_byte("model/model.safetensors"), EVERYTHING),
        (lambda: replace_in("model/config.json", b"1e-06", b"1e-05"), EVERYTHING),
        (lambda: replace_in("model/chat_template.jinja", b"a:", b"b:"), EVERYTHING),
        (lambda: replace_in("model/generation_config.json", b"257", b"258"), EVERYTHING),
        (lambda: replace_in("train.jsonl", b"say 100", b"say 900"), EVERYTHING),
        (lambda: replace_in("sevens.jsonl", b'"answer": 7', b'"answer": 8'), VERDICTS),
        (lambda: replace_in("train.jsonl", b"}\n", b', "id": 1}\r\n\n'), NOTHING),
        (lambda: Path("model/README.md").write_text("A model"), NOTHING),
        (lambda: shutil.copy("model/model.safetensors", "model/model-old.safetensors"), NOTHING),
    ],
)
def test_a_file_counts_by_what_is_read_of_it(described, edit, decided):
    before = names(described)
    edit()
    assert changed(before, names(described)) == decided


def test_where_the_files_lie_decides_nothing(described, tmp_path, monkeypatch):
    before = names(described)
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved")))
    assert names(described) == before


def test_weights_under_any_name_count(described):
    """transformers loads whichever files the index lists."""
    weights = Path("model/model.safetensors").rename("model/pytorch_model-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(weights), weights.name)}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    before = names(described)
    edit_last_byte(weights)
    assert changed(before, names(described)) == EVERYTHING


GRADER = "from functools import partial\nfrom keys_helper import holds\ngrade = partial(holds, text='7')\n"
HELPER = "def holds(response, row, text):\n    from keys_deeper import clean\n    return text in clean(response)\n"
METHOD = "from own_method import RandomRow\nclass Mine(RandomRow):\n    gain: float = 1.0\n"
MODULES = {"keys_grader": GRADER, "keys_helper": HELPER, "keys_deeper": "clean = str.strip\n", "keys_method": METHOD}


@pytest.fixture
def rewrite(described, tmp_path, monkeypatch):
    """Writes a user's modules, with one piece of text replaced, as a new process would find them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        for name, text in MODULES.items():
            Path(f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        invalidate_caches()

    write()
    return write


@pytest.mark.parametrize(("old", "new"), [("'7'", "'77'"), ("text in", "text not in"), ("strip", "lstrip")])
def test_a_grader_counts_with_its_bound_arguments_and_every_helper(described, rewrite, old, new):
    before = names(described, {"target.0.grader": "keys_grader:grade"})
    rewrite(old, new)
    assert changed(before, names(described, {"target.0.grader": "keys_grader:grade"})) == VERDICTS


def test_the_checkpoint_of_a_users_method_counts_with_its_settings_and_source(described, rewrite):
    (ready,) = tiny.runs(described, "store", "methods=[keys_method:Mine]", "train.steps=1")
    ready.train()
    shutil.copytree(ready.checkpoint().source.location, "outside")
    outside = {"methods": [], "checkpoints": ["outside"]}
    first = names(described, outside)
    replace_in("outside/arena.json", b'"gain": 1.0', b'"gain": 2.0')
    second = names(described, outside)
    rewrite("= 1.0", "= 3.25")
    assert changed(first, second) == changed(second, names(described, outside)) == EVERYTHING - {"checkpoints"}
