"""Many sequences in one row of tokens: no padding, no mask, and a prefix that they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention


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
        length = key.shape[2]
        if visible is None and (self.softcap or length > (self.window or length)):
            visible = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (self.window or length))
        if visible is not None and self.softcap:
            key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
            logits = query @ key.mT * (self.scale or query.shape[-1] ** -0.5)
            logits = (self.softcap * torch.tanh(logits / self.softcap)).masked_fill(~visible, -torch.inf)
            return nn.functional.dropout(logits.softmax(-1), self.dropout) @ value
        return scaled_dot_product_attention(
            query, key, value, visible, self.dropout, is_causal=visible is None, scale=self.scale, enable_gqa=True
        )


class Visibility(Protocol):
    """Says which tokens see which. Every attention layer of the model defers to it."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor: ...


def has_varlen_kernel(value: Tensor) -> bool:
    """Flash attention takes 16 bits, heads of up to 256, and a GPU from Ampere on."""
    fits = value.dtype in (torch.bfloat16, torch.float16) and value.shape[-1] <= 256 and value.shape[-1] % 8 == 0
    return value.is_cuda and fits and torch.cuda.get_device_capability(value.device) >= (8, 0)


class Pack:
    """A trie of sequences, laid out flat. `paths[i]` holds the slots of sequence i's tokens."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        paths: dict[int, list[int]] = {}
        walk: list[int] = []  # the paths that add a slot, end to end
        firsts: list[int] = []  # where in the walk each slot first occurs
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
                firsts += range(len(walk) + shared, len(walk) + len(sequence))
                walk += path
                self._lengths.append(len(sequence))
                self._added.append(len(sequence) - shared)
        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([positions], device=device)
        self.paths = [torch.tensor(paths[index], device=device) for index in range(len(sequences))]
        self._walk, self._firsts = torch.tensor(walk, device=device), torch.tensor(firsts, device=device)
        self._query_starts, self._key_starts = (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
            for counts in (self._added, self._lengths)
        )

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        at_once = has_varlen_kernel(value) and not (rule.softcap or rule.dropout)
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))  # [slots, heads, width]
        return (self._attend_at_once if at_once else self._attend_in_turn)(query, key, value, rule)[None]

    def _along_walk(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._walk) if len(self._walk) > len(x) else x

    def _attend_at_once(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """One call. A path's queries are the slots that it adds, and the kernel lines them up with its last keys."""
        return varlen_attn(  # type: ignore[return-value]
            query.to(value.dtype),  # under autocast, the rotary embedding leaves queries and keys in fp32
            self._along_walk(key.to(value.dtype)),
            self._along_walk(value),
            self._query_starts,
            self._key_starts,
            max(self._added),
            max(self._lengths),
            scale=rule.scale,
            window_size=(rule.window - 1 if rule.window else -1, 0),
            enable_gqa=True,
        )

    def _attend_in_turn(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """A call for each path, which on a CPU costs nothing more."""
        paths = zip(*(self._along_walk(x).split(self._lengths) for x in (query, key, value)), strict=True)
        outputs = [rule.attend(*(x.transpose(0, 1)[None] for x in path)) for path in paths]
        output = torch.cat([x[0].transpose(0, 1) for x in outputs])
        return output.index_select(0, self._firsts) if len(output) > len(query) else output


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
