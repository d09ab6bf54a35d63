"""What `plan` shows: a sweep's trials, what they cost at most, and what was read and assumed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from arena_ray.config.loading import Config
from arena_ray.hardware import H100
from arena_ray.lab.budget import deadline_of
from arena_ray.lab.pricing import Pricing, price_at_most
from arena_ray.lab.wall_time import WallTime, wall_time
from arena_ray.models.chat import Renderer
from arena_ray.models.message import CHARACTERS_A_TOKEN
from arena_ray.planning.checks import checked_cells
from arena_ray.planning.finder import Finder
from arena_ray.planning.fitting import Load
from arena_ray.planning.inputs import Inputs, read_inputs
from arena_ray.planning.outline import Totals, TrialCost, outlined, remarks
from arena_ray.planning.plan import Arena, Point, Trial
from arena_ray.planning.reading import Reading, choices_from_data, readings
from arena_ray.planning.resolution import Resolution, resolutions
from arena_ray.planning.rewards import SAMPLED
from arena_ray.store.files import Store
from arena_ray.tasks.hub import UnreachableError
from arena_ray.work.cost import REPLY_SHARE, Cost, Rates
from arena_ray.work.graph import with_needs
from arena_ray.work.train import Training


@dataclass(frozen=True)
class Estimate:
    """What `arena-ray plan --json` prints."""

    sweep: str
    profile: str
    storage: str
    trials: list[TrialCost]
    totals: Totals
    """With the bases' work, and with what trials share counted once."""
    wall_time: WallTime | None
    """Of the work that the store lacks. It is None where the data is out of reach."""
    data: list[Reading]
    resolution: list[Resolution]
    rewards: list[str]
    """What each of a user's reward functions gave a sample reply."""
    choices: list[str]
    warnings: list[str]
    assumptions: list[str]


def estimate(config: Config, store: Store, remarks_so_far: Sequence[str] = (), has_data: bool = True) -> Estimate:
    """It fetches no weights, and goes on without data that is out of reach. It refuses what the sweep would.

    `config` has been through `sized`. Until a teacher has answered, the sweep has no data.
    """
    finder = Finder(config)
    sweep = finder.sweep
    cells = checked_cells(finder)
    rates = Rates.load(store, finder.config, cells[0].train.dtype if cells else "float32")
    trials = list(outlined(finder, cells))
    outline = Estimate(
        sweep=sweep.name,
        profile=finder.config.profile,
        storage=store.uri,
        trials=trials,
        totals=Totals(points=sum(trial.points for trial in trials)),
        wall_time=None,
        data=[],
        resolution=[],
        rewards=[],
        choices=[],
        warnings=list(dict.fromkeys([*remarks_so_far, *remarks(finder, cells, trials)])),
        assumptions=list(_assumptions(finder, rates, has_pilots=sweep.halving or any(x.automatic for x in cells))),
    )
    if not has_data:
        return replace(
            outline, warnings=[*outline.warnings, "the training can be priced once the teacher has answered"]
        )
    try:
        inputs = read_inputs(finder, cells, store, downloads=False)
    except UnreachableError as error:
        unknown = f"tokens, hours and what is stored are unknown, as {error}"
        return replace(outline, warnings=[*outline.warnings, unknown])
    return _priced(outline, finder, inputs, store, rates)


def _priced(outline: Estimate, finder: Finder, inputs: Inputs, store: Store, rates: Rates) -> Estimate:
    chats = [base.chat for base in inputs.bases.values()]
    can_render = all(chat.tokenizer.has_tokenizer() for chat in chats)
    said: list[str] = []
    deadline = deadline_of(inputs, store, rates)
    lab = price_at_most(inputs, store, deadline, said.append if can_render else None)
    plan = lab.plan
    trials = [_of_trial(finder, lab, rates, arena, trial) for arena in plan.arenas for trial in arena.trials]
    assumptions = list(outline.assumptions)
    if lab.scale > 1:
        assumptions.append(
            f"the totals follow from a random {len(trials)} of {round(lab.scale * len(trials)):,} trials"
        )
    if lab.scale > 1 and not finder.sweep.searches:
        priced = {(cell.subject, cell.label) for cell in lab.cells}
        listed = zip(inputs.cells, outline.trials, strict=True)
        trials += [trial for cell, trial in listed if (cell.subject, cell.label) not in priced]
    warnings = [text.removeprefix("warning: ") for text in said if re.match("warning: |.*dropped", text)]
    points = [point for trial in plan.trials for point in trial.points]
    return replace(
        outline,
        trials=trials,
        totals=_totals(lab, rates, lab.asked, points, lab.scale),
        wall_time=wall_time(lab, rates),
        data=list(readings(lab.inputs, Renderer(chats[0]) if chats and can_render else None)),
        resolution=resolutions(lab.inputs.benchmarks),
        rewards=list(dict.fromkeys(text for text in said if text.startswith(SAMPLED))),
        choices=[*choices_from_data(finder, inputs), *lab.choices],
        warnings=list(dict.fromkeys([*warnings, *_out_of_reach(finder, inputs, store), *outline.warnings])),
        assumptions=assumptions,
    )


def _totals(lab: Pricing, rates: Rates, names: Iterable[str], points: Sequence[Point], scale: float = 1) -> Totals:
    asked = lab.asked.keys() & set(names)
    lacking = asked & lab.lacking
    cost: Cost = lab.cost(asked, scale)
    unscored = {lab.asked[name][0].point for name in lacking}
    return Totals(
        points=round(scale * len(points)),
        stored_points=round(scale * sum(point.key not in unscored for point in points)),
        train_tokens=round(cost.train_tokens),
        generated_tokens=round(cost.generated_tokens),
        judge_calls=round(cost.judge_calls),
        judge_tokens=round(cost.judge_tokens),
        disk_bytes=round(cost.disk_bytes),
        gpu_hours=rates.seconds(cost) / 3600,
        gpu_hours_left=rates.seconds(lab.cost(lacking, scale)) / 3600,
    )


def _of_trial(finder: Finder, lab: Pricing, rates: Rates, arena: Arena, trial: Trial) -> TrialCost:
    named = trial.model_dump(include={"algorithm", "seed", "method", "params", "label", "trainable_params"})
    totals = _totals(lab, rates, (piece.name for piece in with_needs(trial.work)), trial.points)
    row = TrialCost(**vars(totals), model=arena.model, domain=arena.domain, **named)
    training = trial.work[0]
    if not isinstance(training, Training):
        return row
    run = training.trained
    return replace(
        row,
        trained=training.name not in lab.lacking,
        lr=run.rate,
        steps=lab.preflight.steps_of(run),
        batch_size=run.settings.batch_size,
        memory_per_gpu_bytes=Load(finder.layout(arena.model), run.method, run.settings, finder.sweep).on_long_rows,
    )


def _out_of_reach(finder: Finder, inputs: Inputs, store: Store) -> Iterator[str]:
    has_checkpoints = bool(store.names("checkpoints"))
    for name in inputs.bases:
        if has_checkpoints and not finder.source(name).has_weights():
            yield f"the weights of {name} are not on this machine, so nothing counts as stored"
    if left_out := len(finder.external()) - len(inputs.external):
        yield f"{left_out} checkpoints are not on this machine, and are not counted"


def _assumptions(finder: Finder, rates: Rates, has_pilots: bool) -> Iterator[str]:
    sweep = finder.sweep
    yield str(rates)
    yield f"a token is {CHARACTERS_A_TOKEN} characters, and a reply takes {REPLY_SHARE:.0%} of its limit"
    if sweep.resources.gpu:
        card = (finder.config.card or H100).memory
        yield f"a GPU has {card >> 30} GiB, and memory is the least for a step on rows of up to 8,192 tokens"
    if sweep.searches:
        yield "the trials that the search has not suggested yet are drawn at random"
    if has_pilots:
        yield "among the pilot runs to come the lowest rate wins, and its held-out loss never stops falling"
    if sweep.searches_alpha:
        yield "every alpha that may be added is needed"
    if sweep.eval.race:
        yield "the race rules out no further point, so the totals are an upper bound"
