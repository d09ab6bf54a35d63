"""The names that the first release gave to stored work. The migration must find a run's checkpoints under them.

So never edit a name here to make a test pass. A new setting goes in `LATER_SETTINGS` with the value that stands for
what that release did, and a name changes only where the result under it was wrong.
"""

import shutil
from pathlib import Path

import pytest

import tiny
from arena_ray.lab.lab import Lab
from arena_ray.lab.schedule import Deadline
from arena_ray.lab.search import Search
from arena_ray.planning.planner import make_plan
from arena_ray.store.files import Store
from arena_ray.work.decompose import Decomposition
from arena_ray.work.grade import Grading
from arena_ray.work.probe import Probing
from arena_ray.work.train import Training

OWN_METHOD = """
from arena_ray import Method

class Scale(Method):
    gain: float = 2.0

    def attach(self, model, modules): ...

    def merged_weight(self, weight, tensors): ...

def grade(response, row):
    return "7" in response
"""

CHECKPOINTS = {
    ("full", "sft"): "checkpoints/d5d44567c9c6a71c757f487e",
    ("full", "grpo"): "checkpoints/07e756ccc55f77ff3ca01d70",
    ("oft", "sft"): "checkpoints/b4af57a0454b29f207c965b7",
    ("oft", "grpo"): "checkpoints/f1538b30ade3ffd40823fe2d",
    ("lora", "sft"): "checkpoints/5ea11dfc2fe2163565d9d818",
    ("lora", "grpo"): "checkpoints/af1ed981b45e2cbb63b54476",
    ("adalora", "sft"): "checkpoints/c16712d69e233f86b0e0700a",
    ("adalora", "grpo"): "checkpoints/696bd711dee5d9ef6004a334",
    ("dora", "sft"): "checkpoints/a4a63429a00302c8004b47ba",
    ("dora", "grpo"): "checkpoints/f984529e5bbdb3ac3d62fdd9",
    ("pissa", "sft"): "checkpoints/9dda5caca1ff3f50ae3ccf5d",
    ("pissa", "grpo"): "checkpoints/2befd8729de607811692ef74",
    ("milora", "sft"): "checkpoints/0b059b4df7d65f370f3834bc",
    ("milora", "grpo"): "checkpoints/3b5c87df1ad5eb492e85c85a",
    ("miss", "sft"): "checkpoints/20ef1ea077dfc8125af59098",
    ("miss", "grpo"): "checkpoints/935b6ec27215e1b7da2e1606",
    ("vera", "sft"): "checkpoints/a2fb5ce4157576cf2b902ded",
    ("vera", "grpo"): "checkpoints/6208f4f185587764e65da7c1",
    ("ia3", "sft"): "checkpoints/cf0903ccfcd08fb84e4ba102",
    ("ia3", "grpo"): "checkpoints/6698be4089851913aa7bc201",
    ("released_plugins:Scale", "sft"): "checkpoints/cf7ceb73553d7d4a59e5834e",
    ("released_plugins:Scale", "grpo"): "checkpoints/c8d9160d43e53f3a1a64c7a3",
}

WORK = {
    "seed=0": {
        "checkpoint": "5ea11dfc2fe2163565d9d818",
        "base": "fc2215e01364926e44b08b0d",
        "generations": "generations/3978eb998321736dd3846e8c/36baf2db6fb052a0a30bb7cb.parquet",
        "verdicts": "verdicts/3978eb998321736dd3846e8c/b66daa9c5e6cf759f68baa5c.parquet",
        "probe": "probes/3978eb998321736dd3846e8c/c2b90d6e6e723d5992ea8ed2.json",
        "spectrum": "spectra/5ea11dfc2fe2163565d9d818-1/model.layers.0.mlp.down_proj.parquet",
    },
    "methods=[oft]": {"generations": "generations/2cb6319803c4b686fb551718/36baf2db6fb052a0a30bb7cb.parquet"},
    "methods=[oft]; variants.0.path=strength": {
        "generations": "generations/20a84cd07248a3c4b6d6301f/36baf2db6fb052a0a30bb7cb.parquet"
    },
    "methods=[oft]; variants=[{name: block_drop, p: 0.5}]": {
        "generations": "generations/d6783a4100fb4d45200ffd81/36baf2db6fb052a0a30bb7cb.parquet"
    },
    "variants=[interpolate]": {"generations": "generations/461579841a861d58de3d259f/36baf2db6fb052a0a30bb7cb.parquet"},
    "variants=[safe_rho]": {"generations": "generations/7a68a74aa11c247f97f46311/36baf2db6fb052a0a30bb7cb.parquet"},
    "variants=[min_rho]": {"generations": "generations/e763b6c6b7fd3729a1f76963/36baf2db6fb052a0a30bb7cb.parquet"},
    "variants=[{name: layer_drop, layers: 0}]": {
        "generations": "generations/6c09431fe97de0c87ffdb37d/36baf2db6fb052a0a30bb7cb.parquet"
    },
    "train.eval_steps=[2]": {
        "checkpoint": "5ea11dfc2fe2163565d9d818-2",
        "generations": "generations/2f2431a1dad7373b57a4d207/36baf2db6fb052a0a30bb7cb.parquet",
    },
    "train.epochs=2; train.dtype=bfloat16": {"checkpoint": "507d3a28bb5f703870381623"},
    "algorithm=grpo; grpo.start=sft": {
        "checkpoint": "e1e4581343cb950a6c0c1d4d",
    },
    "algorithm=grpo; grpo.reward=released_plugins:grade": {"checkpoint": "fb2acfa3b3f657c3d008cd18"},
    "engine=vllm": {
        "base": "55fd743e2bc307a1d1a1e881",
        "generations": "generations/0591b2bba354bbe93983415d/36baf2db6fb052a0a30bb7cb.parquet",
    },
    "engine=vllm; engine_dtype=bfloat16": {
        "checkpoint": "5ea11dfc2fe2163565d9d818",
        "base": "a714edbe71ba67314abf2790",
    },
    "chat.template=plain; chat.system=Hello": {
        "checkpoint": "2b32d43a0f534f49c179da88",
        "base": "4138018fcdd5a9f48ab27083",
    },
    "target.0.temperature=0.5; target.0.samples=2": {
        "verdicts": "verdicts/3978eb998321736dd3846e8c/ddefb600849514d8551b7a13.parquet"
    },
    "target.0.grader=released_plugins:grade": {
        "verdicts": "verdicts/3978eb998321736dd3846e8c/18fe00fc1a7092d6ca25c11b.parquet"
    },
    # The grader's second version
    "target=[{name: clinical}]": {"verdicts": "verdicts/3978eb998321736dd3846e8c/e3f4c42cc64e40d41e63f32b.parquet"},
}
ROUNDED_TO_NEAREST = "checkpoints/7d11b7181662f3bf9935da0d"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The model of the released store, whose bytes do not depend on any library."""
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parent / "stores/format-1.zip", folder)
    (folder / "released_plugins.py").write_text(OWN_METHOD)
    stored = [f"checkpoints/{names['checkpoint']}" for names in WORK.values() if "checkpoint" in names]
    for name in (*CHECKPOINTS.values(), *stored, ROUNDED_TO_NEAREST):
        (folder / "named" / name).mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture
def plan(inputs, monkeypatch):
    monkeypatch.syspath_prepend(inputs)
    sweep = {
        "model": str(inputs / "base"),
        "data": {"path": str(inputs / "train.jsonl"), "grader": "nq"},
        "target": [{"path": str(inputs / "sevens.jsonl"), "grader": "nq"}],
        "general": [{"path": str(inputs / "letters.jsonl"), "grader": "nq"}],
        "methods": ["lora"],
        "variants": [{"name": "interpolate", "alpha": 0.5}],
        "analysis": {"spectra": True, "layers": [0], "modules": ["down_proj"]},
        # That release's `cpu` profile set these for every task.
        "sft": {"steps": 16, "max_length": 1024, "lr": None, "anchor": "none"},
        "grpo": {"steps": 16, "max_response_tokens": 48, "lr": None, "anchor": "none", "start": None},
        "eval": {"limit": 48, "max_tokens": 256, "everyday": False},
    }
    return lambda *settings: tiny.inputs(sweep, *settings, storage=inputs / "named")


STORE = Store("nowhere")


def checkpoint_of(inputs):
    (training,) = tiny.pieces(make_plan(inputs, STORE), Training)
    return training.name


def names_of(inputs):
    (arena,) = make_plan(inputs, STORE).arenas
    (trial,) = arena.trials
    grading = next(x for x in tiny.pieces(trial, Grading) if x.model.key == trial.points[-1].key)
    return {
        "checkpoint": trial.checkpoints[-1].key,
        "base": arena.base.key,
        "generations": grading.needs[0].name,
        "verdicts": grading.name,
        "probe": tiny.pieces(trial, Probing)[-1].name,
        "spectrum": tiny.pieces(trial, Decomposition)[-1].name,
    }


@pytest.mark.parametrize(("method", "algorithm"), CHECKPOINTS)
def test_a_checkpoint_of_each_method_and_algorithm(plan, method, algorithm):
    assert checkpoint_of(plan(f"methods=[{method}]", f"algorithm={algorithm}")) == CHECKPOINTS[method, algorithm]


@pytest.mark.parametrize("settings", WORK)
def test_points_shards_probes_and_spectra(plan, settings):
    found = names_of(plan(*settings.split("; ")))
    assert {kind: found[kind] for kind in WORK[settings]} == WORK[settings]


def test_a_checkpoint_from_elsewhere(plan, inputs):
    folder = min((inputs / "store/checkpoints").iterdir())
    found = names_of(plan("methods=[]", f"checkpoints=[{{path: {folder}, base: {inputs / 'base'}}}]"))
    assert (found["checkpoint"], found["generations"]) == (
        "aa3e8db56508b1fbd5188645",
        "generations/f4ff223ab794c72855b2b07d/36baf2db6fb052a0a30bb7cb.parquet",
    )


def test_a_search(plan):
    inputs = plan("search=optuna", "trials=2", "train.lr={low: 1e-4, high: 1e-2}")
    sweep = inputs.config.sweep
    del sweep.sft["anchor"], sweep.grpo["anchor"], sweep.grpo["start"]  # that release had none to undo
    assert Search(Lab(inputs, STORE, Deadline(), None, print)).key == "a7d9735053924a0ef42a40d8"


def test_what_was_computed_from_an_update_rounded_to_nearest_is_not_taken_for_a_result(plan):
    assert "9ad619c3bd7a54c6d83b78d1" not in str(names_of(plan("engine_dtype=bfloat16")))
    assert checkpoint_of(plan("engine_dtype=bfloat16", "algorithm=grpo")) != ROUNDED_TO_NEAREST


def test_a_fix_to_training_sets_the_earlier_checkpoints_aside(plan, monkeypatch):
    monkeypatch.setattr("arena_ray.training.run.RECIPE", 99)
    assert checkpoint_of(plan()) != CHECKPOINTS["lora", "sft"]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ("train.anchor=kl", "checkpoints/c80eb2e1b435e1d4140cd6fd"),
        ("algorithm=grpo; grpo.start=sft; seed=1", "checkpoints/6fcf00b9c089312d30fdb575"),
    ],
)
def test_the_names_of_todays_runs(plan, settings, name):
    """A new setting changes them. Once a release has stored them, the migration must first learn to find them."""
    assert checkpoint_of(plan(*settings.split("; "))) == name
