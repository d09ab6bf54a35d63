"""The doctor's checks on every node of a cluster, the nodes all at once."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from typing import cast

import ray
import torch

from actors.keeper import Keeper
from actors.sampler_proxy import SamplerProxy
from arena_ray.cluster.capacity import NODE_LABEL, Slot, fewest, find_slot, live_nodes, on_this_node
from arena_ray.cluster.failures import root_error
from arena_ray.cluster.waiting import holders
from arena_ray.cluster.workers import run_on_workers
from arena_ray.doctor.checkup import NETWORK, REINSTALL, Checkup
from arena_ray.doctor.finding import Finding, failed
from arena_ray.errors import InputError
from arena_ray.training.sampler import Sampler

CLUSTER = "cluster"


def _on_node(checkup: Checkup, threads: int | None) -> list[Finding]:
    """`threads` is None on a node that has no slot."""
    findings = list(checkup.of_machine(works=threads is not None))
    if threads:
        torch.set_num_threads(threads)
        with ExitStack() as engines:
            keeper = ray.remote(Keeper).options(**on_this_node()).remote(checkup.store)
            engines.callback(ray.kill, keeper)
            findings += checkup.of_slot(lambda spec: cast(Sampler, SamplerProxy(keeper, spec)))
    return findings


def _check_workers(checkup: Checkup, slot: Slot, count: int, nodes: dict[str, str]) -> list[Finding]:
    findings = []
    for name, check in checkup.of_workers(count).items():
        try:
            findings.append(Finding(name, True, run_on_workers(check, checkup.store, slot, count, nodes).text))
        except Exception as error:
            findings.append(failed(name, root_error(error), NETWORK))
    return findings


def _check_node(checkup: Checkup, slot: Slot, node: str, workers: int) -> list[Finding]:
    """`workers` is how many of a job's workers the node can hold."""
    here = {NODE_LABEL: node}
    options = slot.options() if workers else {"num_cpus": 0}
    task = ray.remote(label_selector=here, max_retries=0, max_calls=1, **options)(_on_node)
    try:
        findings = ray.get(task.remote(checkup, slot.threads if workers else None))
    except Exception as error:
        return [failed("worker", root_error(error), REINSTALL)]
    if workers:
        findings += _check_workers(checkup, slot, workers, here)
    return findings


def check_cluster(checkup: Checkup, say: Callable[[str], None]) -> Iterator[tuple[str, list[Finding]]]:
    """Each node's name with its findings, as it ends. A job that no node can hold is then tried across nodes."""
    resources = checkup.sweep.resources
    try:
        slot, remark = find_slot(resources, fewest(resources.workers))
    except InputError as error:
        yield CLUSTER, [failed("slots", error)]
        slot = Slot(resources.cpus or 1, int(resources.gpu))
        remark = None
    if remark:
        say(remark)
    most = resources.most_workers
    if remark and not slot.count_in([(amounts, 1) for amounts in live_nodes().values()]):
        ray.get(ray.remote(lambda: None).options(**slot.options()).remote())  # this makes the autoscaler add one
    room = {node: min(most, int(slot.count_in([(amounts, 1)]))) for node, amounts in live_nodes().items()}
    names = {node["NodeID"]: f"node {node['NodeManagerHostname']} ({node['NodeID'][:8]})" for node in ray.nodes()}
    if ray.available_resources().get("CPU") != ray.cluster_resources().get("CPU"):
        say(f"a node is checked once it has free slots: {holders()}")
    with ThreadPoolExecutor(len(room)) as threads:
        checks = {threads.submit(_check_node, checkup, slot, node, count): node for node, count in room.items()}
        for done in as_completed(checks):
            yield names[checks[done]], done.result()
    if max(room.values()) < (count := min(most, sum(room.values()))):
        yield CLUSTER, _check_workers(checkup, slot, count, {})
