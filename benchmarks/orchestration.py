"""How quickly commands answer."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.summary import spread

PROGRAM = Path(sys.executable).with_name("arena-ray")


def answer_seconds(rounds, *arguments):
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        subprocess.run([PROGRAM, *arguments], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - started)
    return spread(seconds)


def run(rounds):
    large = [f"--set=seed={list(range(100))}", f"--set=variants.0.alpha={[x / 50 for x in range(1, 51)]}"]
    with tempfile.TemporaryDirectory() as storage:
        return {
            "help_seconds": answer_seconds(rounds, "--help"),
            "plan_of_15000_points_seconds": answer_seconds(rounds, "plan", "lora_vs_oft", "--storage", storage, *large),
        }
