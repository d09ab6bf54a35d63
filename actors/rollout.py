"""A training worker's own rollout actor. It reserves nothing: it uses the worker's GPU while the worker waits."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
import torch
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from arena_ray.cluster.capacity import on_this_node
from arena_ray.engines.engine import Completion, Request
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.training.rollout import AdapterTensors, SamplerLostError
from arena_ray.work.engines import EngineSpec
from arena_ray.work.rollout_engine import RolloutEngine


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        if isinstance(error, RayTaskError):
            raise error.cause from error
        if isinstance(error, RayActorError) and getattr(error, "actor_init_failed", False):
            raise RuntimeError(f"the rollout engine did not start: {str(error).strip().splitlines()[-1]}") from error
        raise SamplerLostError from error


class _InOwnProcess(RolloutEngine):
    def __init__(self, spec: EngineSpec) -> None:
        if not torch.cuda.is_available():
            keep_freed_memory()
        super().__init__(spec, takes_handles=True)


class RolloutActor:
    def __init__(self, spec: EngineSpec) -> None:
        self._spec, self.takes_disk_form = spec, spec.takes_disk_form
        self._actor: Any = None
        self.restart()

    def restart(self) -> None:
        self.close()
        environment = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        if torch.cuda.is_available():
            own = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[torch.cuda.current_device()]
            environment |= {"CUDA_VISIBLE_DEVICES": own, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        outside_group = PlacementGroupSchedulingStrategy(placement_group=None)
        options = on_this_node() | {"runtime_env": {"env_vars": environment}, "scheduling_strategy": outside_group}
        self._actor = ray.remote(_InOwnProcess).options(**options).remote(self._spec)

    def close(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        with _noticing_loss():
            return ray.get(getattr(self._actor, method).remote(*arguments))

    def load_adapter(self, live: AdapterTensors, version: str) -> float:
        return self._call("load_adapter", live, version)

    def begin_load(self) -> None:
        self._call("begin_load")

    def receive(self, bucket: dict[str, Tensor]) -> None:
        if self._spec.kind != "vllm" or not torch.cuda.is_available():
            return self._call("receive", {name: tensor.cpu() for name, tensor in bucket.items()})
        gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        update = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.values()],
            "ipc_handles": [{gpu: reduce_tensor(tensor)[1]} for tensor in bucket.values()],
        }
        torch.cuda.synchronize()
        self._call("receive_handles", update)

    def end_load(self, version: str) -> None:
        self._call("end_load", version)

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Completion]]:
        with _noticing_loss():
            for reference in self._actor.stream.remote(requests):
                yield ray.get(reference)

    def sleep(self) -> None:
        self._call("sleep")
