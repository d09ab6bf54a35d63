"""The share of `oft_grid`'s time that is training, generation or analysis, and how quickly commands answer."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.summary import spread

PROGRAM = Path(sys.executable).with_name("arena-ray")
SLOTS, POLL_SECONDS = 2, 0.5
TITLES = {"ray::EngineActor.serve": "generation", "ray::_run": "analysis"}  # Ray names a process after its task


def grid(storage):
    """Seconds of work, summed over the slots. What is left is starting processes, grading, reporting and waiting."""
    busy, started = dict.fromkeys(TITLES.values(), 0.0), time.perf_counter()
    driver, last = psutil.Popen([PROGRAM, "sweep", "oft_grid", "--storage", storage], stdout=sys.stderr), started
    while driver.poll() is None:
        time.sleep(POLL_SECONDS)
        passed, last = time.perf_counter() - last, time.perf_counter()
        with suppress(psutil.Error):
            for title in [word for child in driver.children(recursive=True) for word in child.cmdline()[:1]]:
                if title in TITLES:
                    busy[TITLES[title]] += passed
    assert driver.returncode == 0
    manifests = [json.loads(path.read_text()) for path in Path(storage).glob("checkpoints/*/arena.json")]
    busy["training"] = sum(step["seconds"] for manifest in manifests for step in manifest["history"])
    return {"ratio": sum(busy.values()) / SLOTS / (last - started), "seconds": last - started, "slot_seconds": busy}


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
            "plan_of_15000_points_seconds": answer_seconds(rounds, "plan", "quickstart", "--storage", storage, *large),
            "busy_share": grid(storage),
        }
