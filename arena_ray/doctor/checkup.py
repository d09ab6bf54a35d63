"""Which checks a profile calls for, in their order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from arena_ray.config.schema import Sweep
from arena_ray.doctor import machine, numerics, sampling
from arena_ray.doctor.finding import Finding, Measured, examine, failed
from arena_ray.doctor.specimen import random_model
from arena_ray.methods import METHODS
from arena_ray.models.source import Source
from arena_ray.store.files import Store
from arena_ray.training.sampler import Sampler
from arena_ray.training.settings import Train
from arena_ray.work.engines import EngineSpec

STEP, ENGINE = "lora step", "engine"  # the checks whose rates `plan` uses

REINSTALL = "on every node, pip install -c constraints.txt '.[gpu]'"
SHARE_MODEL = "use a folder that every node mounts, set HF_TOKEN on every node, or run `arena-ray fetch`"
OTHER_ENGINE = "see the log for the engine's own error; `engine: transformers` needs no vLLM"
NETWORK = "let the nodes reach each other on every port; NCCL_DEBUG=INFO shows what NCCL tried"


@dataclass(frozen=True)
class Checkup:
    """The checks of a machine, a slot and a group of workers, for the sweep that would run there."""

    sweep: Sweep
    train: Train
    store: Store
    models: tuple[Source, ...]
    versions: dict[str, str]
    """Those of the machine on which the command runs."""

    def of_machine(self, works: bool) -> Iterator[Finding]:
        """`works` says whether the node trains and generates. A head may only drive."""
        sweep = self.sweep
        needed = ["ray"]
        if works and sweep.engine == "vllm":
            needed.append("vllm")
        if works and sweep.resources.zero > 0:
            needed.append("deepspeed")
        yield examine("driver", partial(machine.check_driver, works and sweep.resources.gpu))
        yield examine("versions", partial(machine.check_versions, needed, self.versions), REINSTALL)
        yield examine("storage", partial(machine.check_storage, self.store))
        for model in self.models:
            yield examine(f"model {model.location}", partial(machine.check_model, model), SHARE_MODEL)

    def of_slot(self, start_engine: Callable[[EngineSpec], Sampler]) -> Iterator[Finding]:
        """What one worker does, with an engine beside it."""
        lora = METHODS["lora"]()
        oft = METHODS["oft"]()
        full = METHODS["full"]()
        dtype = self.sweep.engine_dtype
        yield examine(STEP, partial(numerics.check_training, lora, self.train), REINSTALL)
        yield examine("oft step", partial(numerics.check_training, oft, self.train), REINSTALL)
        with TemporaryDirectory(prefix="arena-doctor-") as folder:
            random_model().bfloat16().save_pretrained(folder)
            yield examine("merge", partial(numerics.check_merge, Path(folder), dtype), REINSTALL)
            yield examine("spectrum", partial(numerics.check_spectrum, Path(folder)), REINSTALL)
            try:
                spec = EngineSpec.of(self.sweep, Source(folder), False, sampling.CONTEXT)
                sampler = start_engine(replace(spec, gpus=1, takes_handles=spec.kind == "vllm"))
                sampler.sleep()
            except Exception as error:
                yield failed(ENGINE, error, OTHER_ENGINE)
                return
            beside = self.train, sampler, Path(folder), dtype
            yield examine(ENGINE, partial(sampling.check_engine, lora, *beside), OTHER_ENGINE)
            yield examine("adapter sync", partial(sampling.check_sync, lora, *beside), OTHER_ENGINE)
            yield examine("whole-model sync", partial(sampling.check_sync, full, *beside), OTHER_ENGINE)

    def of_workers(self, count: int) -> dict[str, Callable[[], Measured]]:
        """By name, the checks that all ranks of a process group run together."""
        checks: dict[str, Callable[[], Measured]] = {}
        workers = f"{count} workers" if count > 1 else "one worker"
        if count > 1:
            checks[f"lora on {workers}"] = partial(numerics.check_training, METHODS["lora"](), self.train)
        if zero := self.sweep.resources.zero:
            checks[f"ZeRO-{zero} on {workers}"] = partial(numerics.check_training, METHODS["full"](), self.train, zero)
        return checks
