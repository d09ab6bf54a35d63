"""Tokens that a checkpoint added to its base. Their rows have no base value, so every alpha keeps them whole."""

from collections.abc import Collection

import torch

from arena_ray.errors import InputError
from arena_ray.methods import Method
from arena_ray.models.source import Source, read_json
from arena_ray.models.weights import Weights
from arena_ray.updates import Dense, Updates


def token_count(source: Source) -> int | None:
    """One more than the largest id of its tokenizer; None if it has no `tokenizer.json`."""
    if not (path := source.folder(weights=False) / "tokenizer.json").exists():
        return None
    described = read_json(path)
    added = [token["id"] + 1 for token in described.get("added_tokens") or ()]
    if (config := path.with_name("tokenizer_config.json")).exists():
        added += [int(number) + 1 for number in read_json(config).get("added_tokens_decoder") or ()]
    return max([len(described["model"]["vocab"]), *added])


def with_new_tokens(base: Weights, base_source: Source, source: Source, method: Method) -> Weights:
    """The base with the checkpoint's vocabulary. A new token has a row past the base's, or one that it left unused."""
    if base.embedding not in base:
        return base
    names, rows = (base.embedding, base.head), base.shapes[base.embedding][0]
    stored = method.stored_vocabulary(source, base)
    tokens = token_count(source)
    size = len(next(iter(stored.values()))) if stored else rows
    if tokens and tokens > size and tokens > (token_count(base_source) or 0):
        raise InputError(
            f"the tokenizer of {source.location} has {tokens} tokens, and its embedding only {size} rows: "
            "save it again with save_embedding_layers=True"
        )
    in_unused_rows = range((token_count(base_source) or rows) if tokens else rows, min(tokens or rows, rows))
    new = torch.tensor([*in_unused_rows, *range(rows, size)], dtype=torch.long)
    if size == rows and not len(new):
        return base
    if any(tuple(x.shape) != (size, base.shapes[name][1]) for name, x in stored.items()) or (
        size > rows and len(stored) < 2
    ):
        raise InputError(
            f"the base does not fit: {source.location} has {size} tokens where it has {rows}, and does not hold "
            "both an embedding and a head of that size and of its width; "
            "save it again with save_embedding_layers=True, or merged"
        )
    if size != rows and base.layout.embeds_tokens_per_layer:
        raise InputError(
            f"{source.location} resized the vocabulary of a model with per-layer embeddings, which cannot be rewound: "
            "give the resized, untrained model as --base"
        )
    # First as training began, to read the update against, and then as it ended.
    before = base.with_tokens(size, {name: (new, stored[name][new]) for name in stored})
    updates = method.read_checkpoint(source, before, [base.layout.embedding, base.layout.head])
    tuned = {x: updates[x].apply(before[x].float()) if x in updates else before[x] for x in names}
    if size == rows and all(tuned[name][new].float().equal(base[name][new].float()) for name in names):
        return base  # such as a pad token that took an unused row as it was
    resized = base.with_tokens(size, {name: (new, tuned[name][new]) for name in names})
    resized.before_training = before
    return resized


def read_updates(method: Method, source: Source, base: Weights, modules: Collection[str] | None) -> Updates:
    if (before := base.before_training) is None:
        return method.read_checkpoint(source, base, modules)
    updates = method.read_checkpoint(source, before, modules)
    if modules is None:
        for name in (base.embedding, base.head):
            tuned = updates[name].apply(before[name].float()) if name in updates else before[name]
            updates[name] = Dense.ending_at(tuned)
    return updates
