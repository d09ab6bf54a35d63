"""The sides of a comparison, each in a process of its own, taking turns so that only one works at a time."""

import importlib
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

MARK = "lap: "


class Clock:
    """A side calls `start` before each round of its work, and `lap` after it."""

    def start(self):
        print(MARK + "null", flush=True)
        if not sys.stdin.readline():
            raise SystemExit
        self._started = time.perf_counter()

    def elapsed(self):
        return time.perf_counter() - self._started

    def lap(self, **figures):
        seconds = self.elapsed()
        # Not `ru_maxrss`, which starts at the parent's peak.
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
        print("\n" + MARK + json.dumps({"seconds": seconds, "peak_gib": peak} | figures), flush=True)


def _next(process):
    for line in process.stdout:
        if MARK in line:
            return json.loads(line.partition(MARK)[2])
    raise RuntimeError(f"{process.args} ended early")


def alternate(module, sides, rounds, warm_up=1):
    """`sides` gives each side's function and its arguments. Returns the laps of each after the warm-up."""
    laps = {name: [] for name in sides}
    with ExitStack() as stack:
        processes = {}
        for name, call in sides.items():
            command = [sys.executable, "-m", "benchmarks.turns", module, json.dumps([*call, rounds + warm_up])]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(subprocess.Popen(command, **pipes))
        for process in processes.values():
            _next(process)
        for number in range(rounds + warm_up):
            for name, process in processes.items():
                print(file=process.stdin, flush=True)
                laps[name].append(_next(process))
                print(name, {k: v for k, v in laps[name][-1].items() if not isinstance(v, list)}, flush=True)
                if number < rounds + warm_up - 1:
                    _next(process)
                else:
                    process.communicate()
    return {name: found[warm_up:] for name, found in laps.items()}, {name: found[0] for name, found in laps.items()}


if __name__ == "__main__":
    os.environ.update(TQDM_DISABLE="1", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    function, *arguments = json.loads(sys.argv[2])
    getattr(importlib.import_module(sys.argv[1]), function)(Clock(), *arguments)
