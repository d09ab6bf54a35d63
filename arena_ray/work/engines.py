"""Which engine to start."""

from dataclasses import dataclass

from actors.engine import Engine, EngineSetup
from actors.transformers_engine import TransformersEngine
from actors.vllm_engine import VllmEngine
from arena_ray.models.source import Source

ENGINES = {"transformers": TransformersEngine, "vllm": VllmEngine}


@dataclass(frozen=True)
class EngineSpec:
    """Points with equal specs can take turns in one engine."""

    kind: str
    dtype: str
    base: Source
    tied: bool
    max_length: int

    def start(self, shares_gpu: bool = False) -> Engine:
        config = {"tie_word_embeddings": self.tied}
        return ENGINES[self.kind](EngineSetup(str(self.base.folder()), self.dtype, self.max_length, config, shares_gpu))
