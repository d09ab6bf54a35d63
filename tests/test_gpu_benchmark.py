import json
import subprocess
import sys
from pathlib import Path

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
    assert all(
        results[name]["ratio"] > 0 and results[name]["relative_errors"]["loss"] < 0.01 for name in ("lora", "oft")
    )
