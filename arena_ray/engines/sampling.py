"""Drawing each request's next token, so that its reply depends on no other request in the batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from arena_ray.engines.engine import Request


def sample(scores: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Draw by the inverse of each row's distribution function, so that a row's draw depends on no other row."""
    greedy = temperatures == 0
    if greedy.all():
        logprobs = scores.log_softmax(-1)
        tokens = logprobs.argmax(-1)
    else:
        logprobs = (scores / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
        mass = logprobs.exp().cumsum(-1)
        tokens = torch.searchsorted(mass, (1 - uniforms[:, None]) * mass[:, -1:])[:, 0].clamp(max=mass.shape[1] - 1)
        tokens[greedy] = logprobs[greedy].argmax(-1)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


class TokenSampler:
    """Draws the next token of each request in a batch, from that request's own seed."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        self.replies: list[tuple[list[int], list[float]]] = [([], []) for _ in requests]
        """The tokens so far, and their log-probabilities."""

    def draw(self, scores: Tensor, live: Sequence[int]) -> Tensor:
        """One more token for each of the `live` requests, from its row of logits."""
        temperatures = torch.tensor([float(self._requests[index].temperature) for index in live])
        uniforms = torch.cat([torch.rand(1, generator=self._generators[index]) for index in live])
        tokens, logprobs = sample(scores, temperatures.to(scores.device), uniforms.to(scores.device))
        for index, token, logprob in zip(live, tokens.tolist(), logprobs.tolist(), strict=True):
            self.replies[index][0].append(token)
            self.replies[index][1].append(logprob)
        return tokens

    def has_ended(self, index: int) -> bool:
        tokens, request = self.replies[index][0], self._requests[index]
        return bool(tokens) and (tokens[-1] in request.stop or len(tokens) == request.max_tokens)
