"""The choice of a rate and of steps, on invented curves."""

import math

import numpy as np
import pytest

from arena_ray.analysis.pilots import DIVERGED, Fit, Setting, choose_rate, choose_steps

NOISE = np.random.default_rng(0).normal(0, 0.2, (1000, 64))


def chosen(loss, drift=lambda run: 0, most=256, steps_allowed=math.inf, searches_rate=True):
    """The setting, the reason for its steps, and the runs that it took. `loss` is that of a reply of one token."""
    runs = [Setting(2e-3, 16)]

    def pilots(wanted):
        new = [run for run in wanted if run not in runs]
        if new and sum(run.steps for run in runs + new) > steps_allowed:
            return {}
        runs.extend(new)
        noisy = {run: loss(run) and loss(run) * (1 + NOISE[run.steps % 1000]) for run in wanted}
        return {run: DIVERGED if x is None else Fit(x, len(x), drift(run)) for run, x in noisy.items()}

    rate = choose_rate(runs[0], most, False, pilots) if searches_rate else runs[0].rate
    steps, reason = choose_steps(Setting(rate, 16), most, pilots)
    return (rate, steps), reason, runs


def bowl(best, floor=0):
    return lambda run: (1 + math.log(run.rate / best) ** 2) * max(64 / run.steps, floor)


@pytest.mark.parametrize(("best", "taken"), [(7e-5, 2e-5), (7e-4, 2e-4), (2e-3, 7e-4), (6e-3, 2e-3), (5e-2, 2e-2)])
def test_it_widens_until_the_best_rate_is_inside_and_then_trains_only_the_next_lower(best, taken):
    setting, _, runs = chosen(bowl(best))
    first = sorted(run.rate for run in runs if run.steps == 16)
    assert setting == (taken, 256) and first[0] < best < first[-1]
    assert [sum(run.steps == steps for run in runs) for steps in (32, 64, 128, 256)] == [1, 1, 1, 1]


@pytest.mark.parametrize("steps", [16, 128, 1024])
@pytest.mark.parametrize("distance", [0.003, 0.01, 0.03, 0.1])
def test_the_rate_is_near_the_best_for_the_whole_run(distance, steps):
    """On the bound for stochastic gradient descent: what is left of the way, and noise that grows with the rate."""

    def loss(run):
        return 100 * (distance**2 / (run.rate * run.steps) + run.rate)

    (rate, _), _, _ = chosen(loss, most=steps)
    assert 1 / 2.2 < rate / (distance / steps**0.5) < 2.2


def test_a_rate_that_learns_a_little_faster_and_drifts_far_more_loses():
    def loss(run):
        return {7e-4: 1.0, 2e-3: 0.5, 6e-3: 0.45}.get(run.rate, 9) * 16 / run.steps

    assert chosen(loss)[0][0] == 2e-3 and chosen(loss, lambda run: 50 * run.rate)[0][0] == 7e-4


def test_no_higher_rate_is_tried_once_its_drift_must_outweigh_the_loss_that_is_left():
    (rate, _), _, runs = chosen(lambda run: 0.4 if run.rate < 6e-3 else 0.1, lambda run: 50 * run.rate)
    assert rate == 2e-3 and max(run.rate for run in runs) == 6e-3


def test_it_stops_when_the_loss_does_and_takes_the_lower_of_the_last_two():
    assert chosen(bowl(2e-3, floor=1), most=4096)[0][1] in (64, 128)
    setting, reason, runs = chosen(lambda run: 1 + abs(math.log2(run.steps / 64)), searches_rate=False, most=4096)
    assert setting == (2e-3, 64) and runs[-1].steps == 128 and "stopped falling" in reason
    assert chosen(lambda run: 4 / run.steps, searches_rate=False)[:2] == (
        (2e-3, 64),
        "the held-out replies were learnt",
    )


def test_where_the_loss_has_stopped_the_run_that_drifts_less_is_taken():
    setting, reason, _ = chosen(lambda run: 0.2 + run.steps / 1000, lambda run: 4 / run.steps, searches_rate=False)
    assert setting == (2e-3, 32) and "stopped falling" in reason


def test_it_goes_below_rates_that_diverge():
    assert chosen(lambda run: None if run.rate > 1e-4 else bowl(1e-4)(run))[0] == (2e-5, 256)


def test_less_time_gives_fewer_runs_and_never_none():
    found = [chosen(bowl(6e-3), steps_allowed=allowed) for allowed in (0, 31, 150, 300)]
    assert [setting for setting, _, _ in found] == [(2e-3, 16), (2e-3, 16), (2e-3, 64), (2e-3, 128)]
    assert all("budget" in reason for _, reason, _ in found)


def test_a_run_of_fixed_length_gets_a_long_runs_rate_however_short_the_search():
    def rate(comparisons):
        allowed = iter(range(comparisons))

        def pilots(runs):
            has_time = next(allowed, None) is not None
            return {run: Fit(np.array([bowl(6e-3)(run)]), 1, 0) for run in runs if has_time}

        return choose_rate(Setting(2e-3, 16), 1000, True, pilots)

    assert [rate(comparisons) for comparisons in (0, 1, 9)] == [2e-3, 7e-4, 7e-4]
