"""Files named by their content, written atomically, in a folder or an object store."""

from arena_ray.store.files import Store, local_cache
from arena_ray.store.keys import key_of, seed_of

__all__ = ["Store", "key_of", "local_cache", "seed_of"]
