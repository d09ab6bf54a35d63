"""What each worker asks of the cluster, and whether the cluster can ever give it."""

import json
import math
from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental import internal_kv

from arena_ray.config.schema import Resources
from arena_ray.errors import InputError

MAX_DEFAULT_CPUS = 8


def on_this_node() -> dict[str, Any]:
    """Options for an actor that takes no resources and stays beside its maker."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


@dataclass(frozen=True)
class Slot:
    """The resources of one training worker, engine or analysis task."""

    cpus: float
    gpus: int

    def options(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpus else {})

    def count_in(self, nodes: list[tuple[dict[str, float], float]]) -> float:
        def fit(node: dict[str, float]) -> float:
            return min(node.get("CPU", 0) // self.cpus, node.get("GPU", 0) if self.gpus else math.inf)

        return sum(fit(node) * count for node, count in nodes if fit(node))

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU" + " and 1 GPU" * self.gpus


def declare_in_use(owner: str, slot: Slot, count: int, seconds: float) -> None:
    """Ray Train sizes an elastic job by every slot that its coordinator has not been told is taken."""
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as coordination

    coordinator, first = coordination.get_or_create_autoscaling_coordinator(), coordination.ResourceRequestPriority.HIGH
    coordinator.request_resources.remote(owner, [slot.resources()] * count, seconds, priority=first)


def _live_nodes() -> list[tuple[dict[str, float], float]]:
    return [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


def _possible_nodes() -> list[tuple[dict[str, float], float]]:
    """The node types that an autoscaler may start, each with its most nodes."""
    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [(dict(group.resources), math.inf if group.max_count < 0 else group.max_count) for group in groups]


def _first_autoscaler_runs() -> bool:
    """Ray's first autoscaler does not say what it may start. On a fixed cluster it only mirrors each node's id."""
    status = json.loads(internal_kv._internal_kv_get(ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    return any(not name.startswith("node_") for name in status.get("autoscaler_report", {}).get("active_nodes", {}))


def find_slot(resources: Resources, workers: int) -> tuple[Slot, str | None]:
    """The slot, and a remark on what the sweep waits for or leaves idle. A request that cannot be met is refused."""
    live, possible = _live_nodes(), _possible_nodes()
    largest = max(node.get("CPU", 0) for node, _ in live + possible)
    slot = Slot(resources.cpus or min(MAX_DEFAULT_CPUS, max(1, largest // 2)), int(resources.gpu))
    wanted = f"{workers} x ({slot})"
    if slot.count_in(live) >= workers:
        idle = not resources.gpu and any(node.get("GPU") for node, _ in live)
        return slot, "this cluster's GPUs are idle: --profile gpu or --profile paper would use them" if idle else None
    if slot.count_in(possible) >= workers or (not possible and _first_autoscaler_runs()):
        return slot, f"waiting for the autoscaler to add nodes with room for {wanted}"
    has = {name: sum(node.get(name, 0) for node, _ in live) for name in ("CPU", "GPU")}
    raise InputError(
        f"a trial needs {wanted}, and this cluster has {has['CPU']:g} CPU and {has['GPU']:g} GPU and cannot grow to "
        "that: lower resources.workers or resources.cpus, or choose a smaller profile"
    )
