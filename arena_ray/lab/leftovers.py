"""Deleting what pilots leave behind. A pilot's checkpoint and optimiser's state can be four times the model's size."""

from collections.abc import Collection

from arena_ray.store.files import Store
from arena_ray.store.usage import Claim, stored_plan
from arena_ray.training.run import Run


def folders_of(pilot: Run) -> set[str]:
    """Returns the folders in the store that a pilot writes."""
    shared_state = {f"resume/{pilot.shared_key}"} if pilot.shared_key else set()
    return {pilot.checkpoint_name(), *shared_state}


def delete_unclaimed(store: Store, sweep: str, folders: Collection[str]) -> None:
    """Deletes the folders, other than those that another sweep uses or that this one's stored trials do."""
    present = [folder for folder in folders if store.names(folder)]
    if not present:
        return
    claims = [Claim.read(store, name) for name in store.folders("sweeps") if name != sweep]
    arenas = (stored_plan(store, sweep) or {}).get("arenas", ())
    of_trials = {x.get("stored") for arena in arenas for trial in arena["trials"] for x in trial["checkpoints"]}
    for folder in present:
        if folder not in of_trials and not any(claim.names(f"{folder}/") for claim in claims):
            store.remove(folder)
