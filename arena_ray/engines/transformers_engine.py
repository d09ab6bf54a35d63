"""The engine that runs wherever torch does."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from arena_ray.engines.engine import Ended, Engine, EngineSetup, Request, Scored
from arena_ray.engines.memory import batch_tokens
from arena_ray.engines.packed_decoding import PackedDecoder
from arena_ray.engines.padded_decoding import PaddedDecoder
from arena_ray.hardware import free_bytes
from arena_ray.models.decoder import default_device, head_logits, hidden_states, is_packed, lay_out, load_decoder
from arena_ray.models.kernels import block_weights, lay_out_for_inference, use_fast_linear
from arena_ray.models.layout import ModelLayout
from arena_ray.models.packing import padded_batches, shared_prefix
from arena_ray.models.pinning import free_host_bytes
from arena_ray.models.source import read_json

CPU_CACHE_TOKENS = 32768
SCORE_TOKENS = 2048
LOGIT_ROWS = 256
MOST_BLOCKED_SHARE = 1 / 4
"""Of the host's free memory. A larger model gets no second, blocked copy of its weights."""


class TransformersEngine(Engine):
    """Runs transformers' own layers, with our cache and our sampling."""

    def __init__(self, setup: EngineSetup) -> None:
        super().__init__()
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
        self._decoder = PackedDecoder(self.model) if is_packed(self.model) else PaddedDecoder(self.model)
        self._layout = ModelLayout.of_config(read_json(Path(setup.folder, "config.json")))
        self._emptied: list[tuple[nn.Parameter, Tensor]] = []
        """While it sleeps: each weight, with a meta tensor that has its shape and strides."""
        self._shortages = 0
        self._budget = 0
        self._will_block = False
        """Whether the weights are to be blocked before they first decode. Scoring alone would not repay that."""

    def use_own_weights(self, names: Iterable[str], version: str) -> None:
        """A new engine holds the weights of its setup's folder, and so can serve them without a load.

        `names` are the tensors in that folder. transformers has made up any others, and then the engine refuses.
        """
        self._missing = self._begin_load().difference(names)
        self.end_load(version)

    def sleep(self) -> None:
        super().sleep()
        use_fast_linear(self.model)
        if not self._emptied:
            self._emptied = [(x, torch.empty_like(x, device="meta")) for x in self.model.parameters()]
        for weight, _ in self._emptied:
            weight.data = weight.new_empty(0)
        torch.cuda.empty_cache()

    def _begin_load(self) -> set[str]:
        use_fast_linear(self.model)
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
        size = self._layout.parameters * self.dtype.itemsize
        self._will_block = size <= MOST_BLOCKED_SHARE * free_host_bytes()

    def _submit(self, ticket: int, request: Request) -> None:
        self._decoder.add(ticket, request)

    def _cancel(self, tickets: Sequence[int]) -> None:
        self._decoder = type(self._decoder)(self.model)

    def _step(self) -> list[Ended]:
        """If memory runs out, the replies that have not ended start again, half as many at a time."""
        if self._will_block:
            block_weights(self.model)
            self._will_block = False
        if not self._decoder.running:
            self._budget = self._cache_tokens() >> self._shortages
        try:
            return self._decoder.step(self._budget)
        except torch.OutOfMemoryError:
            if self._decoder.running <= 1:
                raise
        self._shortages += 1
        self._cancel(list(self._open))
        for ticket, request in self._open.items():
            self._submit(ticket, self._fit(request))
        return []

    def _cache_tokens(self) -> int:
        if self.device.type == "cuda":
            return batch_tokens(self._layout, self.dtype.itemsize, free_bytes())
        return CPU_CACHE_TOKENS

    @torch.inference_mode()
    def _score(self, sequences: Sequence[Sequence[int]], starts: Sequence[int], top_k: int) -> list[Scored]:
        scores = {}
        lengths = list(map(len, sequences))
        batches = _packs(sequences, SCORE_TOKENS) if is_packed(self.model) else padded_batches(lengths, SCORE_TOKENS)
        for batch in batches:
            pack = lay_out(self.model, [sequences[index][:-1] for index in batch])
            slots = [path[starts[index] - 1 :] for path, index in zip(pack.paths, batch, strict=True)]
            targets = torch.tensor([token for index in batch for token in sequences[index][starts[index] :]])
            hidden = hidden_states(self.model, pack)[torch.cat(slots)]
            chunks = zip(hidden.split(LOGIT_ROWS), targets.to(self.device).long().split(LOGIT_ROWS), strict=True)
            judged = zip(
                *(_judge(head_logits(self.model, states), tokens, top_k) for states, tokens in chunks), strict=True
            )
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
