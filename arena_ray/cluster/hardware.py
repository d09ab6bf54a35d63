"""Whether a sweep runs on a cluster or on this machine, and which GPUs it finds there."""

import os
import sys

from arena_ray.errors import ArenaError, cause
from arena_ray.hardware import Hardware, card_named, this_machine

CARD_RESOURCE = "accelerator_type:"
MOST_NODES = 64
"""So many nodes of one kind stand for an autoscaler that has no limit."""


def has_joined_ray() -> bool:
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized()


def has_cluster() -> bool:
    return has_joined_ray() or bool(os.environ.get("RAY_ADDRESS"))


def hardware_at_hand() -> Hardware:
    """A cluster is asked without joining it. An address with a scheme is a job server's, which cannot be asked."""
    here = this_machine()
    if not has_cluster() or "://" in os.environ.get("RAY_ADDRESS", ""):
        return here
    from arena_ray.cluster.ray_internals import nodes_from_outside

    try:
        live, possible = nodes_from_outside()
    except Exception as error:  # some of Ray's have no class of their own
        raise ArenaError(f"cannot reach the cluster that RAY_ADDRESS names: {cause(error)}") from error
    gpus_now = sum(amounts.get("GPU", 0) for amounts in live)
    gpus_at_most = sum(amounts.get("GPU", 0) * min(count, MOST_NODES) for amounts, count in possible)
    resources = {name for amounts in [*live, *(amounts for amounts, _ in possible)] for name in amounts}
    named = [card_named(name.removeprefix(CARD_RESOURCE)) for name in resources if name.startswith(CARD_RESOURCE)]
    smallest = min(filter(None, [here.card, *named]), key=lambda card: card.memory, default=None)
    return Hardware(int(max(gpus_now, gpus_at_most)), smallest, is_cluster=True)
