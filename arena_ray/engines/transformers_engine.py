"""The engine that runs wherever torch does. It reads shared prefixes once and drops sequences as they end."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from arena_ray.engines.engine import Engine, EngineSetup, Request, Scored
from arena_ray.engines.memory import SHORTEST_ROW, batch_tokens
from arena_ray.engines.padded_decoding import PaddedDecoder
from arena_ray.engines.sampling import TokenSampler
from arena_ray.hardware import free_bytes
from arena_ray.models.decoder import default_device, hidden_states, is_packed, lay_out, load_decoder, logits, run_layers
from arena_ray.models.kernels import lay_out_for_inference
from arena_ray.models.layout import ModelLayout
from arena_ray.models.packing import AttentionRule, Pack, padded_batches, shared_prefix
from arena_ray.models.source import read_json

CPU_CACHE_TOKENS = 32768
SCORE_TOKENS = 2048
LOGIT_ROWS = 256


class KeyValueCache:
    """A visibility that first records a pack of prompts, and then serves one new token for each live sequence."""

    def __init__(self, prompts: Pack, capacity: int) -> None:
        self.lengths = torch.tensor([len(path) for path in prompts.paths], device=prompts.tokens.device)
        self._prompts, self._capacity = prompts, capacity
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
        visible = (self._distances >= 0) & (self._distances < (rule.window or self._capacity))
        grouped = query.reshape(rows, key.shape[1], -1, width)  # the heads that share a key act as its queries
        return rule.attend(grouped, keys, values, visible).reshape(rows, 1, heads, -1)

    def step(self, model: nn.Module, tokens: Tensor) -> Tensor:
        self._rows = torch.arange(len(tokens), device=tokens.device)
        columns = torch.arange(int(self.lengths.max()) + 1, device=tokens.device)
        self._distances = self.lengths[:, None, None, None] - columns
        hidden = run_layers(model, tokens[:, None], self.lengths[:, None], self)[:, 0]
        self.lengths = self.lengths + 1
        return hidden

    def keep(self, live: list[int]) -> list[int]:
        """Fill the gaps that ended rows leave with the last rows, and return the old row of each new one."""
        movers = [row for row in live if row >= len(live)]
        stays = set(live)
        order = [row if row in stays else movers.pop() for row in range(len(live))]
        for new, old in enumerate(order):
            if new != old:
                length = int(self.lengths[old])
                for tensor in (x for pair in self._layers.values() for x in pair):
                    tensor[new, :, :length] = tensor[old, :, :length]
        self.lengths = self.lengths[order]
        return order


def _batches(sizes: Sequence[int], order: Iterable[int], budget: int) -> Iterator[list[int]]:
    batch: list[int] = []
    longest = 0
    for index in order:
        if batch and (len(batch) + 1) * max(longest, sizes[index]) > budget:
            yield batch
            batch = []
            longest = 0
        batch.append(index)
        longest = max(longest, sizes[index])
    if batch:
        yield batch


class TransformersEngine(Engine):
    def __init__(self, setup: EngineSetup) -> None:
        self.device = default_device()
        self.dtype = getattr(torch, setup.dtype)
        self.model = load_decoder(setup.folder, self.dtype, self.device, **setup.config).requires_grad_(False)
        is_tied = self.model.get_output_embeddings().weight is self.model.get_input_embeddings().weight
        if is_tied and setup.config.get("tie_word_embeddings") is False:
            raise RuntimeError(
                f"{type(self.model).__name__} cannot have a head of its own, which this checkpoint needs"
            )
        lay_out_for_inference(self.model)
        self.max_length = setup.context()
        self._padded = None if is_packed(self.model) else PaddedDecoder(self.model)
        self._layout = ModelLayout.of_config(read_json(Path(setup.folder, "config.json")))
        self._emptied: list[tuple[nn.Parameter, Tensor]] = []
        """While it sleeps: each weight, with a meta tensor that has its shape and strides."""
        self._shortages = 0

    def sleep(self) -> None:
        super().sleep()
        if not self._emptied:
            self._emptied = [(x, torch.empty_like(x, device="meta")) for x in self.model.parameters()]
        for weight, _ in self._emptied:
            weight.data = weight.new_empty(0)
        torch.cuda.empty_cache()

    def _begin_load(self) -> set[str]:
        for weight, form in self._emptied:
            weight.data = torch.empty_like(form, device=self.device)
        self._emptied = []
        self._tensors = self.model.state_dict()
        return {name for name, _ in self.model.named_parameters()}

    def _receive(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        filled = set()
        for name, tensor in tensors:
            if name in self._tensors:  # older checkpoints hold buffers that the model now computes
                self._tensors[name].copy_(tensor)
                filled.add(name)
        return filled

    def _end_load(self) -> None:
        self._tensors = {}

    def _logits(self, hidden: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        return logits(self.model.config, hidden, head.weight, head.bias)

    def _stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, Sequence[int], Sequence[float]]]:
        """If memory runs out, the requests that have not ended start again in batches of half the size."""
        waiting = dict(enumerate(requests))
        decode = self._padded.decode if self._padded else self._decode
        while waiting:
            indices = list(waiting)
            batches = [[indices[place] for place in batch] for batch in self._batches(list(waiting.values()))]
            for batch in batches:
                try:
                    for row, tokens, logprobs in decode([requests[index] for index in batch]):
                        del waiting[batch[row]]
                        yield batch[row], tokens, logprobs
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    self._shortages += 1
                    break

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        on_gpu = self.device.type == "cuda"
        budget = batch_tokens(self._layout, self.dtype.itemsize, free_bytes()) if on_gpu else CPU_CACHE_TOKENS
        budget >>= self._shortages
        if self._padded:
            return self._padded.batches(requests, budget)
        sizes = [len(request.prompt) + request.max_tokens for request in requests]
        rounded = [max(size, SHORTEST_ROW) for size in sizes]
        # A batch's cache is as long as its longest sequence, so those of like size go together.
        order = sorted(range(len(requests)), key=lambda index: (rounded[index].bit_length(), requests[index].prompt))
        return _batches(rounded if on_gpu else sizes, order, budget)

    @torch.inference_mode()
    def _decode(self, requests: list[Request]) -> Iterator[tuple[int, list[int], list[float]]]:
        pack = Pack([request.prompt for request in requests], self.device)
        cache = KeyValueCache(pack, max(len(request.prompt) + request.max_tokens for request in requests))
        hidden = run_layers(self.model, pack.tokens, pack.positions, cache)[0, [int(path[-1]) for path in pack.paths]]
        sampler = TokenSampler(requests)
        live = list(range(len(requests)))
        while True:
            tokens = sampler.draw(self._logits(hidden), live)
            yield from ((index, *sampler.replies[index]) for index in live if sampler.has_ended(index))
            going = [row for row, index in enumerate(live) if not sampler.has_ended(index)]
            if not going:
                return
            rows = cache.keep(going)
            live = [live[row] for row in rows]
            hidden = cache.step(self.model, tokens[rows])

    @torch.inference_mode()
    def _score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int], top_k: int) -> list[Scored]:
        scores = {}
        lengths = list(map(len, sequences))
        for batch in padded_batches(lengths, SCORE_TOKENS) if self._padded else _packs(sequences, SCORE_TOKENS):
            pack = lay_out(self.model, [sequences[index][:-1] for index in batch])
            slots = [path[starts[index] - 1 :] for path, index in zip(pack.paths, batch, strict=True)]
            targets = torch.tensor([token for index in batch for token in sequences[index][starts[index] :]])
            hidden = hidden_states(self.model, pack)[torch.cat(slots)]
            chunks = zip(hidden.split(LOGIT_ROWS), targets.to(self.device).long().split(LOGIT_ROWS), strict=True)
            judged = zip(*(_judge(self._logits(states), tokens, top_k) for states, tokens in chunks), strict=True)
            parts = (torch.cat(part).cpu().split(list(map(len, slots))) for part in judged)
            for index, logprobs, likeliest, top_tokens, top_logprobs in zip(batch, *parts, strict=True):
                top = (top_tokens, top_logprobs) if top_k else None
                scores[index] = Scored(logprobs.tolist(), bool(likeliest.all()), top)
        return [scores[index] for index in range(len(sequences))]


def _judge(scores: Tensor, tokens: Tensor, top_k: int) -> tuple[Tensor, ...]:
    """Each token's log-probability and whether it is the likeliest; and the k likeliest, with theirs."""
    logprobs = scores.log_softmax(-1)
    top = logprobs.topk(min(top_k, logprobs.shape[1]))
    return logprobs.gather(1, tokens[:, None])[:, 0], scores.argmax(-1) == tokens, top.indices, top.values


def _packs(sequences: Sequence[Sequence[int]], budget: int) -> Iterator[list[int]]:
    """In sorted order, in which a prefix that neighbours share is computed and counted once."""
    batch: list[int] = []
    size = 0
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        added = len(sequences[index]) - (shared_prefix(sequences[batch[-1]], sequences[index]) if batch else 0)
        if batch and size + added > budget:
            yield batch
            batch = []
            size = 0
            added = len(sequences[index])
        batch, size = [*batch, index], size + added
    if batch:
        yield batch
