"""Many sequences in one row of tokens: no padding, no mask, and a prefix that they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from arena_ray.models.kernels import plain_attention, suits_plain_attention

BLOCK_QUERIES = 96
"""Short branches of a trie attend in one call, up to so many tokens at a time."""


def shared_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


@dataclass(frozen=True)
class AttentionRule:
    """How a layer turns queries and keys into attention weights."""

    scale: float | None
    window: int | None
    softcap: float | None
    dropout: float

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
        """Attention over [batch, heads, tokens, width], causal unless `visible` says otherwise."""
        length, scale = key.shape[2], self.scale or query.shape[-1] ** -0.5
        is_plain = not self.dropout and suits_plain_attention(query, key)
        if visible is None and (self.softcap or is_plain or length > (self.window or length)):
            visible = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (self.window or length))
        if visible is not None and self.softcap:
            key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
            logits = query @ key.mT * scale
            logits = (self.softcap * torch.tanh(logits / self.softcap)).masked_fill(~visible, -torch.inf)
            return nn.functional.dropout(logits.softmax(-1), self.dropout) @ value
        if visible is not None and is_plain:
            return plain_attention(query * scale, key, value, visible)
        return scaled_dot_product_attention(
            query, key, value, visible, self.dropout, is_causal=visible is None, scale=scale, enable_gqa=True
        )


class Visibility(Protocol):
    """Says which tokens see which. Every attention layer of the model defers to it."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor: ...


def has_varlen_kernel(value: Tensor) -> bool:
    """Flash attention takes 16 bits, heads of up to 256, and a GPU from Ampere on."""
    fits = value.dtype in (torch.bfloat16, torch.float16) and value.shape[-1] <= 256 and value.shape[-1] % 8 == 0
    return value.is_cuda and fits and torch.cuda.get_device_capability(value.device) >= (8, 0)


class _Block(NamedTuple):
    """The slots that attend in one call, and those that they attend to."""

    queries: Tensor
    keys: Tensor
    visible: Tensor | None
    """[queries, keys]. None for one whole sequence, which is causal and needs no mask."""


class Pack:
    """A trie of sequences, laid out flat. `paths[i]` holds the slots of sequence i's tokens."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        paths: dict[int, list[int]] = {}
        walk: list[int] = []  # the paths that add a slot, end to end
        self._lengths: list[int] = []  # of each path in the walk
        self._added: list[int] = []  # the slots that it adds, which are its last
        previous: Sequence[int] = ()
        path: list[int] = []
        for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
            sequence = sequences[index]
            shared = shared_prefix(previous, sequence)
            path = [*path[:shared], *range(len(tokens), len(tokens) + len(sequence) - shared)]
            paths[index], previous = path, sequence
            if shared < len(sequence):
                tokens += sequence[shared:]
                positions += range(shared, len(sequence))
                walk += path
                self._lengths.append(len(sequence))
                self._added.append(len(sequence) - shared)
        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([positions], device=device)
        self.paths = [torch.tensor(paths[index], device=device) for index in range(len(sequences))]
        self._walk = torch.tensor(walk, device=device)
        self._query_starts, self._key_starts = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
            for counts in (self._added, self._lengths)
        )

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # [slots, heads, width]
        if has_varlen_kernel(value) and not (rule.softcap or rule.dropout):
            return self._attend_at_once(query, key, value, rule)[None]
        if value.is_cpu and value.dtype == torch.bfloat16:
            # On a CPU, torch's attention takes three times as long in bf16 as in fp32.
            with torch.autocast("cpu", enabled=False):
                return self._attend_in_blocks(query.float(), key.float(), value.float(), rule)[None].bfloat16()
        return self._attend_in_blocks(query, key, value, rule)[None]

    def _attend_at_once(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """One call. A path's queries are the slots that it adds, and the kernel lines them up with its last keys."""
        return varlen_attn(  # type: ignore[return-value]
            query.to(value.dtype),  # under autocast, the rotary embedding leaves queries and keys in fp32
            _gather(key.to(value.dtype), self._walk),
            _gather(value, self._walk),
            self._query_starts,
            self._key_starts,
            max(self._added),
            max(self._lengths),
            scale=rule.scale,
            window_size=(rule.window - 1 if rule.window else -1, 0),
            enable_gqa=True,
        )

    @cached_property
    def _blocks(self) -> list[_Block]:
        """In the order of the slots. Those that a block adds are its last queries."""
        groups: list[list[tuple[Tensor, int]]] = []
        for path, added in zip(self._walk.split(self._lengths), self._added, strict=True):
            if not groups or added + sum(count for _, count in groups[-1]) > BLOCK_QUERIES:
                groups.append([])
            groups[-1].append((path, added))
        return list(map(_block, groups))

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor, Tensor]:
        """All blocks' queries, all their keys, and where among those queries each slot first occurs."""
        queries = torch.cat([block.queries for block in self._blocks])
        keys = torch.cat([block.keys for block in self._blocks])
        is_first = queries.cummax(0).values.diff(prepend=queries[:1] - 1) > 0
        return queries, keys, is_first.nonzero()[:, 0]

    def _attend_in_blocks(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        query_slots, key_slots, firsts = self._slots
        queries = _gather(query, query_slots).split([len(block.queries) for block in self._blocks])
        keys, values = (_gather(x, key_slots).split([len(block.keys) for block in self._blocks]) for x in (key, value))
        outputs = []
        for block, *parts in zip(self._blocks, queries, keys, values, strict=True):
            visible = block.visible
            if visible is not None and rule.window:
                distances = self.positions[0, block.queries, None] - self.positions[0, block.keys]
                visible = visible & (distances < rule.window)
            query, key, value = (x.transpose(0, 1)[None] for x in parts)
            outputs.append(rule.attend(query, key, value, visible)[0].transpose(0, 1))
        output = torch.cat(outputs)
        return output.index_select(0, firsts) if len(output) > len(firsts) else output


def _gather(x: Tensor, slots: Tensor) -> Tensor:
    """`slots` holds every slot, and is in order unless it repeats some."""
    return x.index_select(0, slots) if len(slots) > len(x) else x


def _block(paths: Sequence[tuple[Tensor, int]]) -> _Block:
    """Of neighbouring paths, each with the number of slots that it adds.

    A path that adds most of its slots is computed whole, as its mask would cost more than its prefix.
    """
    first, added = paths[0]
    if len(paths) == 1 and 2 * added >= len(first):
        return _Block(first, first, None)
    queries = torch.cat([path[-added:] for path, added in paths])
    keys = torch.cat([first[:-added], queries])
    on_path = torch.cat([torch.isin(keys, path).expand(added, -1) for path, added in paths])
    return _Block(queries, keys, on_path & (keys <= queries[:, None]))


class Padded:
    """Sequences in rows of their own, for a model that cannot be packed. Its slots are those of all rows, end to end.

    The padding follows each sequence, where a causal model does not see it.
    """

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        rows = [torch.tensor(sequence, device=device) for sequence in sequences]
        counts = [torch.arange(len(row), device=device) for row in rows]
        self.tokens, self.positions = (nn.utils.rnn.pad_sequence(x, batch_first=True) for x in (rows, counts))
        self.paths = [number * self.tokens.shape[1] + count for number, count in enumerate(counts)]


def padded_batches(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices of sequences of like length, as many at a time as fit the budget once they are padded."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batches and (len(batches[-1]) + 1) * lengths[index] <= budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    visibility: Visibility,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls for attention. It returns [batch, tokens, heads, width]."""
    scale, window, softcap = (options.get(name) for name in ("scaling", "sliding_window", "softcap"))
    return visibility.attend(
        layer, query, key, value, AttentionRule(scale, window, softcap, options.get("dropout", 0.0))
    ), None
