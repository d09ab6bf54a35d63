"""`make gpu-check` in its tiny form."""

import json
import re
import subprocess
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def with_dependencies(names):
    closure = set()
    waiting = list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in closure:
            closure.add(name)
            needs = map(Requirement, requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return closure


def bare_environment(folder):
    """Links to the packages that the check asks for, and to no others."""
    asked = re.findall(r"(?m)^[\w.-]+", (ROOT / "requirements/gpu-check.txt").read_text())
    allowed = with_dependencies(["torch", "transformers", "peft", *asked])
    modules = {
        name for name, owners in packages_distributions().items() if allowed & set(map(canonicalize_name, owners))
    }
    for entry in Path(pytest.__file__).parents[1].iterdir():
        name = re.split(r"-\d|\.(?:py|cpython|libs)", entry.name)[0]
        if name in modules or canonicalize_name(name) in allowed:
            (folder / entry.name).symlink_to(entry)
    return folder


def test_it_passes_with_only_the_packages_that_it_names(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    installed = {entry.name for entry in bare_environment(packages).iterdir()}
    assert "torch" in installed and installed.isdisjoint({"ray", "mlflow", "vllm", "datasets", "matplotlib", "optuna"})
    command = [sys.executable, "-S", "-m", "benchmarks.gpu_check", "--tiny", "--out", tmp_path / "check.json"]
    environment = {"PYTHONPATH": str(packages), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads((tmp_path / "check.json").read_text())["parts"]
    assert {"full step", "engine", "automatic sweep", "grpo sweep"} < parts.keys()
    for name in ("lora", "oft"):  # both sides were given the same work
        figures = parts[f"{name} speed"]["figures"]
        assert figures["eager"]["first_loss"] == pytest.approx(figures["trainer"]["first_loss"], rel=1e-3)
