"""What a rollout actor runs: an engine that merges a trainer's live adapter into the untouched base."""

from collections.abc import Iterator, Sequence
from typing import Any

from safetensors.torch import load
from torch import Tensor

from arena_ray.engines.engine import Completion, Request
from arena_ray.methods.adapter import Adapter
from arena_ray.models.weights import Weights
from arena_ray.training.rollout import AdapterTensors
from arena_ray.updates.merge import Merge
from arena_ray.work.engines import EngineSpec


class RolloutEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self.engine = spec.start(shares_gpu=True)
        self.takes_disk_form = spec.takes_disk_form
        self._base = Weights.of_model(spec.base.folder())
        spec.require_faithful(self.engine, self._base)
        self._tensors: dict[str, Tensor] = {}

    def restart(self) -> None:
        """Used in the trainer's own process, it cannot be lost."""

    def load_adapter(self, live: AdapterTensors, version: str) -> float:
        self._tensors |= load(live.tensors)
        updates = live.method.read(Adapter(live.config, self._tensors), self._base)
        merge = Merge(self._base, updates, self.engine.dtype, self.engine.device)
        self.engine.load(self._base.on_disk(merge) if self.takes_disk_form else merge, version)
        return merge.kept

    def begin_load(self) -> None:
        self.engine.begin_load()

    def receive(self, bucket: dict[str, Tensor]) -> None:
        self.engine.receive(bucket.items())

    def receive_handles(self, update: dict[str, Any]) -> None:
        self.engine.receive_handles(update)  # type: ignore[attr-defined]

    def end_load(self, version: str) -> None:
        self.engine.end_load(version)

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Completion]]:
        yield from self.engine.stream(requests)

    def sleep(self) -> None:
        self.engine.sleep()
