"""One pass over fixed text gives a point's KL from the base and the activations of all chosen modules."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import nan
from statistics import fmean
from typing import Annotated, Any

import torch
from torch import Tensor

from arena_ray.analysis import drift
from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import hidden_states, lay_out, logits
from arena_ray.updates import Updates

MAX_ROWS = 512


@dataclass(frozen=True)
class ProbeMeasures:
    """All but `kl` are means over the probed modules."""

    kl: Annotated[float, "The KL divergence from the base, along the base's replies, in nats per token"] = nan
    drift: Annotated[float, "The mean square of what the update adds to a module's output"] = nan
    relative_drift: Annotated[float, "`drift`, divided by the mean square of the base's output"] = nan
    directional_drift: Annotated[float, "`drift`, divided by the squared norms of the update and the input"] = nan
    procrustes: Annotated[float, "The part of the change in a module's outputs that no rotation explains"] = nan
    gram_distortion: Annotated[float, "How much the angles between tokens' outputs change"] = nan
    cka: Annotated[float, "The linear CKA of the point's outputs and the base's"] = nan


@dataclass(frozen=True)
class ByPrompt:
    """Along the base's reply to each prompt."""

    tokens: list[int]
    kl: list[float]
    kept: list[float]
    """Percent of the base's own next tokens that are still the likeliest."""


@dataclass(frozen=True)
class _Capture:
    """What one pass over the probe's text gave: log-probabilities, and each module's inputs and outputs."""

    logprobs: Tensor
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class Probe:
    """Holds the base's pass over fixed text, and measures any point's pass against it."""

    def __init__(self, model: Any, transcripts: Sequence[Transcript], modules: Sequence[str]) -> None:
        """`model` holds the base's weights now, and a point's when `measure` is called."""
        self._model, self._modules = model, modules
        self._pack = lay_out(model, [transcript.tokens[:-1] for transcript in transcripts])
        pairs = zip(self._pack.paths, transcripts, strict=True)
        self._replies = torch.cat([path[start - 1 : end - 1] for path, chat in pairs for start, end in chat.spans])
        self._lengths = [len(transcript.supervised) for transcript in transcripts]
        # A first token's activations are far larger than the rest and the same for every text, so they are left out.
        later = self._pack.positions.flatten().nonzero()[:, 0]
        self._rows = later[torch.linspace(0, len(later) - 1, min(MAX_ROWS, len(later))).long()]
        self._base = self._capture()

    @torch.no_grad()
    def _capture(self) -> _Capture:
        inputs, outputs, hooks = {}, {}, []
        for name in self._modules:

            def keep(module: Any, arguments: tuple[Tensor, ...], output: Tensor, name: str = name) -> None:
                inputs[name], outputs[name] = (x.flatten(0, -2)[self._rows].float() for x in (arguments[0], output))

            hooks.append(self._model.get_submodule(name).register_forward_hook(keep))
        hidden = hidden_states(self._model, self._pack)[self._replies]
        head = self._model.get_output_embeddings()
        for hook in hooks:
            hook.remove()
        return _Capture(logits(self._model.config, hidden, head.weight, head.bias).log_softmax(-1), inputs, outputs)

    def measure(self, updates: Updates, base: Mapping[str, Tensor]) -> tuple[ProbeMeasures, ByPrompt]:
        tuned = self._capture()
        measured = defaultdict(list)
        for module in self._modules:
            name = f"{module}.weight"
            weight = base[name].to(self._model.device).float()
            delta = updates[name].delta(weight) if name in updates else torch.zeros_like(weight)
            outputs = self._base.outputs[module], tuned.outputs[module]
            measures = drift.drift(self._base.inputs[module], weight, delta) | {
                "procrustes": drift.procrustes_residual(*outputs),
                "gram_distortion": drift.gram_distortion(*outputs),
                "cka": drift.cka(*outputs),
            }
            for measure, value in measures.items():
                measured[measure].append(value)
        means = {measure: fmean(values) for measure, values in measured.items()}
        replies = list(zip(*(x.logprobs.split(self._lengths) for x in (self._base, tuned)), strict=True))
        kept = [100 * float((before.argmax(1) == after.argmax(1)).float().mean()) for before, after in replies]
        by_prompt = ByPrompt(self._lengths, [drift.divergence(*reply) for reply in replies], kept)
        return ProbeMeasures(kl=fmean(by_prompt.kl, by_prompt.tokens), **means), by_prompt
