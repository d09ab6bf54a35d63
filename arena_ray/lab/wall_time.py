"""How long a priced sweep takes on the GPUs at hand, and what those cost meanwhile."""

from dataclasses import dataclass

from arena_ray.lab.pricing import Pricing
from arena_ray.work.cost import Rates
from arena_ray.work.graph import with_needs
from arena_ray.work.train import Training
from arena_ray.work.validate import Validation


@dataclass(frozen=True)
class WallTime:
    """Training and scoring are counted one after the other, though on a cluster they overlap."""

    gpus: int
    """The most that the sweep can use at once. It is 0 on a CPU."""
    training_seconds: float
    """This includes pilots, rollouts and the anchor's text."""
    scoring_seconds: float
    seconds: float
    price: float | None
    money: float | None
    """What all those GPUs cost for all that time."""


def wall_time(lab: Pricing, rates: Rates) -> WallTime:
    config = lab.inputs.config
    resources = config.sweep.resources
    pieces = [lab.asked[name][0] for name in lab.lacking]
    for_training = with_needs(piece for piece in pieces if isinstance(piece, Training | Validation))
    training = lab.lacking & {piece.name for piece in for_training}
    runs = sum(isinstance(piece, Training) for piece in pieces) * lab.scale
    trainers = engines = 1
    if resources.gpu:
        at_hand = config.hardware.gpus or resources.most_workers
        trainers = max(1, min(at_hand, int(min(runs, resources.trials)) * resources.most_workers))
        engines = min(at_hand, resources.engines)
    training_seconds = rates.seconds(lab.cost(training, lab.scale)) / trainers
    scoring_seconds = rates.seconds(lab.cost(lab.lacking - training, lab.scale)) / engines
    seconds = training_seconds + scoring_seconds
    gpus = max(trainers, engines) if resources.gpu else 0
    money = resources.price * gpus * seconds / 3600 if resources.price and gpus else None
    return WallTime(gpus, training_seconds, scoring_seconds, seconds, resources.price, money)
