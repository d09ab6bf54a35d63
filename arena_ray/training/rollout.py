"""Sampling from the live policy: sending its weights to an engine, and collecting what comes back."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from safetensors.torch import save
from torch import Tensor

from arena_ray.engines.engine import Completion, Request
from arena_ray.errors import ArenaError
from arena_ray.methods import Method
from arena_ray.models.weights import Weights, buckets
from arena_ray.training.learner import Learner
from arena_ray.updates import Dense
from arena_ray.updates.merge import Merge

BUCKET_BYTES = 2**29
ATTEMPTS = 4


class SamplerLostError(Exception):
    """The engine's process died."""


@dataclass(frozen=True)
class AdapterTensors:
    method: Method
    config: dict[str, object]
    tensors: bytes
    """Safetensors. The receiver keeps what it was sent before, so frozen tensors travel once."""


class Sampler(Protocol):
    """An engine in another process. Any call can raise `SamplerLostError`."""

    takes_disk_form: bool

    def restart(self) -> None: ...
    def load_adapter(self, live: AdapterTensors, version: str) -> float:
        """Returns the share of the update that the engine's dtype kept."""

    def begin_load(self) -> None: ...
    def receive(self, bucket: dict[str, Tensor]) -> None: ...
    def end_load(self, version: str) -> None: ...
    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Completion]]: ...
    def sleep(self) -> None: ...


class Rollouts:
    def __init__(self, learner: Learner, sampler: Sampler, base: Weights, dtype: torch.dtype) -> None:
        self._learner, self._sampler, self._base, self._dtype = learner, sampler, base, dtype
        self._lost = False
        self._sent_frozen = frozenset[str]()
        self.metrics: dict[str, float] = {}

    def collect(
        self, requests: Sequence[Request], version: str, on_reply: Callable[[int, Completion], None] = lambda *_: None
    ) -> list[Completion]:
        """Sync and sample, handing each completion to `on_reply` as it ends. Every rank calls this together."""
        self.metrics = {"sync_bytes": 0, "sync_seconds": 0, "rollout_seconds": 0}
        done: dict[int, Completion] = {}
        torch.cuda.empty_cache()
        for _ in range(ATTEMPTS):
            if self._lost:
                self._sampler.restart()
                self._lost = False
                self._sent_frozen = frozenset()
            with self._timed("sync_seconds"):
                self.sync(version)
            waiting = [index for index in range(len(requests)) if index not in done]
            with self._timed("rollout_seconds"), self._surviving():
                for place, completion in self._sampler.stream([requests[index] for index in waiting]):
                    if completion.version != version:
                        raise ArenaError(f"a rollout came from weights {completion.version}, not {version}")
                    done[waiting[place]] = completion
                    on_reply(waiting[place], completion)
                self._sampler.sleep()
            # Gathering ZeRO's weights takes every rank, so all go round again if any lost its engine.
            if not any(self._learner.ranks.gather(self._lost)):
                return [done[index] for index in range(len(requests))]
        raise ArenaError(f"a rollout engine died {ATTEMPTS} times in one step")

    def sync(self, version: str) -> None:
        """The trainer's own weights are only read."""
        self.metrics["update_kept"] = self._learner.method.sync_through(self, version)

    def send_weights(self, version: str) -> float:
        self._base.pin_for(self._learner.model.device)
        merge = Merge(self._base, {}, self._dtype, self._learner.model.device, is_exact=False)
        tensors = self._learner.optimizer.weights()
        if self._dtype != torch.float32:
            tensors = ((name, merge.tensor(name, Dense.ending_at(tuned))) for name, tuned in tensors)
        tensors = self._base.completed(tensors)
        if self._sampler.takes_disk_form:
            device = self._learner.model.device
            tensors = self._base.on_disk((name, tensor.to(device)) for name, tensor in tensors)
        self._send(self._sampler.begin_load)
        for bucket in buckets(tensors, BUCKET_BYTES):
            self._send(self._sampler.receive, bucket, size=sum(tensor.nbytes for tensor in bucket.values()))
        self._send(self._sampler.end_load, version)
        return merge.kept

    def send_adapter(self, version: str) -> float:
        method = self._learner.method
        adapter = method.snapshot(self._learner.model)
        names = [name for name in adapter.tensors if name not in self._sent_frozen]
        content = save({name: adapter.tensors[name].detach().to("cpu", copy=True).contiguous() for name in names})
        live = AdapterTensors(method, adapter.config, content)
        kept = self._send(self._sampler.load_adapter, live, version, size=len(content))
        self._sent_frozen = adapter.frozen
        return kept

    def _send(self, call: Callable[..., Any], *arguments: object, size: int = 0) -> Any:
        """Nothing more is sent to an engine that was lost, and the answer is then None."""
        if not self._lost:
            with self._surviving():
                self.metrics["sync_bytes"] = self.metrics.get("sync_bytes", 0) + size
                return call(*arguments)
        return None

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except SamplerLostError:
            self._lost = True

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.metrics[name] += time.perf_counter() - started
