"""One function on a group of Ray Train's workers."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar
from uuid import uuid4

import ray.train
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer

from arena_ray.cluster.bad_nodes import starting
from arena_ray.cluster.capacity import Slot, Workers, fits_one_node
from arena_ray.store.files import Store

COLLECTIVE_TIME = timedelta(hours=6)  # a rank waits in a collective for as long as another's rollout takes
RESIZE_SECONDS = 10

T = TypeVar("T")


class _SharedGpus(Backend):
    """A Ray Train backend whose workers on one node all see each other's GPUs."""

    share_cuda_visible_devices = True  # NCCL needs to see its peers' GPUs


class _OwnProcessGroup(TorchConfig):
    """Ray Train's own group has its store listen on every interface, so the workers make theirs."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def _join_process_group() -> None:
    """The first rank's store listens on its node's address alone, which in a private Ray is the loopback."""
    context = ray.train.get_context()
    listener = None
    address = None
    rank = context.get_world_rank()
    size = context.get_world_size()
    on_gpu = torch.cuda.is_available()
    if rank == 0:
        host = ray.util.get_node_ip_address()
        server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address = server.getsockname()[:2]
        listener = server.detach()
    host, port = broadcast_from_rank_zero(address)
    local_rank = torch.cuda.current_device() if on_gpu else context.get_local_rank()  # DeepSpeed takes it as its GPU
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR=host, MASTER_PORT=str(port))
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(context.get_local_world_size()))
    store = dist.TCPStore(host, port, size, is_master=rank == 0, timeout=COLLECTIVE_TIME, master_listen_fd=listener)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", timeout=COLLECTIVE_TIME, world_size=size, rank=rank, store=store
    )


def run_on_workers(work: Callable[[], T], store: Store, slot: Slot, workers: Workers, nodes: dict[str, str]) -> T:
    """The first rank's result. `nodes` is a label selector. One worker's failure ends them all."""

    def on_worker() -> T:
        with starting(store):
            torch.set_num_threads(slot.threads)
        _join_process_group()
        return work()

    together = isinstance(workers, int) and fits_one_node(slot, workers)  # NVLink is far faster than the network
    scaling = ray.train.ScalingConfig(
        num_workers=workers,
        use_gpu=bool(slot.gpus),
        resources_per_worker=slot.resources(),
        placement_strategy="STRICT_PACK" if together else "PACK",
        label_selector=nodes or None,
        elastic_resize_monitor_interval_s=RESIZE_SECONDS,
    )
    name = f"train-{uuid4().hex[:8]}"
    run = ray.train.RunConfig(name=name, storage_path=f"{store.root}/ray", storage_filesystem=store.fs)
    try:
        return (
            TorchTrainer(on_worker, torch_config=_OwnProcessGroup(), scaling_config=scaling, run_config=run)
            .fit()
            .return_value
        )
    finally:
        store.remove(f"ray/{name}")
