"""Generation for a model that can be packed. Requests join while others run, and a reply leaves as it ends."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from arena_ray.engines.engine import Ended, Request
from arena_ray.engines.memory import SHORTEST_ROW
from arena_ray.engines.sampling import TokenSampler
from arena_ray.models.decoder import head_logits, run_layers
from arena_ray.models.packing import AttentionRule, Pack

LEAST_GROWTH = 1 / 2
"""Each cohort attends by itself, so requests wait until they add this share to the replies that are running."""


class KeyValueCache:
    """A visibility that first records a pack of prompts, and then serves one new token for each live sequence."""

    def __init__(self, prompts: Pack, capacity: int) -> None:
        self.lengths = torch.tensor([len(path) for path in prompts.paths], device=prompts.tokens.device)
        self._prompts, self._capacity = prompts, capacity
        self.held_rows = len(prompts.paths)
        self._slots = nn.utils.rnn.pad_sequence(prompts.paths, batch_first=True)
        self._layers: dict[nn.Module, list[Tensor]] = {}  # keys and values, each [rows, heads, capacity, width]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        if layer not in self._layers:
            room = (0, 0, 0, self._capacity - self._slots.shape[1])
            self._layers[layer] = [nn.functional.pad(x[0][:, self._slots].transpose(0, 1), room) for x in (key, value)]
            return self._prompts.attend(layer, query, key, value, rule)
        rows, heads, _, width = query.shape
        keys, values = (x[:rows, :, : self._distances.shape[-1]] for x in self._layers[layer])
        keys[self._rows, :, self.lengths], values[self._rows, :, self.lengths] = key[:, :, 0], value[:, :, 0]
        visible = self._earlier & (self._distances < rule.window) if rule.window else self._earlier
        grouped = query.reshape(rows, key.shape[1], -1, width)  # the heads that share a key act as its queries
        return rule.attend(grouped, keys, values, visible).reshape(rows, 1, heads, -1)

    def begin_step(self) -> None:
        device = self.lengths.device
        self._rows = torch.arange(len(self.lengths), device=device)
        self._distances = self.lengths[:, None, None, None] - torch.arange(int(self.lengths.max()) + 1, device=device)
        self._earlier = self._distances >= 0

    def end_step(self) -> None:
        self.lengths = self.lengths + 1

    def keep(self, live: list[int]) -> list[int]:
        """Fill the gaps that ended rows leave with the last rows, and return the old row of each new one."""
        movers = [row for row in live if row >= len(live)]
        stays = set(live)
        order = [row if row in stays else movers.pop() for row in range(len(live))]
        self.lengths = self.lengths[order]
        if moves := [(new, old) for new, old in enumerate(order) if new != old]:
            gaps, sources = torch.tensor(moves, device=self.lengths.device).T
            length = int(self.lengths[gaps].max())
            for tensor in (x[:, :, :length] for pair in self._layers.values() for x in pair):
                tensor.index_copy_(0, gaps, tensor.index_select(0, sources))
        if 2 * len(order) <= self.held_rows:  # gives their memory back, so that other requests can start
            self.held_rows = len(order)
            for layer, pair in self._layers.items():
                self._layers[layer] = [tensor[: len(order)].clone() for tensor in pair]
        return order


class _Cohort:
    """Requests whose prompts were read together, and which share a cache."""

    def __init__(self, model: Any, requests: Mapping[int, Request]) -> None:
        self._tickets = list(requests)
        self._sampler = TokenSampler(list(requests.values()))
        self.live = list(range(len(requests)))
        self.capacity = max(map(_size, requests.values()))
        pack = Pack([request.prompt for request in requests.values()], model.device)
        self.cache = KeyValueCache(pack, self.capacity)
        last_slots = [int(path[-1]) for path in pack.paths]
        self.hidden = run_layers(model, pack.tokens, pack.positions, self.cache)[0, last_slots]

    def draw(self, scores: Tensor) -> list[Ended]:
        """Takes one more token for each live reply, and lets go of the replies that this ends."""
        sampler = self._sampler
        tokens = sampler.draw(scores, self.live)
        ended = [index for index in self.live if sampler.has_ended(index)]
        rows = self.cache.keep([row for row, index in enumerate(self.live) if not sampler.has_ended(index)])
        self.live = [self.live[row] for row in rows]
        self.tokens = tokens[rows]
        return [(self._tickets[index], *sampler.replies[index]) for index in ended]


class _SideBySide:
    """A visibility for the rows of several caches, one after another. All else in a layer is computed at once."""

    def __init__(self, caches: Sequence[KeyValueCache]) -> None:
        self._caches = caches
        self._sizes = [len(cache.lengths) for cache in caches]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        parts = zip(self._caches, *(x.split(self._sizes) for x in (query, key, value)), strict=True)
        return torch.cat([cache.attend(layer, queries, keys, values, rule) for cache, queries, keys, values in parts])


class PackedDecoder:
    """Reads shared prefixes once, and advances all running replies in one pass."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._least_size = SHORTEST_ROW if model.device.type == "cuda" else 1
        self._waiting: dict[int, Request] = {}
        self._cohorts: list[_Cohort] = []
        self._may_admit = False
        """Whether a request has come or gone since the last look at those that wait."""
        self.running = 0

    def add(self, ticket: int, request: Request) -> None:
        self._waiting[ticket] = request
        self._may_admit = True

    @torch.inference_mode()
    def step(self, budget: int) -> list[Ended]:
        """`budget` is how many tokens the caches may hold between them."""
        if self._cohorts:
            self._advance()
        if self._may_admit:
            self._admit(budget)
        hidden = torch.cat([cohort.hidden for cohort in self._cohorts])
        scores = head_logits(self._model, hidden).split([len(cohort.live) for cohort in self._cohorts])
        ended = [reply for cohort, own in zip(self._cohorts, scores, strict=True) for reply in cohort.draw(own)]
        self._cohorts = [cohort for cohort in self._cohorts if cohort.live]
        self._may_admit = bool(ended)
        self.running -= len(ended)
        return ended

    def _advance(self) -> None:
        caches = [cohort.cache for cohort in self._cohorts]
        tokens = torch.cat([cohort.tokens for cohort in self._cohorts])
        positions = torch.cat([cache.lengths for cache in caches])
        for cache in caches:
            cache.begin_step()
        hidden = run_layers(self._model, tokens[:, None], positions[:, None], _SideBySide(caches))[:, 0]
        for cohort, own in zip(self._cohorts, hidden.split([len(x.live) for x in self._cohorts]), strict=True):
            cohort.cache.end_step()
            cohort.hidden = own

    def _admit(self, budget: int) -> None:
        held = sum(cohort.cache.held_rows * max(cohort.capacity, self._least_size) for cohort in self._cohorts)
        tickets = self._next_cohort(budget - held)
        if tickets and len(tickets) >= LEAST_GROWTH * self.running:
            self.running += len(tickets)
            self._cohorts.append(_Cohort(self._model, {ticket: self._waiting.pop(ticket) for ticket in tickets}))

    def _next_cohort(self, room: int) -> list[int]:
        """A cohort's cache is as long as its longest sequence, so those of like size go together."""

        def order(ticket: int) -> tuple[int, tuple[int, ...]]:
            request = self._waiting[ticket]
            return max(_size(request), SHORTEST_ROW).bit_length(), request.prompt

        tickets: list[int] = []
        longest = self._least_size
        for ticket in sorted(self._waiting, key=order):
            longest = max(longest, _size(self._waiting[ticket]))
            if (tickets or self.running) and (len(tickets) + 1) * longest > room:
                break
            tickets.append(ticket)
        return tickets


def _size(request: Request) -> int:
    return len(request.prompt) + request.max_tokens
