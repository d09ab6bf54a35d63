"""Sides that are whole programs. Each is timed from its start to its exit, with all the processes that it starts."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import inputs

POLL_SECONDS = 2
TITLES = {"ray::EngineActor.serve": "generation", "ray::_run": "analysis"}  # Ray names a process after its task


def _members(process):
    """The title and memory of it and of each descendant. A page that several of them share counts once."""
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            yield "".join(member.cmdline()[:1]), member.memory_full_info().pss


def timed(*arguments):
    """Runs `python -m` with the arguments, and returns a lap for `summary.entry`."""
    quiet = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}
    started = last = time.perf_counter()
    peak, busy = 0, dict.fromkeys(TITLES.values(), 0.0)
    process = psutil.Popen([sys.executable, "-m", *map(str, arguments)], stdout=sys.stderr, env=os.environ | quiet)
    while True:
        try:
            status = process.wait(POLL_SECONDS)
        except psutil.TimeoutExpired:
            passed, last = time.perf_counter() - last, time.perf_counter()
            members = list(_members(process))
            peak = max(peak, sum(memory for _, memory in members))
            for title, _ in members:
                if title in TITLES:
                    busy[TITLES[title]] += passed
        else:
            assert status == 0, f"{arguments} failed"
            return {"seconds": time.perf_counter() - started, "peak_gib": peak / 2**30, "slot_seconds": busy}


def profiled_sweep(sweep, storage, *options):
    """On Ray, its `slot_seconds` are work, summed over the slots. The rest is starting, reporting and waiting."""
    lap = timed("arena_ray.sweep", sweep, "--storage", storage, *options)
    manifests = [json.loads(path.read_text()) for path in Path(storage).glob("checkpoints/*/arena.json")]
    lap["slot_seconds"]["training"] = sum(step["seconds"] for manifest in manifests for step in manifest["history"])
    return lap


def timed_sweep(sweep, storage):
    """The sweep does only what its peer does: it takes no probe, no spectra and no probabilities."""
    evaluation = sweep["eval"] | {"limit": None, "probe_prompts": 0, "probabilities": False, "everyday": False}
    sweep = sweep | {"model": inputs.MODEL, "eval": evaluation, "analysis": {"spectra": False}}
    (file := Path(f"{storage}.yaml")).write_text(json.dumps(sweep))
    return profiled_sweep(file, storage)


def timed_usual_tools(job, folder):
    """Returns the lap, and the scores of each point. The base is the first."""
    (file := folder / "job.json").write_text(json.dumps(job))
    lap = timed("benchmarks.usual_tools", file)
    return lap, json.loads((folder / "scores.json").read_text())
