"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from arena_ray.engines.engine import Completion, Request
from arena_ray.store.keys import seed_of
from arena_ray.tasks.graders.verdict import NONE_APPLIES
from arena_ray.training import policy_loss
from arena_ray.training.graded_prompts import GradedPrompts
from arena_ray.training.learner import FutileError, StoppedError
from arena_ray.training.policy_update import Group, PolicyUpdate, Sample
from arena_ray.training.ranks import Ranks
from arena_ray.training.rollout import Rollouts
from arena_ray.training.settings import Grpo
from arena_ray.training.sft import Batch
from arena_ray.training.steps import History, Rollout, Step

PATIENT_STEPS, PATIENT_REPLIES = 4, 256
"""A run is stopped once it has taken so many steps and sampled so many replies with nothing to learn from."""


class _Ask(NamedTuple):
    """A prompt, with a request for each of its replies."""

    prompts: GradedPrompts
    row: int
    requests: list[Request]


class GrpoStepper:
    """Takes the steps of GRPO: it samples and grades a group for each prompt, and updates the policy on them."""

    def __init__(
        self,
        settings: Grpo,
        prompts: GradedPrompts,
        rollouts: Rollouts,
        update: PolicyUpdate,
        seed: int,
        steps: int,
    ) -> None:
        self._settings, self._seed, self._steps = settings, seed, steps
        self._prompts, self._rollouts, self._update = prompts, rollouts, update
        self._ranks = Ranks()
        self._floor = 0.0
        """What a reply with no answer counts for in the curves: the lowest reward of an answer so far."""

    def step(
        self, step: int, rows: Sequence[int], rate: float, anchors: Sequence[Batch], held_out: GradedPrompts | None
    ) -> Step:
        """Any held-out prompts are answered greedily, by the same weights that sample the step's groups."""
        asks = [self._ask(step, row) for row in rows]
        if held_out:
            longest = self._settings.max_response_tokens
            asks += [_Ask(held_out, row, held_out.requests(row, longest, 0.0, [0])) for row in range(len(held_out))]
        graded, metrics = self._sample(step, asks)
        groups, validated = graded[: len(rows)], [sample for (sample,) in graded[len(rows) :]]
        samples = [sample for group in groups for sample in group]
        if all(sample.error not in (None, NONE_APPLIES) for sample in samples):
            raise StoppedError(f"the reward failed on every reply of step {step}: {samples[0].error}")
        started = time.perf_counter()
        metrics |= self._update(groups, rate, anchors)
        if not metrics["logprob_gap"] <= self._settings.max_logprob_gap:
            raise StoppedError(
                f"at step {step} the sampler's log-probabilities are {metrics['logprob_gap']:.3g} from the trainer's, "
                f"past max_logprob_gap={self._settings.max_logprob_gap:g}: the engine is not running the trained policy"
            )
        metrics |= {"train_seconds": time.perf_counter() - started} | _metrics_of(groups)
        self._floor = min(self._floor, lowest_answer([*samples, *validated]))
        if scored := [sample for sample in samples if sample.reward is not None]:
            metrics["reward"] = float(comparable_rewards(scored, self._floor).mean())
        if validated:
            metrics["validation_reward"] = float(comparable_rewards(validated, self._floor).mean())
        return Step(metrics, list(self._kept(step, rows, groups)))

    def _ask(self, step: int, row: int) -> _Ask:
        settings = self._settings
        seeds = [seed_of("rollout", self._seed, step, row, draw) for draw in range(settings.group_size)]
        requests = self._prompts.requests(row, settings.max_response_tokens, settings.temperature, seeds)
        return _Ask(self._prompts, row, requests)

    def _sample(self, step: int, asks: Sequence[_Ask]) -> tuple[list[list[Sample]], dict[str, float]]:
        """Each rank samples its share of the prompts, and grades a group as soon as it ends. All get every group."""
        ranks = self._ranks
        mine = asks[ranks.rank :: ranks.size]
        places = [(number, draw) for number, ask in enumerate(mine) for draw in range(len(ask.requests))]
        ended: list[dict[int, Completion]] = [{} for _ in mine]
        grading: dict[int, Future[list[Sample]]] = {}

        def on_reply(index: int, completion: Completion) -> None:
            number, draw = places[index]
            ended[number][draw] = completion
            ask = mine[number]
            if len(ended[number]) == len(ask.requests):
                group = [ended[number][place] for place in range(len(ask.requests))]
                grading[number] = ask.prompts.grade(ask.row, group, step - 1, self._steps)

        self._rollouts.collect([request for ask in mine for request in ask.requests], str(step - 1), on_reply)
        started = time.perf_counter()
        groups = [grading[number].result() for number in range(len(mine))]
        metrics = self._rollouts.metrics | {"grading_seconds": time.perf_counter() - started}
        shares = ranks.gather(groups)
        return [shares[place % ranks.size][place // ranks.size] for place in range(len(asks))], metrics

    def _kept(self, step: int, rows: Sequence[int], groups: Sequence[Group]) -> Iterator[Rollout]:
        """Yields the replies of the first groups, and of the first in which the reward failed."""
        failed = [number for number, group in enumerate(groups) if any(sample.error for sample in group)]
        for number in sorted({*range(min(self._settings.kept_groups, len(groups))), *failed[:1]}):
            prompt = self._prompts.text(rows[number])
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
