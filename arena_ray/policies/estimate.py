"""What a sweep would cost: the sum over its graph, with each piece weighted by the chance that it is wanted."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from arena_ray.config.grid import Candidate
from arena_ray.models.chat import Renderer
from arena_ray.planning.checks import checked_candidates
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import H100_BYTES, Load, card_bytes
from arena_ray.planning.inputs import Inputs, read_inputs
from arena_ray.planning.outline import Totals, TrialCost, outlined, remarks
from arena_ray.planning.plan import Arena, Point, Trial
from arena_ray.planning.preflight import Preflight
from arena_ray.planning.reading import Reading, choices_from_data, readings
from arena_ray.planning.resolution import Resolution, resolutions
from arena_ray.policies.automatic import Automatic
from arena_ray.policies.budget import Budget
from arena_ray.policies.grid import FINALISTS, SURVIVAL, Grid
from arena_ray.store.files import Store
from arena_ray.tasks.hub import UnreachableError
from arena_ray.work.cost import CHARACTERS_A_TOKEN, REPLY_SHARE, Cost, Rates
from arena_ray.work.graph import Graph, with_needs
from arena_ray.work.train import Training
from arena_ray.work.work import Work

MOST_PRICED_POINTS = 500


@dataclass(frozen=True)
class Estimate:
    sweep: str
    profile: str
    storage: str
    trials: list[TrialCost]
    totals: Totals
    """With the bases' work, and with what trials share counted once."""
    data: list[Reading]
    resolution: list[Resolution]
    choices: list[str]
    warnings: list[str]
    assumptions: list[str]


def estimate(finder: Finder, store: Store) -> Estimate:
    """It fetches no weights, and goes on without data that is out of reach. It refuses what the sweep would."""
    sweep, candidates = finder.sweep, checked_candidates(finder)
    rates = Rates.load(store, sweep, candidates[0].train.dtype if candidates else "float32")
    trials, assumptions = list(outlined(finder, candidates)), list(_assumptions(finder, rates))
    warnings, totals = list(remarks(finder, candidates, trials)), Totals(points=sum(x.points for x in trials))
    data, resolution, choices = list[Reading](), list[Resolution](), list[str]()
    if any(candidate.is_automatic for candidate in candidates):
        assumptions.append("the pilot runs to come keep the first rate, and their held-out loss never stops falling")
    try:
        inputs = read_inputs(finder, candidates, store, downloads=False)
    except UnreachableError as error:
        warnings.append(f"tokens, hours and what is stored are unknown, as {error}")
    else:
        places = _priced_places(trials)
        prices = _Prices(finder, inputs, store, rates, [candidates[place] for place in places])
        scale = (sweep.trials or len(trials)) / len(places) if places else 1
        if len(places) < len(trials):
            assumptions.append(f"the totals follow from a random {len(places)} of the {len(trials):,} trials")
        trials = [*prices.trials(), *(trial for place, trial in enumerate(trials) if place not in places)]
        totals, warnings = prices.in_all(scale), [*prices.warnings, *warnings]
        data, resolution = list(readings(prices.inputs, prices.renderer)), resolutions(finder, inputs.benchmarks)
        choices = [*choices_from_data(finder, inputs), *prices.choices]
    warnings = list(dict.fromkeys(warnings))
    return Estimate(
        sweep.name, finder.config.profile, store.uri, trials, totals, data, resolution, choices, warnings, assumptions
    )


def _priced_places(trials: Sequence[TrialCost]) -> list[int]:
    """All, unless the graph would take long to build."""
    most = max(1, int(MOST_PRICED_POINTS // max((trial.points for trial in trials), default=1)))
    return sorted(random.Random(0).sample(range(len(trials)), min(most, len(trials))))


class _Prices:
    def __init__(self, finder: Finder, inputs: Inputs, store: Store, rates: Rates, priced: list[Candidate]) -> None:
        policy = Automatic(inputs, store, Budget(inputs, store, rates), priced)
        self._finder, self.inputs, self._rates, self.choices = finder, policy.inputs, rates, policy.choices
        self._plan = plan = policy.expected
        self._work = [*plan.work, *(piece for arena in plan.arenas for pilot in arena.pilots for piece in pilot.work)]
        self._lacking = (graph := Graph(store, self._work)).pending
        self._chances = dict[str, float]()
        for chance, piece in Grid(store, plan).chances():
            for one in (piece, *(piece.needs if piece.runs_on == "graders" else ())):
                self._chances[one.name] = max(chance, self._chances.get(one.name, 0))
        said, chats = list[str](), [base.chat for base in inputs.bases.values()]
        self._preflight, self.renderer = Preflight(self.inputs, store, said.append, is_dry=True), None
        if all(chat.tokenizer.has_tokenizer() for chat in chats):
            self._preflight.prepare(plan, graph)
            self.renderer = Renderer(chats[0]) if chats else None
        self.warnings = [text.removeprefix("warning: ") for text in said if re.match("warning: |.*dropped", text)]
        for name in inputs.bases if store.names("checkpoints") else ():
            if not finder.source(name).has_weights():
                self.warnings.append(f"the weights of {name} are not on this machine, so nothing counts as stored")
        if left_out := len(finder.external()) - len(inputs.external):
            self.warnings.append(f"{left_out} checkpoints are not on this machine, and are not counted")

    def trials(self) -> list[TrialCost]:
        return [self._of_trial(arena, trial) for arena in self._plan.arenas for trial in arena.trials]

    def in_all(self, scale: float) -> Totals:
        """Each trial that is priced stands for `scale` of them."""
        return self._totals(self._work, [point for trial in self._plan.trials for point in trial.points], scale)

    def _totals(self, work: Iterable[Work[Any]], points: Sequence[Point], scale: float = 1) -> Totals:
        cost, left, unscored = Cost(), Cost(), set()
        bases = {arena.base.key for arena in self._plan.arenas}
        for piece in with_needs(work):
            chance = self._chances.get(piece.name, 1)
            cost += (expected := piece.cost * (chance if piece.point in bases else chance * scale))
            if chance and piece.name in self._lacking:
                left += expected
                unscored.add(piece.point)
        return Totals(
            points=round(scale * len(points)),
            stored_points=round(scale * sum(point.key not in unscored for point in points)),
            train_tokens=round(cost.train_tokens),
            generated_tokens=round(cost.generated_tokens),
            judge_calls=round(cost.judge_calls),
            judge_tokens=round(cost.judge_tokens),
            disk_bytes=round(cost.disk_bytes),
            gpu_hours=self._rates.seconds(cost) / 3600,
            gpu_hours_left=self._rates.seconds(left) / 3600,
        )

    def _of_trial(self, arena: Arena, trial: Trial) -> TrialCost:
        named = trial.model_dump(include={"algorithm", "seed", "method", "params", "label", "trainable_params"})
        row = TrialCost(**vars(self._totals(trial.work, trial.points)), model=arena.model, domain=arena.domain, **named)
        if not isinstance(training := trial.work[0], Training):
            return row
        job, settings, steps = training.job, training.job.settings, training.job.settings.steps
        if steps is None and settings.objective.source != "teacher":
            read = len(self.inputs.training_set(arena.domain, settings).rows)
            steps = settings.total_steps(self._preflight.rows.get((arena.key, job.examples), read))
        return replace(
            row,
            trained=training.name not in self._lacking,
            lr=cast(float, settings.lr),
            steps=cast(int | None, steps),
            batch_size=settings.batch_size,
            memory_per_gpu_bytes=Load(
                self._finder.layout(arena.model), job.method, settings, self._finder.sweep
            ).on_long_rows,
        )


def _assumptions(finder: Finder, rates: Rates) -> Iterator[str]:
    yield str(rates)
    yield f"a token is {CHARACTERS_A_TOKEN} characters, and a reply takes {REPLY_SHARE:.0%} of its limit"
    if finder.sweep.resources.gpu:
        card = card_bytes(finder.sweep.resources) or H100_BYTES
        yield f"a GPU has {card >> 30} GiB, and memory is the least for a step on rows of up to 8,192 tokens"
    if finder.sweep.eval.race:
        yield f"{SURVIVAL:.0%} of the race's points go on from each round, and {FINALISTS} answer every question"
