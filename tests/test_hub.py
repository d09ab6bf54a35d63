"""Subfolders, patterns, revisions and errors of the Hub, through its real clients."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import fake_hub
import nodes
import tiny

OLD, NEW = "a" * 40, "b" * 40
# The clients read their endpoint when they are imported, so they get a process of their own.
PROGRAM = """
import json, sys, time
import tiny
time.sleep = lambda seconds: None  # between the clients' tries of a Hub that is down
from pathlib import Path
from arena_ray import InputError
from arena_ray.commands import fetch
from arena_ray.config.loading import load_config

for described in json.loads(sys.argv[1]):
    try:
        if described.pop("fetched", False):
            fetch.run(load_config(described, "cpu", data_dir=Path("offline")))
        plan = tiny.plan(described, "store")
        sizes = [len(benchmark.weights) for benchmark in plan.arenas[0].benchmarks]
        trials = [[trial.label, trial.checkpoints[0].location] for trial in plan.trials]
        print("FOUND", json.dumps({"revisions": plan.revisions, "sizes": sizes, "trials": trials}))
    except InputError as error:
        print("FOUND", json.dumps(str(error)))
"""


def plans(endpoint, folder, sweeps):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "cache"), "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-c", PROGRAM, json.dumps(list(sweeps.values()))]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = [json.loads(line.removeprefix("FOUND")) for line in done.stdout.splitlines() if line.startswith("FOUND")]
    return dict(zip(sweeps, found, strict=True))


@pytest.fixture(scope="module")
def found(base, tmp_path_factory):
    root = (folder := tmp_path_factory.mktemp("hub")) / "hub"
    for commit, rows in ((OLD, 3), (NEW, 5)):
        shutil.copytree(base, root / "lab/base" / commit)
        (data := root / "lab/sums" / commit).mkdir(parents=True)
        tiny.write_rows(data / "test.jsonl", [{"prompt": f"{n} + 1", "answer": n + 1} for n in range(rows)])
    for size, place in enumerate(("math/lora-r4/step_9", "math/oft-b8/step_9", "med/lora-r4/step_9"), 1):
        tiny.stock_checkpoint(base, root / "lab/tuned" / NEW / place, "oft" if "oft" in place else "lora", size / 50)
    shutil.copytree(root / "lab/tuned" / NEW / "med/lora-r4/step_9", more := root / "lab/more" / NEW)
    (more / "non_lora_trainables.bin").touch()
    sweep = tiny.sweep("lab/base", folder, target=["lab/sums"], methods=[], data=None)

    def outside(path):
        return sweep | {"checkpoints": [{"path": path, "base": "lab/base"}]}

    one = outside("lab/tuned/med/lora-r4/step_9")
    sweeps = {
        "subfolder": one,
        "pattern": outside("lab/tuned/math/*"),
        "no match": outside("lab/tuned/law/*"),
        "no subfolder": outside("lab/tuned/law"),
        "more tensors": outside("lab/more"),
        "more tensors to fetch": outside("lab/more") | {"fetched": True},
        "fetched": one | {"fetched": True},
        "pinned": one | {"revisions": {"lab/base": OLD, "lab/sums": OLD}},
        "pinned file": one | {"revisions": {"lab/sums": OLD}, "target": [{"path": "lab/sums", "file": "test.jsonl"}]},
        "no revision": one | {"revisions": {"lab/sums": "c" * 40}},
        "gated data": one | {"target": ["lab/gated"]},
        "misspelt data": one | {"target": ["lab/smus"]},
        "gated model": outside("lab/gated"),
        "misspelt model": outside("lab/tnued"),
    }
    (folder / "offline").mkdir()
    with fake_hub.serving(root) as endpoint:
        served = plans(endpoint, folder, sweeps)
    served["copies"] = sorted(path.name for path in (folder / "offline/models/lab").iterdir())
    unreachable = {"unreachable model": outside("lab/other")}
    unreachable["unreachable data"] = tiny.sweep(base, folder, target=["lab/other"])
    return served | plans(f"http://127.0.0.1:{nodes.free_port()}", folder, unreachable)


def test_a_checkpoint_is_a_subfolder_or_a_pattern_of_them(found):
    assert found["subfolder"]["trials"][0][1] == f"lab/tuned/med/lora-r4/step_9@{NEW}"
    assert found["pattern"]["trials"] == [[x, f"lab/tuned/math/{x}@{NEW}"] for x in ("lora-r4/step_9", "oft-b8/step_9")]


def test_a_checkpoint_is_fetched_only_if_it_can_be_read_whole(found):
    assert found["fetched"] == found["subfolder"] and found["copies"] == ["base", "tuned"]


def test_revisions_are_recorded_and_can_be_pinned(found):
    assert found["subfolder"]["revisions"] == dict.fromkeys(("lab/base", "lab/sums", "lab/tuned"), NEW)
    assert found["pinned"]["revisions"] == {"lab/base": OLD, "lab/sums": OLD, "lab/tuned": NEW}
    assert [found[name]["sizes"][0] for name in ("subfolder", "pinned", "pinned file")] == [5, 3, 3]
    assert found["pinned file"]["revisions"]["lab/sums"] == OLD


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        ("no match", "it has lab/tuned/math/lora-r4/step_9"),
        ("no subfolder", "no model or adapter in law"),
        *((case, "also holds non_lora_trainables.bin") for case in ("more tensors", "more tensors to fetch")),
        ("no revision", "no such revision"),
        *((f"gated {kind}", "accept its terms") for kind in ("data", "model")),
        *((f"misspelt {kind}", "check its spelling") for kind in ("data", "model")),
        *((f"unreachable {kind}", "--data-dir") for kind in ("data", "model")),
    ],
)
def test_each_failure_gets_its_own_advice(found, case, advice):
    assert advice in found[case] and ("--data-dir" in found[case]) == ("unreachable" in case)


def test_a_pattern_of_local_folders(base, tmp_path, monkeypatch):
    for size, place in enumerate(("runs/a/last", "runs/b/last", "runs/b/first"), 1):
        tiny.stock_checkpoint(base, tmp_path / place, "lora", size / 50)
    monkeypatch.chdir(tmp_path)
    plan = tiny.plan(tiny.sweep(base, tmp_path, methods=[], checkpoints=["runs/*/last"]), "store")
    assert [trial.label for trial in plan.trials] == ["a/last", "b/last"]
