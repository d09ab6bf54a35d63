"""What each worker asks of the cluster, and whether the cluster can ever give it."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ray

from arena_ray.cluster.ray_internals import Amounts, first_autoscaler_runs, free_by_node, possible_nodes
from arena_ray.config.schema import Resources
from arena_ray.errors import InputError

MAX_DEFAULT_CPUS = 8
NODE_LABEL = "ray.io/node-id"

Workers = int | tuple[int, int]
"""So many, or for an elastic job the fewest and the most."""


def fewest(workers: Workers) -> int:
    return workers if isinstance(workers, int) else workers[0]


def on_this_node() -> dict[str, Any]:
    """Options for an actor that takes no resources and stays beside its maker."""
    return {"num_cpus": 0, "label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()}}


@dataclass(frozen=True)
class Slot:
    """The resources of one training worker, engine or analysis task."""

    cpus: float
    gpus: int

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    def options(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def resources(self) -> Amounts:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def times(self, count: int) -> "Slot":
        """Returns the slot of an engine that spans so many of these, on one node."""
        return Slot(count * self.cpus, count * self.gpus)

    def count_in(self, nodes: list[tuple[Amounts, float]]) -> float:
        def fit(node: Amounts) -> float:
            return min(node.get("CPU", 0) // self.cpus, node.get("GPU", 0) // self.gpus if self.gpus else math.inf)

        return sum(fit(node) * count for node, count in nodes if fit(node))

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU" + (f" and {self.gpus} GPU" if self.gpus else "")


def live_nodes() -> dict[str, Amounts]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def most_slots(slot: Slot) -> float:
    """That the cluster has, or can grow to."""
    return max(slot.count_in([(amounts, 1) for amounts in live_nodes().values()]), slot.count_in(possible_nodes()))


def fits_one_node(slot: Slot, count: int) -> bool:
    """Whether a node that is up, or one that the autoscaler may start, has room for so many."""
    nodes = [*live_nodes().values(), *(amounts for amounts, most in possible_nodes() if most)]
    return any(slot.count_in([(amounts, 1)]) >= count for amounts in nodes)


def fullest_node(slot: Slot, homes: Counter[str], avoided: Collection[str]) -> str | None:
    """Where one more engine spoils the fewest whole nodes, which training jobs need. `homes` counts the engines."""
    sizes = {node: slot.count_in([(amounts, 1)]) for node, amounts in live_nodes().items() if node not in avoided}
    free = Counter({node: int(slot.count_in([(amounts, 1)])) for node, amounts in free_by_node().items()})
    with_room = [node for node, size in sizes.items() if homes[node] < size and (homes[node] or free[node])]
    return max(with_room, key=lambda node: (homes[node], -free[node]), default=None)


def find_slot(resources: Resources, workers: int) -> tuple[Slot, str | None]:
    """The slot, and a remark on what the sweep waits for or leaves idle. A request that cannot be met is refused."""
    live = [(amounts, 1.0) for amounts in live_nodes().values()]
    possible = possible_nodes()
    largest = max(node.get("CPU", 0) for node, _ in live + possible)
    slot = Slot(resources.cpus or min(MAX_DEFAULT_CPUS, max(1, largest // 2)), int(resources.gpu))
    if resources.engine_gpus > 1 and not fits_one_node(slot, resources.engine_gpus):
        raise InputError(
            f"resources.engine_gpus is {resources.engine_gpus}, and no node has room for so many x ({slot})"
        )
    wanted = f"{workers} x ({slot})"
    if slot.count_in(live) >= workers:
        idle = not resources.gpu and any(node.get("GPU") for node, _ in live)
        return slot, "this cluster's GPUs are idle: --profile gpu or --profile paper would use them" if idle else None
    if slot.count_in(possible) >= workers or (not possible and first_autoscaler_runs()):
        return slot, f"waiting for the autoscaler to add nodes with room for {wanted}"
    has = {name: sum(node.get(name, 0) for node, _ in live) for name in ("CPU", "GPU")}
    raise InputError(
        f"a trial needs {wanted}, and this cluster has {has['CPU']:g} CPU and {has['GPU']:g} GPU and cannot grow to "
        "that: lower resources.workers or resources.cpus, or choose a smaller profile"
    )
