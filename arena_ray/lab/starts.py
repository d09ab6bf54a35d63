"""`start: auto`: GRPO starts from the base if that ever earns a reward, and else from SFT."""

from statistics import fmean

from arena_ray.config.cell import Cell
from arena_ray.errors import ArenaError
from arena_ray.lab.lab import Lab
from arena_ray.training.grpo import why_no_signal

ENOUGH_GROUPS = 3
"""With fewer groups of unequal rewards, most steps would have no gradient."""


def with_a_start(lab: Lab, cell: Cell) -> Cell:
    """Returns the cell with its start settled. GRPO learns only where some replies to a prompt beat others."""
    if getattr(cell.train, "start", None) != "auto":
        return cell
    groups = lab.rewards_of_the_base(cell)
    if groups is None or not any(groups):
        return cell.starting(from_sft=False)
    mixed = sum(len(set(group)) > 1 for group in groups)
    if mixed >= (ENOUGH_GROUPS if cell.sft_start else 1):
        return cell.starting(from_sft=False)
    if mixed:
        finding = f"on only {mixed} of {len(groups)} prompts did a reply of the base beat another"
    else:
        means = [fmean(group) for group in groups if group]
        finding = f"in {sum(map(len, groups))} replies of the base, {why_no_signal(means)}"
    if cell.sft_start is None:
        raise ArenaError(
            f"{finding}, so GRPO has nothing to learn from. Check the reward, give part marks or easier prompts, or "
            "add replies to the file for SFT to start from. To train all the same, set grpo.start=null"
        )
    lab.choose(f"{finding}, so GRPO starts from SFT on the file's replies")
    return cell.starting(from_sft=True)
