"""Every use of Ray's private API. `pyproject.toml` holds Ray to one minor version, and a test calls each of these."""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray
from ray.core.generated.gcs_pb2 import ActorTableData, PlacementGroupTableData
from ray.experimental import internal_kv
from ray.job_config import JobConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Amounts = dict[str, float]
"""By resource, such as `CPU`."""


@dataclass(frozen=True)
class Group:
    """A placement group that has not been removed."""

    id: bytes
    job: str
    amounts: Amounts
    placed: bool
    detached: bool
    creator: str
    """The actor that made it; for a task or a driver, an id that no actor has."""


@dataclass(frozen=True)
class Actor:
    """One that is alive or restarting."""

    job: str
    amounts: Amounts
    """What it holds outside any placement group."""
    owner: str
    """The worker that made it."""


@dataclass(frozen=True)
class RayJob:
    """A job of the cluster: whether it has ended, and its driver."""

    dead: bool
    driver: str


def groups() -> list[Group]:
    listed = []
    for entry in ray._private.state.state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(entry)
        if group.state != group.REMOVED:
            amounts: Counter[str] = Counter()
            for bundle in group.bundles:
                amounts.update(dict(bundle.unit_resources))
            job = group.creator_job_id.hex()
            creator = group.creator_actor_id.hex()
            placed = group.state == group.CREATED
            listed.append(Group(group.placement_group_id, job, dict(amounts), placed, group.is_detached, creator))
    return listed


def actors() -> dict[str, Actor]:
    by_id = {}
    tables = ray._private.state.state._connect_and_get_accessor()
    for entry in (*tables.get_actor_table(None, "ALIVE"), *tables.get_actor_table(None, "RESTARTING")):
        actor = ActorTableData.FromString(entry)
        amounts = {} if actor.HasField("placement_group_id") else dict(actor.required_resources)
        by_id[actor.actor_id.hex()] = Actor(actor.job_id.hex(), amounts, actor.owner_address.worker_id.hex())
    return by_id


def is_dead_train_controller(actor_id: str) -> bool:
    tables = ray._private.state.state._connect_and_get_accessor()
    entry = tables.get_actor_info(ray.ActorID.from_hex(actor_id))
    if entry is None:
        return False
    actor = ActorTableData.FromString(entry)
    return actor.class_name == "TrainController" and actor.state == actor.DEAD


def jobs() -> dict[str, RayJob]:
    return {
        job["JobID"]: RayJob(job["IsDead"], f"process {job['DriverPid']} on {job['DriverIPAddress']}")
        for job in ray._private.state.jobs()
    }


def possible_nodes() -> list[tuple[Amounts, float]]:
    """The node types that an autoscaler may start, each with its most nodes."""
    return _possible_nodes(ray._private.state.state)


def nodes_from_outside() -> tuple[list[Amounts], list[tuple[Amounts, float]]]:
    """Returns the live nodes and `possible_nodes` of the cluster, whether or not this process has joined it."""
    from ray._private.internal_api import get_state_from_address

    state = ray._private.state.state if ray.is_initialized() else get_state_from_address(os.environ["RAY_ADDRESS"])
    return [node["Resources"] for node in state.node_table() if node["Alive"]], _possible_nodes(state)


def _possible_nodes(state: Any) -> list[tuple[Amounts, float]]:
    config = state.get_cluster_config()
    kinds = config.node_group_configs if config else []
    return [(dict(kind.resources), math.inf if kind.max_count < 0 else kind.max_count) for kind in kinds]


def first_autoscaler_runs() -> bool:
    """Ray's first autoscaler does not say what it may start. On a fixed cluster it only mirrors each node's id."""
    status = json.loads(internal_kv._internal_kv_get(ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    return any(not name.startswith("node_") for name in status.get("autoscaler_report", {}).get("active_nodes", {}))


def declare_in_use(owner: str, bundles: list[Amounts], seconds: float) -> None:
    """Ray Train sizes an elastic job by every slot that its coordinator has not been told is taken."""
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator as coordination

    coordinator = coordination.get_or_create_autoscaling_coordinator()
    first = coordination.ResourceRequestPriority.HIGH
    coordinator.request_resources.remote(owner, bundles, seconds, priority=first)


def wrapped_by_train(error: BaseException) -> BaseException | None:
    """A worker's own exception, from the one that Ray Train carries it in."""
    return getattr(error, "_base_exc", None)


def keep_credentials_out_of_tune() -> None:
    """Tune copies AWS's keys into a runtime environment, which shows in a starting worker's command line."""
    from ray.tune.execution.class_cache import ENV_VARS_TO_PROPAGATE

    ENV_VARS_TO_PROPAGATE.difference_update([name for name in ENV_VARS_TO_PROPAGATE if name.startswith("AWS_")])


def usable_cpus() -> int:
    """The machine's cores, or a container's."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


def make_token() -> None:
    """Write `~/.ray/auth_token` if there is no token yet, as `ray.init()` would."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()


def allow_other_machines(allowed: bool) -> bool:
    """Ray reads this switch from the environment once, when it is imported. Returns what it was."""
    constants = ray._private.ray_constants
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, allowed
    return before


def id_of(actor: ray.actor.ActorHandle) -> str:
    return actor._actor_id.hex()


def node_of(actor: ray.actor.ActorHandle) -> str:
    """Also of an actor that died as it was made, and so cannot be asked."""
    return ray._private.state.actors(id_of(actor))["Address"]["NodeID"]


def free_by_node() -> dict[str, Amounts]:
    return ray._private.state.available_resources_per_node()


def preferring(node: str) -> NodeAffinitySchedulingStrategy:
    """That node if it has room now, and else any."""
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


def job_importing_from(folders: list[str]) -> JobConfig:
    """Its workers look for modules in these folders too."""
    return JobConfig(_py_driver_sys_path=list(folders))


def own_node_resource() -> str:
    """A resource that this node alone has. Several nodes on one machine share the one that is named by address."""
    node = next(x for x in ray.nodes() if x["NodeID"] == ray.get_runtime_context().get_node_id())
    head = "node:__internal_head__"
    return head if head in node["Resources"] else f"node:{node['NodeManagerAddress']}"
