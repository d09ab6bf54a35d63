"""Generation for a model that cannot be packed: through its own `generate` and cache, with our sampling."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from arena_ray.engines.engine import Ended, Request
from arena_ray.engines.sampling import TokenSampler
from arena_ray.models.decoder import ignores_left_padding
from arena_ray.models.packing import padded_batches


class PaddedDecoder:
    """A step is a whole batch, which later requests cannot join."""

    def __init__(self, model: Any) -> None:
        from transformers import GenerationConfig

        model.generation_config = GenerationConfig()  # no penalties or stop tokens from the model's folder
        self._model = model
        self._mixes_lengths = ignores_left_padding(model)
        self._waiting: dict[int, Request] = {}
        self.running = 0

    def add(self, ticket: int, request: Request) -> None:
        self._waiting[ticket] = request

    def step(self, budget: int) -> list[Ended]:
        """`budget` is how many tokens the batch may have."""
        tickets = self._next_batch(budget)
        self.running = len(tickets)
        replies = self._decode([self._waiting.pop(ticket) for ticket in tickets])
        self.running = 0
        return [(ticket, *reply) for ticket, reply in zip(tickets, replies, strict=True)]

    def _next_batch(self, budget: int) -> list[int]:
        """A row that has ended runs on with the others, so all have one limit, which none of them can then pass."""
        groups = defaultdict(list)
        for ticket, request in self._waiting.items():
            groups[request.max_tokens, self._mixes_lengths or len(request.prompt)].append(ticket)
        group = next(iter(groups.values()))
        sizes = [len(self._waiting[ticket].prompt) + self._waiting[ticket].max_tokens for ticket in group]
        return [group[place] for place in next(iter(padded_batches(sizes, budget)))]

    @torch.inference_mode()
    def _decode(self, requests: list[Request]) -> list[tuple[list[int], list[float]]]:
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
        return sampler.replies
