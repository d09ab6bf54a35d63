"""The live policy as the calls that give it to a sampler. The trainer's own weights are only read."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from arena_ray.models.source import Source
from arena_ray.models.weights import BUCKET_BYTES, Weights, buckets
from arena_ray.training.learner import Learner
from arena_ray.training.sampler import AdapterTensors, Sampler
from arena_ray.updates import Dense
from arena_ray.updates.merge import Merge


class Call(NamedTuple):
    """A call of one of a sampler's methods."""

    method: str
    arguments: tuple[Any, ...] = ()

    def lasting(self) -> "Call":
        """Returns a copy on the host, which the trainer's next update leaves as it is."""
        if self.method != "receive":
            return self
        (bucket,) = self.arguments
        return Call(self.method, ({name: tensor.to("cpu", copy=True) for name, tensor in bucket.items()},))


class Policy:
    """A learner's weights as they are now. Every rank goes through the calls together, since ZeRO gathers them."""

    def __init__(self, learner: Learner, base: Weights, dtype: torch.dtype, source: Source | None = None) -> None:
        """`base` is the model that the learner adapts, and `source` says where an engine finds it."""
        self._learner = learner
        self._base = base
        self._dtype = dtype
        self._source = source
        self._frozen_names: frozenset[str] | None = None
        self._frozen = b""
        self.kept = 1.0
        """The share of a whole model's update that the engine's dtype kept, in the last calls."""

    def calls(self, version: str, in_disk_form: bool) -> Iterator[Call]:
        if self._learner.method.syncs_whole_model:
            return self._whole_model(version, in_disk_form)
        return iter([Call("load_adapter", (self._adapter(), version))])

    def follow(self) -> None:
        """Takes part in gathering the weights that another rank sends."""
        if self._learner.zero:
            deque(self._learner.optimizer.weights(), maxlen=0)

    def _whole_model(self, version: str, in_disk_form: bool) -> Iterator[Call]:
        device = self._learner.model.device
        self._base.pin_for(device)
        merge = Merge(self._base, {}, self._dtype, device, is_exact=False)
        tensors = self._learner.optimizer.weights()
        if self._dtype != torch.float32:
            tensors = ((name, merge.tensor(name, Dense.ending_at(tuned))) for name, tuned in tensors)
        tensors = self._base.completed(tensors)
        if in_disk_form:
            tensors = self._base.on_disk((name, tensor.to(device)) for name, tensor in tensors)
        yield Call("begin_load")
        for bucket in buckets(tensors, BUCKET_BYTES):
            yield Call("receive", (bucket,))
        self.kept = merge.kept
        yield Call("end_load", (version,))

    def _adapter(self) -> AdapterTensors:
        method = self._learner.method
        adapter = method.snapshot(self._learner.model)
        if self._frozen_names != adapter.frozen:  # a method may freeze more after its first update
            self._frozen_names = adapter.frozen
            self._frozen = _saved({name: adapter.tensors[name] for name in adapter.frozen})
        trained = {name: tensor for name, tensor in adapter.tensors.items() if name not in adapter.frozen}
        return AdapterTensors(self._source, method, adapter.config, _saved(trained), self._frozen)


def _saved(tensors: dict[str, Tensor]) -> bytes:
    return save({name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})


class Link:
    """What one sampler has been sent. Frozen tensors travel once, and a lost engine gets a new link."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._frozen: bytes | None = None

    def send(self, calls: Iterable[Call]) -> dict[str, float]:
        """Returns the metrics of the sync."""
        metrics: dict[str, float] = {"sync_bytes": 0}
        for method, arguments in calls:
            if method == "load_adapter":
                return self._send_adapter(*arguments)
            if method == "receive":
                metrics["sync_bytes"] += sum(tensor.nbytes for tensor in arguments[0].values())
            getattr(self._sampler, method)(*arguments)
        return metrics

    def _send_adapter(self, live: AdapterTensors, version: str) -> dict[str, float]:
        frozen = None if live.frozen is self._frozen else live.frozen
        kept = self._sampler.load_adapter(replace(live, frozen=frozen), version)
        self._frozen = live.frozen
        return {"sync_bytes": len(live.trained) + len(frozen or b""), "update_kept": kept}
