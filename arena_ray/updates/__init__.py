"""What training did to each weight, in its natural form, and the ways of rewinding it."""

from arena_ray.updates.dense import Dense
from arena_ray.updates.low_rank import LowRank
from arena_ray.updates.per_expert import PerExpert
from arena_ray.updates.rescaled import Rescaled
from arena_ray.updates.rotation import Rotation
from arena_ray.updates.scaling import Scaling
from arena_ray.updates.update import Update, Updates

__all__ = ["Dense", "LowRank", "PerExpert", "Rescaled", "Rotation", "Scaling", "Update", "Updates"]
