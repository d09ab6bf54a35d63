"""`PYTHONPATH=tests python -m benchmarks.scale`: the driver's memory over 30 trials x 10 alphas of a tiny model."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import tiny

TRIALS, ALPHAS = 30, 10


def main():
    with tempfile.TemporaryDirectory() as folder:
        variants = [{"name": "interpolate", "alpha": [(x + 1) / ALPHAS for x in range(ALPHAS)]}]
        sweep = tiny.sweep(tiny.save_model(f"{folder}/base"), folder, seed=list(range(TRIALS)), variants=variants)
        Path(folder, "scale.yaml").write_text(json.dumps(sweep))
        command = [
            sys.executable,
            "-m",
            "arena_ray.sweep",
            "scale.yaml",
            "--set=train.steps=2",
            "--set=resources.trials=3",
        ]
        driver, sizes = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True), []
        for line in driver.stdout:
            if line.startswith("scored"):
                sizes.append(round(driver.memory_info().rss / 2**20))
                if len(sizes) % 30 == 1:
                    print(f"{len(sizes)} points: {sizes[-1]} MiB", flush=True)
        assert driver.wait() == 0 and len(sizes) == TRIALS * ALPHAS + 1


if __name__ == "__main__":
    main()
