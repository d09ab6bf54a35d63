"""Which rows a step takes, and how they are split among ranks and micro-batches."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from arena_ray.models.packing import padded_batches, shared_prefix
from arena_ray.store.keys import seed_of


def rows_of_step(step: int, rows: int, batch_size: int, seed: int) -> list[int]:
    """A function of the step alone, so a resumed run has no position to restore. Partial batches are dropped."""
    batch_size = min(batch_size, rows)  # a teacher can have written fewer lessons
    epoch, batch = divmod(step - 1, rows // batch_size)
    order = np.random.default_rng(seed_of("order", seed, epoch)).permutation(rows)
    return order[batch * batch_size : (batch + 1) * batch_size].tolist()


def micro_batches(
    sequences: Sequence[tuple[int, ...]], budget: int, ranks: int, packed: bool = True
) -> list[list[list[int]]]:
    """The indices in each micro-batch of each rank. All ranks get as many micro-batches, some of them empty.

    A sequence that is longer than the budget has a micro-batch of its own.
    """
    by_size = _packed(sequences, budget, ranks) if packed else _padded(list(map(len, sequences)), budget, ranks)
    by_size += [[] for _ in range(-len(by_size) % ranks)]
    rounds = [by_size[start : start + ranks] for start in range(0, len(by_size), ranks)]
    return [
        [group[rank if number % 2 == 0 else -1 - rank] for number, group in enumerate(rounds)] for rank in range(ranks)
    ]


def _packed(sequences: Sequence[tuple[int, ...]], budget: int, ranks: int) -> list[list[int]]:
    """The largest first. Neighbours in sorted order stay together, as a prefix that they share counts once."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = {b: shared_prefix(sequences[a], sequences[b]) for a, b in pairwise(order)}
    total = sum(len(sequences[index]) - shared.get(index, 0) for index in order)
    share = total / (ranks * max(1, math.ceil(total / (ranks * budget))))
    batches: list[list[int]] = []
    sizes: list[int] = []
    for index in order:
        added = len(sequences[index]) - shared.get(index, 0)
        if batches and sizes[-1] < share and sizes[-1] + added <= budget:
            batches[-1].append(index)
            sizes[-1] += added
        else:
            batches.append([index])
            sizes.append(len(sequences[index]))
    return [batches[i] for i in sorted(range(len(batches)), key=sizes.__getitem__, reverse=True)]


def _padded(lengths: Sequence[int], budget: int, ranks: int) -> list[list[int]]:
    """The largest first, and small enough that every rank has work."""
    batches = padded_batches(lengths, min(budget, math.ceil(len(lengths) / ranks) * max(lengths, default=0)))
    return sorted(batches, key=lambda batch: len(batch) * lengths[batch[-1]], reverse=True)
