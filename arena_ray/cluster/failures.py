"""Finding the cause inside the exceptions that Ray wraps around it."""

from ray.exceptions import RayTaskError

from arena_ray.cluster.ray_internals import wrapped_by_train
from arena_ray.errors import cause


def root_error(error: BaseException) -> BaseException:
    if isinstance(error, RayTaskError):
        return root_error(error.cause)
    if failures := getattr(error, "worker_failures", None):
        # The other ranks only report that their peer is gone.
        return min(map(root_error, failures.values()), key=lambda failure: "Connection" in str(failure))
    if inner := wrapped_by_train(error) or getattr(error, "health_check_failure", None):
        return root_error(inner)
    return error


def root_cause(error: BaseException) -> str:
    return cause(root_error(error))
