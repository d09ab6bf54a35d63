"""An engine as the tool of a sweep's work. It is a sampler that also loads points, one after another."""

from collections.abc import Sequence
from typing import Any

from arena_ray.engines.engine import Scored
from arena_ray.engines.memory import MOST_SEQUENCES
from arena_ray.models.chat import Renderer, Transcript
from arena_ray.models.weights import Weights
from arena_ray.training.sampler import Sampler
from arena_ray.work.engines import EngineSpec
from arena_ray.work.point_model import PointModel

CPU_SEQUENCES = 32
"""With fewer, a step on a CPU is mostly spent reading the weights."""


class Generator(Sampler):
    """Starts the engine of a spec, and checks it once before its first weights."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec.start(), spec.base)
        self.rounding_error = 0.0
        self._spec = spec
        self._is_checked = False

    def get_ready(self) -> None:
        self._require_faithful(self.base)

    def _require_faithful(self, base: Weights) -> None:
        if not self._is_checked:
            self._spec.require_faithful(self.engine, base)
            self._is_checked = True

    def receive_handles(self, update: dict[str, Any]) -> None:
        self.engine.receive_handles(update)  # type: ignore[attr-defined]

    def load(self, model: PointModel) -> Renderer:
        if self.engine.version != model.key:
            base = model.starts_from(self.base)
            self._require_faithful(base)
            self.rounding_error = model.load_into(self.engine, base, model.updates(base)).rounding_error
        return self.episodes.renderer(model.chat)

    @property
    def has_room(self) -> bool:
        """Whether it would be faster with more to write."""
        return len(self.episodes) <= (MOST_SEQUENCES if self.engine.device.type == "cuda" else CPU_SEQUENCES)

    def scored(self, groups: Sequence[Sequence[Transcript]], top_k: int = 0) -> list[list[Scored]]:
        """The supervised tokens of each question's transcripts."""
        flat = [transcript for group in groups for transcript in group]
        scores = iter(self.engine.score([chat.tokens for chat in flat], [chat.spans[0][0] for chat in flat], top_k))

        def supervised(one: Transcript, scored: Scored) -> Scored:
            places = [position - one.spans[0][0] for position in one.supervised]
            top = scored.top and (scored.top[0][places], scored.top[1][places])
            return Scored([scored.logprobs[place] for place in places], scored.greedy, top)

        return [[supervised(chat, next(scores)) for chat in group] for group in groups]
