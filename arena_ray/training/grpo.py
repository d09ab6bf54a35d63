"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from arena_ray.models.chat import Transcript
from arena_ray.store.keys import seed_of
from arena_ray.tasks.graders.verdict import NONE_APPLIES
from arena_ray.training import policy_loss
from arena_ray.training.ahead import Sampled, as_table, from_table
from arena_ray.training.episodes import Episode, Opening
from arena_ray.training.graded_prompts import GradedPrompts
from arena_ray.training.learner import FutileError, StoppedError
from arena_ray.training.policy_update import Group, PolicyUpdate, Probe, Sample, first_written
from arena_ray.training.ranks import Ranks
from arena_ray.training.rollouts import Order, Rollouts
from arena_ray.training.settings import Grpo
from arena_ray.training.sft import Batch
from arena_ray.training.steps import History, Rollout, Step, Stepper

PATIENT_STEPS, PATIENT_REPLIES = 4, 256
"""A run is stopped once it has taken so many steps and sampled so many replies with nothing to learn from."""


class _Ask(NamedTuple):
    """A prompt, with the opening of each of its episodes."""

    prompts: GradedPrompts
    row: int
    openings: list[Opening]


class _Sampling:
    """One step's episodes while they are sampled. A rank grades each of its groups as soon as that has ended."""

    def __init__(self, asks: Mapping[int, _Ask], step: int, steps: int, version: int, probe: Probe | None) -> None:
        """`asks` are this rank's, by their places among all of the step's."""
        self._asks, self._step, self._steps = asks, step, steps
        self._places = [(number, draw) for number, ask in asks.items() for draw in range(len(ask.openings))]
        self._ended: dict[int, dict[int, Episode]] = {number: {} for number in asks}
        self._grading: dict[int, Future[list[Sample]]] = {}
        openings = [opening for ask in asks.values() for opening in ask.openings]
        self.order = Order(openings, str(version), self._on_episode, probe)

    def _on_episode(self, place: int, episode: Episode) -> None:
        number, draw = self._places[place]
        ask, ended = self._asks[number], self._ended[number]
        ended[draw] = episode
        if len(ended) == len(ask.openings):
            group = [ended[draw] for draw in sorted(ended)]
            self._grading[number] = ask.prompts.grade(ask.row, group, self._step - 1, self._steps)

    def result(self, ranks: Ranks) -> Sampled:
        """Gives every rank every group, once the episodes have ended."""
        started = time.perf_counter()
        own = {number: grading.result() for number, grading in self._grading.items()}
        metrics = self.order.metrics | {"grading_seconds": time.perf_counter() - started}
        shares = ranks.gather((own, metrics))
        groups = {number: group for share, _ in shares for number, group in share.items()}
        metrics = dict(shares[0][1])
        if gaps := [of_rank["logprob_gap"] for _, of_rank in shares if "logprob_gap" in of_rank]:
            metrics["logprob_gap"] = float(np.max(gaps))
        return Sampled([groups[number] for number in sorted(groups)], metrics)


@dataclass(frozen=True)
class Course:
    """Which prompts each step of a run samples."""

    prompts: GradedPrompts
    rows: Callable[[int], Sequence[int]]
    seed: int
    steps: int
    last_sampled: int
    """A lagged pilot may sample past its own end, for the longer run that goes on from its state."""
    held_out: GradedPrompts | None = None
    validate_every: int = 1

    def is_validated(self, step: int) -> bool:
        return (step - 1) % self.validate_every == 0


class GrpoStepper(Stepper):
    """Takes the steps of GRPO: it samples and grades a group for each prompt, and updates the policy on them.

    With a lag of n, the groups of each step were ordered n steps before, from the weights of that time.
    """

    def __init__(
        self,
        settings: Grpo,
        course: Course,
        rollouts: Rollouts,
        update: PolicyUpdate,
        anchors: Callable[[int], Sequence[Batch]] = lambda step: (),
        drift: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self._settings, self._course, self._rollouts = settings, course, rollouts
        self._update, self._anchors, self._drift = update, anchors, drift
        self._ranks = Ranks()
        self._ahead: dict[int, _Sampling | Sampled] = {}
        self._recent: Transcript | None = None
        """A reply of the last step."""
        self._floor = 0.0
        """What a reply with no answer counts for in the curves: the lowest reward of an answer so far."""

    def step(self, step: int, rate: float) -> Step:
        """Any held-out prompts are answered greedily, by the same weights that sample the step's groups."""
        drift = self._drift() if self._course.is_validated(step) else {}
        for later in range(step, min(step + self._settings.lag, self._course.last_sampled) + 1):
            if later not in self._ahead:
                self._ahead[later] = self._order(later, version=step - 1)
        graded, sampling = self._collected(step)
        del self._ahead[step]
        rows = self._course.rows(step)
        groups = graded[: len(rows)]
        validated = [sample for (sample,) in graded[len(rows) :]]
        samples = [sample for group in groups for sample in group]
        self._recent = first_written(groups).transcript
        started = time.perf_counter()
        metrics = self._update(groups, rate, self._anchors(step))
        if self._settings.lag and step > 1:
            metrics["lag_gap"] = metrics.pop("logprob_gap")
        metrics |= sampling | drift | {"train_seconds": time.perf_counter() - started} | _metrics_of(groups)
        self._require_the_trained_policy(step, metrics.get("logprob_gap", 0))
        self._floor = min(self._floor, lowest_answer([*samples, *validated]))
        if scored := [sample for sample in samples if sample.reward is not None]:
            metrics["reward"] = float(comparable_rewards(scored, self._floor).mean())
        if validated:
            metrics["validation_reward"] = float(comparable_rewards(validated, self._floor).mean())
        return Step(metrics, list(self._kept(step, rows, groups)))

    def ahead(self) -> pa.Table | None:
        return as_table({step: self._collected(step) for step in sorted(self._ahead)}) if self._ahead else None

    def restore(self, ahead: pa.Table) -> None:
        restored = from_table(ahead)
        self._ahead = dict(restored)
        self._recent = first_written(restored[min(restored)].groups).transcript

    def _order(self, step: int, version: int) -> _Sampling:
        """With a lag, the step's own replies cannot show that an engine has the right weights. So a probe does."""
        asks = self._asks(step)
        own = {number: asks[number] for number in self._rollouts.share(len(asks))}
        probe = self._update.probe(self._recent) if self._settings.lag and self._recent else None
        sampling = _Sampling(own, step, self._course.steps, version, probe)
        self._rollouts.begin(sampling.order)
        return sampling

    def _asks(self, step: int) -> list[_Ask]:
        settings, course = self._settings, self._course
        longest, when = settings.max_response_tokens, (step - 1, course.steps)
        asks = []
        for row in course.rows(step):
            seeds = [seed_of("rollout", course.seed, step, row, draw) for draw in range(settings.group_size)]
            openings = course.prompts.openings(row, longest, settings.temperature, seeds, *when)
            asks.append(_Ask(course.prompts, row, openings))
        if course.held_out and course.is_validated(step):
            for row in range(len(course.held_out)):
                asks.append(_Ask(course.held_out, row, course.held_out.openings(row, longest, 0.0, [0], *when)))
        return asks

    def _collected(self, step: int) -> Sampled:
        """A step on which the reward was down stops the run here, before any saved state can hold that step."""
        sampled = self._ahead[step]
        if isinstance(sampled, _Sampling):
            self._rollouts.wait(sampled.order)
            sampled = sampled.result(self._ranks)
            errors = [sample.error for group in sampled.groups[: len(self._course.rows(step))] for sample in group]
            if all(error not in (None, NONE_APPLIES) for error in errors):
                raise StoppedError(f"the reward failed on every reply of step {step}: {errors[0]}")
            self._ahead[step] = sampled
        return sampled

    def _require_the_trained_policy(self, step: int, gap: float) -> None:
        if not gap <= self._settings.max_logprob_gap:
            raise StoppedError(
                f"at step {step} the sampler's log-probabilities are {gap:.3g} from the trainer's, past "
                f"max_logprob_gap={self._settings.max_logprob_gap:g}: the engine is not running the trained policy"
            )

    def _kept(self, step: int, rows: Sequence[int], groups: Sequence[Group]) -> Iterator[Rollout]:
        """Yields the replies of the first groups, and of the first in which the reward failed."""
        failed = [number for number, group in enumerate(groups) if any(sample.error for sample in group)]
        for number in sorted({*range(min(self._settings.kept_groups, len(groups))), *failed[:1]}):
            prompt = self._course.prompts.text(rows[number])
            advantages = policy_loss.advantages([x.reward for x in groups[number]], self._settings.scale_rewards)
            for sample, advantage in zip(groups[number], advantages, strict=True):
                yield Rollout(
                    step=step,
                    group=number,
                    prompt=prompt,
                    response=sample.text,
                    tokens=len(sample.logprobs),
                    is_cut_off=sample.truncated,
                    reward=sample.reward,
                    advantage=advantage,
                    parts=sample.parts,
                    error=sample.error,
                )


class Rewarded(Protocol):
    """A reply with its reward."""

    @property
    def reward(self) -> float | None: ...
    @property
    def has_answer(self) -> bool: ...


def lowest_answer(samples: Sequence[Rewarded]) -> float:
    """Returns the lowest reward that an answer has got, or 0 if that is lower."""
    return min([0.0, *(sample.reward for sample in samples if sample.reward is not None and sample.has_answer)])


def comparable_rewards(samples: Sequence[Rewarded], floor: float) -> np.ndarray:
    """Returns rewards that can be averaged across groups. A reply with no answer gets the floor, and none gets less."""
    rewards = []
    for sample in samples:
        if sample.reward is None or (floor < 0 and not sample.has_answer):
            rewards.append(floor)
        else:
            rewards.append(max(sample.reward, floor))
    return np.array(rewards)


def _metrics_of(groups: Sequence[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group]
    logprobs = np.concatenate([sample.logprobs for sample in samples])
    names = dict.fromkeys(name for sample in samples for name in sample.parts)
    return {
        "reward": 0.0,
        **{f"reward/{name}": fmean(x.parts[name] for x in samples if name in x.parts) for name in names},
        **{name: fmean(sample.counts[name] for sample in samples) for name in samples[0].counts},
        "response_length": len(logprobs) / len(samples),
        "truncated": fmean(sample.truncated for sample in samples),
        "no_answer": fmean(not sample.has_answer for sample in samples),
        "grader_errors": fmean(bool(sample.error) for sample in samples),
        "equal_reward_groups": fmean(len({x.reward for x in group} - {None}) < 2 for group in groups),
        "entropy": -float(logprobs.mean()),  # estimated from the tokens drawn
    }


def has_no_signal(history: History) -> bool:
    """Says whether every group of every step had equal rewards, so that GRPO's gradient was always zero."""
    return all(metrics.get("equal_reward_groups") == 1 for metrics in history)


def why_no_signal(rewards: Sequence[float]) -> str:
    """`rewards` are the mean rewards of some steps or groups, in none of which a reply beat another."""
    if max(rewards) <= 0:
        return "no reply was ever rewarded"
    return f"no reply ever earned more than another to the same prompt, at a mean reward of {fmean(rewards):.3g}"


def require_signal(history: History, settings: Grpo) -> None:
    replies = len(history) * settings.batch_size * settings.group_size
    if len(history) >= PATIENT_STEPS and replies >= PATIENT_REPLIES and has_no_signal(history):
        rewards = [metrics["reward"] for metrics in history]
        advice = "start from SFT with grpo.start: sft" if max(rewards) <= 0 else "take harder prompts"
        raise FutileError(
            f"{why_no_signal(rewards)} in {len(history)} steps and {replies:,} replies, so GRPO has nothing to learn "
            f"from: check the reward, or {advice}"
        )
