"""`python -m arena_ray.sweep SWEEP` is `arena-ray sweep SWEEP`, for `ray job submit`."""

import sys

from arena_ray.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
