"""What a node must have before any work: a driver, the libraries, the storage and the models."""

import platform
import subprocess
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from shutil import which
from uuid import uuid4

import torch

from arena_ray.doctor.finding import Measured
from arena_ray.errors import ArenaError
from arena_ray.models.decoder import require_gpu
from arena_ray.models.source import Source
from arena_ray.store.files import Store
from arena_ray.versions import versions

OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
PROBE_BYTES = 2**24


def check_driver(needs_gpu: bool) -> Measured:
    if not needs_gpu:
        return Measured(
            f"no GPU is used here; {platform.machine()}, torch's {torch.backends.cpu.get_cpu_capability()} kernels"
        )
    if not torch.version.cuda:
        raise ArenaError(
            "this torch is a CPU build. Fix: install '.[gpu]' in a new environment, on a machine with a GPU"
        )
    if not which("nvidia-smi"):
        raise ArenaError("nvidia-smi is not on the path. Fix: install NVIDIA's driver, or give the container its GPUs")
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0]
    try:
        require_gpu()
    except Exception as error:  # only now does the version count: NVIDIA's compatibility package can stand in for it
        oldest = OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0], 0)
        if int(driver.partition(".")[0]) < oldest:
            needs = f"torch's CUDA {torch.version.cuda} needs {oldest} or newer"
            raise ArenaError(f"the driver is {driver}, and {needs}. Fix: upgrade NVIDIA's driver") from error
        raise
    gpu = torch.cuda.get_device_properties()
    return Measured(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, driver {driver}, CUDA {torch.version.cuda}")


def check_versions(needed: Sequence[str], at_driver: Mapping[str, str]) -> Measured:
    if missing := [module for module in needed if find_spec(module) is None]:
        raise ArenaError(f"not installed: {', '.join(missing)}")
    here = versions()
    for library in sorted(here.keys() & at_driver.keys()):
        if here[library].partition("+")[0] != at_driver[library].partition("+")[0]:  # a head may have CPU builds
            raise ArenaError(f"{library} is {here[library]} here, and {at_driver[library]} where the command runs")
    return Measured(", ".join(f"{library} {number}" for library, number in here.items()))


def check_storage(store: Store) -> Measured:
    store.require_visible()
    name = f"doctor/probe-{uuid4().hex}"
    content = uuid4().bytes * (PROBE_BYTES // 16)
    started = time.perf_counter()
    try:
        store.write(name, content)
        written = time.perf_counter()
        if store.read(name) != content:
            raise ArenaError(
                f"{store.uri} returned a file that differs from what was written. Fix: use another storage"
            )
        seconds = written - started, time.perf_counter() - written
    finally:
        store.remove_file(name)
    return Measured("writes {:,.0f} MB/s and reads {:,.0f}".format(*(PROBE_BYTES / 1e6 / x for x in seconds)))


def check_model(source: Source) -> Measured:
    """Only its small files are fetched. A gated model refuses those too."""
    source.config()
    if not (source.has_weights() or source.commit):
        raise ArenaError(f"{source.location} holds no safetensors weights")
    return Measured("its weights are here" if source.has_weights() else "the Hub gives it; a sweep fetches its weights")
