"""Policies. Each says what work is wanted next, from the results so far, and so resumes from the store alone."""

from arena_ray.planning.inputs import Inputs
from arena_ray.policies.automatic import Automatic
from arena_ray.policies.budget import Budget
from arena_ray.policies.search import Search
from arena_ray.store.files import Store
from arena_ray.work.cost import Rates

__all__ = ["Automatic", "policy_of"]


def policy_of(inputs: Inputs, store: Store, rates: Rates, started: float | None = None) -> Automatic:
    """`started` is when the budget began to run."""
    budget = Budget(inputs, store, rates, started)
    return (
        Search(inputs, store, budget)
        if inputs.config.sweep.searches
        else Automatic(inputs, store, budget, inputs.candidates)
    )
