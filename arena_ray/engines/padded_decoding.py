"""Generation for a model that cannot be packed: through its own `generate` and cache, with our sampling."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from arena_ray.engines.engine import Request
from arena_ray.engines.sampling import TokenSampler
from arena_ray.models.decoder import ignores_left_padding
from arena_ray.models.packing import padded_batches


class PaddedDecoder:
    def __init__(self, model: Any) -> None:
        from transformers import GenerationConfig

        model.generation_config = GenerationConfig()  # no penalties or stop tokens from the model's folder
        self._model = model
        self._mixes_lengths = ignores_left_padding(model)

    def batches(self, requests: Sequence[Request], budget: int) -> Iterator[list[int]]:
        """A row that has ended runs on with the others, so all have one limit, which none of them can then pass."""
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[request.max_tokens, self._mixes_lengths or len(request.prompt)].append(index)
        for group in groups.values():
            sizes = [len(requests[index].prompt) + requests[index].max_tokens for index in group]
            yield from ([group[place] for place in batch] for batch in padded_batches(sizes, budget))

    @torch.inference_mode()
    def decode(self, requests: list[Request]) -> Iterator[tuple[int, list[int], list[float]]]:
        sampler = TokenSampler(requests)
        device = self._model.device

        def force_our_draw(_: Tensor, scores: Tensor) -> Tensor:
            live = [index for index in range(len(requests)) if not sampler.has_ended(index)]
            forced = torch.zeros_like(scores)
            forced[live, sampler.draw(scores[live].float(), live)] = 1
            return forced

        def have_ended(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([sampler.has_ended(index) for index in range(len(requests))], device=device)

        prompts = [torch.tensor(request.prompt, device=device) for request in requests]
        tokens, mask = (
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
            for rows in (prompts, list(map(torch.ones_like, prompts)))
        )
        options = {"logits_processor": [force_our_draw], "stopping_criteria": [have_ended], "do_sample": False}
        self._model.generate(tokens, attention_mask=mask, max_new_tokens=requests[0].max_tokens, **options)
        yield from ((index, *reply) for index, reply in enumerate(sampler.replies))
