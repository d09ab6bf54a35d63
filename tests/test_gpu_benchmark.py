import json
import subprocess
import sys
from pathlib import Path

import pytest

ABSENT = ["ray", "mlflow", "vllm", "pyarrow", "deepspeed", "ruamel", "datasets", "matplotlib"]


def test_it_runs_at_toy_size_with_only_the_core_libraries():
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({[*ABSENT, 'sklearn', 'pandas']})); sys.argv[1:] = ['--toy']"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; runpy.run_path('{script}', run_name='__main__')"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    assert len({tuple(lengths) for lengths in results["lengths"]}) == len(results["lengths"]) > 1
    assert all(len(set(lengths)) > len(lengths) / 2 for lengths in results["lengths"])
    for name in ("lora", "oft"):  # both sides were given the same work
        assert results[name]["ours"]["first_loss"] == pytest.approx(results[name]["trainer"]["first_loss"], rel=1e-3)
