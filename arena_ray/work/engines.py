"""Which engine to start."""

import json
from dataclasses import dataclass
from typing import Any, Self

import torch

from arena_ray.config.schema import Sweep
from arena_ray.engines.engine import Engine, EngineSetup, Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.engines.vllm_engine import SIZING_OPTIONS, VllmEngine
from arena_ray.errors import ArenaError
from arena_ray.models.decoder import hidden_states, lay_out, load_decoder, logits
from arena_ray.models.layout import overridden
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.updates.merge import Merge

_PROMPT = tuple(range(40, 56))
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
    parameters: int = 0
    """For the cost of its work."""
    options: str = "{}"
    """The sweep's `engine_options`, as JSON."""
    trainer_bytes: int = 0
    """The most that any of the sweep's runs keeps on the GPU while an engine samples for it."""
    takes_handles: bool = False
    """Whether a trainer may send it a whole model by CUDA's handles."""
    gpus: int = 1

    @classmethod
    def of(cls, sweep: Sweep, base: Source, tied: bool, max_length: int, parameters: int = 0) -> Self:
        options = json.dumps(sweep.engine_options, sort_keys=True)
        model = sweep.engine, sweep.engine_dtype, base, tied, max_length
        return cls(*model, parameters=parameters, options=options, gpus=sweep.resources.engine_gpus)

    @property
    def keyed_options(self) -> list[tuple[str, Any]]:
        """Those that may change a reply."""
        return [(name, value) for name, value in json.loads(self.options).items() if name not in SIZING_OPTIONS]

    @property
    def takes_disk_form(self) -> bool:
        return ENGINES[self.kind].takes_disk_form

    def start(self) -> Engine:
        setup = EngineSetup(
            folder=str(self.base.folder()),
            dtype=self.dtype,
            max_length=self.max_length,
            config=overridden(self.base.config(), self.tied, self.vocabulary),
            trainer_bytes=self.trainer_bytes,
            takes_handles=self.takes_handles,
            options=json.loads(self.options),
            gpus=self.gpus,
        )
        return ENGINES[self.kind](setup)

    def require_faithful(self, engine: Engine, base: Weights) -> None:
        """vLLM has its own code for each family, and its own way to take new weights. Either can be silently wrong.

        So beyond the Llama family, the base's first tokens are checked against transformers, on the CPU.
        """
        if self.kind != "vllm" or base.layout.skeleton is None:
            return
        engine.load(base.on_disk(Merge(base, {}, engine.dtype, engine.device, untie=not self.tied)), "check")
        (reply,) = engine.generate([Request(_PROMPT, len(_PROMPT))])
        model = load_decoder(str(self.base.folder()), engine.dtype, torch.device("cpu"))
        if base.vocabulary:
            model.resize_token_embeddings(base.vocabulary, mean_resizing=False)
            for name in (base.embedding, base.head):
                model.get_parameter(name).data = base[name].to(engine.dtype)
        with torch.no_grad():
            pack = lay_out(model, [_PROMPT + reply.tokens[:-1]])
            head = model.get_output_embeddings()
            scores = logits(model.config, hidden_states(model, pack)[len(_PROMPT) - 1 :], head.weight, head.bias)
        expected = scores.log_softmax(-1).gather(1, torch.tensor(reply.tokens)[:, None])[:, 0]
        gap = float((torch.tensor(reply.logprobs) - expected).abs().mean())
        if not gap <= (0.01 if self.dtype == "float32" else 0.15):
            raise ArenaError(
                f"vLLM's log-probabilities for {self.base.location} are {gap:.2g} from those of transformers, "
                "so it is not computing the same model: set engine: transformers"
            )
