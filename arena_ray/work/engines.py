"""Which engine to start."""

from dataclasses import dataclass

from actors.engine import Engine, EngineSetup
from actors.transformers_engine import TransformersEngine
from actors.vllm_engine import VllmEngine
from arena_ray.models.layout import overridden
from arena_ray.models.source import Source

ENGINES: dict[str, type[TransformersEngine | VllmEngine]] = {"transformers": TransformersEngine, "vllm": VllmEngine}


@dataclass(frozen=True)
class EngineSpec:
    """Points with equal specs can take turns in one engine."""

    kind: str
    dtype: str
    base: Source
    tied: bool
    max_length: int
    vocabulary: int | None = None
    """That of a checkpoint which has resized its base's."""

    @property
    def takes_disk_form(self) -> bool:
        return ENGINES[self.kind].takes_disk_form

    def start(self, shares_gpu: bool = False) -> Engine:
        config = overridden(self.base.config(), self.tied, self.vocabulary)
        return ENGINES[self.kind](EngineSetup(str(self.base.folder()), self.dtype, self.max_length, config, shares_gpu))
