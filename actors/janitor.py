"""Freeing the slots of drivers and trials that have died.

Ray removes a job's placement groups once, as the job ends. A Train controller that outlives its driver by a moment
can reserve another, which Ray then keeps for good: it blocks every later sweep, and keeps its node from scaling down.
The controller of a trial that was killed leaves its group too, which Ray Train removes only if it has a dashboard.
"""

import time
from threading import Thread

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from arena_ray.cluster import ray_internals

ROUND_SECONDS = 2
ROUNDS_AFTER_THE_END = 30


def remove_orphans() -> None:
    """Removes each group that is not detached, once its maker is dead and was Ray Train's or a dead job's."""
    groups = ray_internals.groups()
    jobs = ray_internals.jobs()
    actors = ray_internals.actors()
    for group in groups:
        if group.detached or group.creator in actors:
            continue
        if (group.job in jobs and jobs[group.job].dead) or ray_internals.is_dead_train_controller(group.creator):
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.id)))


class Janitor:
    """It outlives its driver by a minute. If it dies with the driver's node, the next driver's does its work."""

    def __init__(self, job: str) -> None:
        Thread(target=self._work, args=(job, ray.get_runtime_context().current_actor), daemon=True).start()

    def _work(self, job: str, itself: ray.actor.ActorHandle) -> None:
        rounds_left = ROUNDS_AFTER_THE_END
        try:
            while rounds_left:
                remove_orphans()
                time.sleep(ROUND_SECONDS)
                rounds_left -= ray_internals.jobs()[job].dead
        finally:
            ray.kill(itself)

    def ready(self) -> None:
        """Returns once it works."""


def start_janitor() -> None:
    """One for each job, beside its driver."""
    context = ray.get_runtime_context()
    job = context.get_job_id()
    here = {"ray.io/node-id": context.get_node_id()}
    options = {"name": f"arena-ray-janitor-{job}", "get_if_exists": True, "lifetime": "detached"}
    ray.get(ray.remote(Janitor).options(num_cpus=0, label_selector=here, **options).remote(job).ready.remote())
