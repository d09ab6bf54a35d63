"""Finding the cause inside the exceptions that Ray wraps around it."""

from ray.exceptions import RayTaskError

from arena_ray.errors import cause


def root_cause(error: BaseException) -> str:
    while True:
        if isinstance(error, RayTaskError):
            error = error.cause
        elif failures := getattr(error, "worker_failures", None):
            # The other ranks only report that their peer is gone.
            error = min(failures.values(), key=lambda failure: "Connection" in str(failure))
        elif isinstance(inner := getattr(error, "_base_exc", None), BaseException):
            error = inner
        else:
            return cause(error)
