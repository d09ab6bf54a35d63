"""Policies. Each says what work is wanted next, from the results so far, and so resumes from the store alone."""

from arena_ray.planning.inputs import Inputs
from arena_ray.planning.planner import make_plan
from arena_ray.policies.grid import Grid
from arena_ray.policies.search import Search
from arena_ray.store.files import Store

__all__ = ["Grid", "policy_of"]


def policy_of(inputs: Inputs, store: Store) -> Grid:
    plan = make_plan(inputs, store)
    return Search(inputs, store, plan) if inputs.config.sweep.searches else Grid(store, plan)
