"""The first line of a command's output: what was chosen for this hardware, and where the sweep runs."""

import platform
from shutil import which

from arena_ray.config import grid
from arena_ray.config.loading import Config
from arena_ray.config.schema import Evaluation
from arena_ray.hardware import GIB
from arena_ray.runners import RunnerName
from arena_ray.store.files import Store


def opening(config: Config, store: Store, runner: RunnerName) -> str:
    where = "on Ray" if runner == "ray" else "in this process"
    return (
        f"profile {config.profile}: {_choices(config)}, on {_device(config)}; "
        f"sweep {config.sweep.name}, {where}, stored in {store.uri}"
    )


def _choices(config: Config) -> str:
    sweep = config.sweep
    words = [f"scored by {sweep.engine} in {sweep.engine_dtype}"]
    if sweep.methods:
        subjects = grid.subjects(sweep)
        models = " and ".join(dict.fromkeys(subject.model for subject in subjects))
        dtype = getattr(sweep, subjects[0].algorithm).get("dtype", "float32")
        base = " on a 4-bit base" if sweep.sft.get("quantize") == "nf4" else ""
        words.insert(0, f"{models}, trained in {dtype}{base}")
    if sweep.eval.max_length != Evaluation().max_length:
        words.append(f"with a context of {sweep.eval.max_length:,} tokens")
    return ", ".join(words)


def _device(config: Config) -> str:
    hardware, card = config.hardware, config.card
    if config.sweep.resources.gpu:
        kind = f"{card.name} with {card.memory / GIB:.0f} GiB" if card else "GPU"
        return f"{hardware.gpus} x {kind}" if hardware.gpus else f"a {kind} that is not at hand"
    if hardware.is_cluster:
        return "the cluster's CPUs"
    if platform.system() == "Darwin":
        return "this Mac's CPU, as its GPU is not supported"
    if which("nvidia-smi") and not hardware.gpus:
        return "the CPU, as torch cannot use this machine's GPU (`arena-ray doctor --profile gpu` says why)"
    return "the CPU"
