"""The engine's side of GRPO. On Ray it lives in an actor, and a trainer holds a proxy with the same methods."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from safetensors.torch import load
from torch import Tensor

from arena_ray.engines.engine import Engine
from arena_ray.methods import Method
from arena_ray.methods.adapter import Adapter
from arena_ray.models.chat import Transcript
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.training.episodes import Episode, Episodes, Opening
from arena_ray.updates.merge import Merge


class SamplerLostError(Exception):
    """A proxy's engine has died. Its next call goes to a new engine, which holds no weights."""


@dataclass(frozen=True)
class AdapterTensors:
    """A trainer's adapter, as safetensors."""

    start: Source | None
    """The model that it adapts, or None for the engine's base."""
    method: Method
    config: dict[str, object]
    trained: bytes
    frozen: bytes | None
    """None if the sampler has them already."""


class Sampler:
    """An engine with its untouched base. It takes a trainer's adapter or all of its weights, and plays episodes."""

    def __init__(self, engine: Engine, source: Source) -> None:
        self.engine = engine
        self.base = Weights.of_model(source.folder())
        self._start = source, self.base
        """The model that the last adapter was of."""
        self.takes_disk_form = engine.takes_disk_form
        self.episodes = Episodes(engine)
        self._frozen: dict[str, Tensor] = {}

    def get_ready(self) -> None:
        """Returns once it can take weights. Through a proxy, that waits for a GPU and for the engine's start."""

    def load_adapter(self, live: AdapterTensors, version: str) -> float:
        """Returns the share of the update that the engine's dtype kept."""
        if live.start and live.start != self._start[0]:
            self._start = live.start, Weights.of_model(live.start.folder())
        base = self._start[1] if live.start else self.base
        base.pin_for(self.engine.device)
        if live.frozen is not None:
            self._frozen = load(live.frozen)
        updates = live.method.read(Adapter(live.config, self._frozen | load(live.trained)), base)
        merge = Merge(base, updates, self.engine.dtype, self.engine.device, is_exact=False)
        self.engine.load(base.on_disk(merge) if self.takes_disk_form else merge, version)
        return merge.kept

    def begin_load(self) -> None:
        self.engine.begin_load()

    def receive(self, bucket: dict[str, Tensor]) -> None:
        self.engine.receive(bucket.items())

    def end_load(self, version: str) -> None:
        self.engine.end_load(version)

    def logprobs(self, transcript: Transcript) -> list[float]:
        """Returns those of its supervised tokens, at temperature 1."""
        (scored,) = self.engine.score([transcript.tokens])
        return [scored.logprobs[position - 1] for position in transcript.supervised]

    def play(self, openings: Sequence[Opening]) -> Iterator[tuple[int, Episode]]:
        return self.episodes.play(openings)

    def sleep(self) -> None:
        self.episodes.cancel()
        self.engine.sleep()

    def close(self) -> None:
        self.episodes.close()
        self.engine.close()
