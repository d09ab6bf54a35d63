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
    """An engine with its untouched base. It takes a trainer's adapter, or all of its weights."""

    def __init__(self, spec: EngineSpec, takes_handles: bool = False) -> None:
        self.engine = spec.start(takes_handles)
        self.takes_disk_form = spec.takes_disk_form
        self.base = Weights.of_model(spec.base.folder())
        self._spec = spec
        self._is_checked = False
        self._tensors: dict[str, Tensor] = {}

    def restart(self) -> None:
        """Forgets the tensors that an earlier run sent. In the trainer's own process, it cannot be lost."""
        self._tensors = {}

    def require_faithful(self, base: Weights) -> None:
        """Checks the engine once, before its first weights."""
        if not self._is_checked:
            self._spec.require_faithful(self.engine, base)
            self._is_checked = True

    def load_adapter(self, live: AdapterTensors, version: str) -> float:
        self.require_faithful(self.base)
        self.base.pin_for(self.engine.device)
        self._tensors |= load(live.tensors)
        updates = live.method.read(Adapter(live.config, self._tensors), self.base)
        merge = Merge(self.base, updates, self.engine.dtype, self.engine.device, is_exact=False)
        self.engine.load(self.base.on_disk(merge) if self.takes_disk_form else merge, version)
        return merge.kept

    def begin_load(self) -> None:
        self.require_faithful(self.base)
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

    def close(self) -> None:
        self.engine.close()
