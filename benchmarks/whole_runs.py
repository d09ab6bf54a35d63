"""Sides that are whole programs. Each is timed from its start to its exit, with all the processes that it starts."""

import json
import os
import sys
import time
from contextlib import suppress

import psutil

POLL_SECONDS = 2


def _memory(process):
    """Of it and its descendants. A page that several of them share counts once."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def timed(*arguments):
    """Runs `python -m` with the arguments, and returns a lap for `summary.entry`."""
    quiet = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=sys.stderr, env=os.environ | quiet)
    while True:
        try:
            status = process.wait(POLL_SECONDS)
        except psutil.TimeoutExpired:
            peak = max(peak, _memory(process))
        else:
            assert status == 0, f"{arguments} failed"
            print(arguments[0], f"took {time.perf_counter() - started:.0f} s", flush=True)
            return {"seconds": time.perf_counter() - started, "peak_gib": peak / 2**30}


def timed_usual_tools(job, folder):
    """Returns the lap, and the scores of each point. The base is the first."""
    (file := folder / "job.json").write_text(json.dumps(job))
    lap = timed("benchmarks.usual_tools", file)
    return lap, json.loads((folder / "scores.json").read_text())
