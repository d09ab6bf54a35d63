from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from arena_ray import InputError
from arena_ray.engines.engine import Request
from arena_ray.methods import METHODS
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.training import weight_sync
from arena_ray.training.episodes import Opening
from arena_ray.training.learner import StoppedError
from arena_ray.training.policy_loss import advantages
from arena_ray.training.policy_update import PolicyUpdate, Sample
from arena_ray.training.rollouts import Order, RolloutsInTurn
from arena_ray.training.settings import Grpo
from arena_ray.training.sft import Batch, update
from arena_ray.training.weight_sync import Link, Policy
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator

BATCH = tiny.transcripts((3, 20, 5, 9, 2, 17, 12, 4, 8, 8, 6, 30))
REWARDS = [1, 0, 0, 0.35, 0.35, 0.35, 0, 0.5, 1, 1, 1, 0]


def engine(base, dtype="float32"):
    return Generator(EngineSpec("transformers", dtype, Source(str(base)), True, 512))


def response_logprobs(model, temperature):
    found = []
    for one in BATCH:
        scores = (model(torch.tensor([one.tokens])).logits[0] / temperature).log_softmax(-1)
        found.append(torch.stack([scores[position - 1, one.tokens[position]] for position in one.supervised]))
    return found


@pytest.mark.parametrize(("kl", "corrects"), [(0.0, False), (0.3, True)])
def test_loss_and_gradient_match_the_formula_in_float64(base, monkeypatch, kl, corrects):
    """The second update of a step, by when the policy has moved far enough for every kind of clip."""
    settings = Grpo(mini_batch_size=2, temperature=0.6, kl=kl, max_grad_norm=1e9, micro_batch_tokens=40)
    learner, model = tiny.learner(base, "full", settings), tiny.stock(base).double()
    old = [x.detach() for x in response_logprobs(model, 0.6)]
    noise = torch.Generator().manual_seed(0)
    sampled, anchor = ([x + torch.randn(len(x), generator=noise) for x in old] for _ in range(2))
    samples = [
        Sample(one, x.float().numpy(), False, reward) for one, x, reward in zip(BATCH, sampled, REWARDS, strict=True)
    ]
    seen, update = [], learner.update

    def watched(passes, rate):
        model.load_state_dict(learner.model.state_dict())
        learner.model.zero_grad()
        seen.append((sum(len(one.batch) for one in passes), update(passes, rate)))
        return seen[-1][1]

    monkeypatch.setattr(learner, "update", watched)
    monkeypatch.setattr(learner.optimizer, "zero_grad", lambda: None)
    anchors = {one: x.float().to(tiny.DEVICE) for one, x in zip(BATCH, anchor, strict=True)}
    reference = (lambda batch: torch.cat([anchors[one] for one in batch])) if kl else None
    order = [samples[0:3], samples[6:9], samples[3:6], samples[9:12]]
    metrics = PolicyUpdate(learner, settings, corrects, reference)(order, 2e-2)

    new, total, kinds = response_logprobs(model, 0.6), 0, set()
    for group in (range(3, 6), range(9, 12)):
        rewards = np.array([REWARDS[i] for i in group])
        for i in group:
            a = (REWARDS[i] - rewards.mean()) / (rewards.std(ddof=1) + 1e-6) if np.ptp(rewards) else 0.0
            for now, before, drawn, fixed in zip(new[i], old[i], sampled[i], anchor[i], strict=True):
                ratio = (now - before).exp()
                gain = min(a * ratio, a * ratio.clamp(0.8, 1.2))
                gain = max(gain, 3 * a) if a < 0 else gain
                kinds.add(
                    "high"
                    if a > 0 and ratio > 1.2
                    else "low"
                    if a < 0 and ratio < 0.8
                    else "dual"
                    if a < 0 and ratio > 3
                    else "plain"
                )
                weight = min((before - drawn).exp(), 2) if corrects else 1
                total = total - weight * gain + kl * ((fixed - now).exp() - (fixed - now) - 1).clamp(max=10)
    (loss := total / sum(len(new[i]) for i in (3, 4, 5, 9, 10, 11))).backward()
    assert kinds == {"high", "low", "dual", "plain"} and metrics["clip_fraction"] > 0
    assert [count for count, _ in seen] == ([6, 6] if kl else [5, 3])
    assert seen[1][1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name, parameter in model.named_parameters():
        assert (learner.model.get_parameter(name).grad.cpu() - parameter.grad).norm() < 1e-4 * parameter.grad.norm()


@pytest.mark.parametrize("reward", [0, 1, 0.2, 0.35])
def test_equal_rewards_give_exactly_zero(reward):
    assert all(advantages([reward] * size) == [0.0] * size for size in range(2, 17))


def ready_grpo(base, folder, *overrides, **changes):
    described = tiny.sweep(base, folder, algorithm="grpo", **changes)
    store, plan = tiny.prepared(described, folder / "store", "grpo.reward=own_graders:digits", *overrides)
    tiny.run(store, (training := plan.trials[0].trainings[0]).needs)
    return tiny.Ready(training.trained, store)


def history(ready, sampler):
    steps = []
    ready.train(lambda step, total, metrics, _: steps.append(metrics), sampler=sampler)
    return steps


@pytest.mark.parametrize("name", [*METHODS, "own_method:RandomRow"])
def test_every_method_runs_on_policy_from_its_own_sft_checkpoint(base, tmp_path, name):
    settings = "grpo.start=sft", "grpo.kl=0.1", "grpo.temperature=0.6", "grpo.steps=2", "sft.steps=3", "train.lr=5e-3"
    settings += ("grpo.reward=own_graders:checksum",)  # whatever SFT has taught, a group's rewards differ
    ready = ready_grpo(base, tmp_path, *settings, methods=[{"name": name, **tiny.SETTINGS.get(name, {})}])
    first, second = history(ready, engine(base))
    assert getattr(ready.run.method, "dropout", 0) == 0
    assert first["grad_norm"] > 0 and first["kl"] < 1e-9 < second["kl"]
    assert max(first["logprob_gap"], second["logprob_gap"]) < 1e-4
    logged = {"reward", "response_length", "truncated", "equal_reward_groups", "clip_fraction", "entropy", "sync_bytes"}
    assert logged | {f"{part}_seconds" for part in ("rollout", "grading", "train", "sync")} <= first.keys()
    frozen_went_once = second["sync_bytes"] < 0.6 * first["sync_bytes"]
    assert frozen_went_once == (name in ("vera", "pissa", "milora", "keeplora", "own_method:RandomRow"))


def test_a_start_under_another_scale_or_method_is_refused(base, tmp_path):
    tiny.stock_checkpoint(base, tmp_path / "sft", "lora", lora_alpha=1)
    with pytest.raises(InputError, match="do not reproduce"):
        history(ready_grpo(base, tmp_path, f"grpo.start={tmp_path / 'sft'}"), engine(base))
    with pytest.raises(InputError, match="oft cannot continue"):
        ready_grpo(base, tmp_path, f"grpo.start={tmp_path / 'sft'}", methods="oft")
    with pytest.raises(InputError, match="top_p"):
        ready_grpo(base, tmp_path, "grpo.top_p=0.9")


def test_a_resumed_run_is_an_unbroken_one(base, tmp_path):
    settings = (
        "train.steps=4",
        "train.checkpoint_every=2",
        "grpo.mini_batch_size=2",
        "grpo.kl=0.1",
        "grpo.max_response_tokens=12",
    )
    whole, broken = (ready_grpo(base, tmp_path / name, *settings) for name in "ab")
    history(whole, engine(base))
    with pytest.raises(ZeroDivisionError):
        broken.train(lambda step, *_: 1 / (step - 3), sampler=engine(base))
    assert len(history(broken, engine(base))) == 2
    assert tiny.distance(tiny.weights(whole.checkpoint()), tiny.weights(broken.checkpoint())) < 1e-6


def test_an_engine_with_stale_weights_stops_the_run(base, tmp_path, monkeypatch):
    sampler, parcels = engine(base), []
    load = sampler.load_adapter
    monkeypatch.setattr(
        sampler, "load_adapter", lambda parcel, version: parcels.append(parcel) or load(parcels[0], version)
    )
    with pytest.raises(StoppedError, match="max_logprob_gap"):
        history(ready_grpo(base, tmp_path, "train.lr=0.1", "grpo.max_response_tokens=12"), sampler)


def test_a_reward_that_always_fails_stops_the_run(base, tmp_path):
    with pytest.raises(StoppedError, match="no verdict"):
        history(ready_grpo(base, tmp_path, "grpo.reward=own_graders:takes_only_42"), engine(base))


def test_a_thousand_syncs_in_bf16_leave_both_bases_bit_identical(tmp_path):
    base = tiny.save_model(tmp_path, dtype=torch.bfloat16, layers=1)
    learner, sampler = (
        tiny.learner(base, "lora", Grpo(dtype="bfloat16"), target_modules=("up_proj",)),
        engine(base, "bfloat16"),
    )
    policy, start = Policy(learner, Weights.of_model(base), torch.bfloat16), dict(Weights.of_model(base))
    update(learner, [Batch.of(BATCH)], 5e-2)
    (link := Link(sampler)).send(policy.calls("first", in_disk_form=False))
    first = {name: x.clone() for name, x in sampler.engine.model.named_parameters()}
    sampler.begin_load()
    sampler.receive({"model.norm.weight": torch.zeros(64)})  # a sync that fails midway
    for version in range(1000):
        link.send(policy.calls(str(version), in_disk_form=False))
    assert all(torch.equal(x, first[name]) for name, x in sampler.engine.model.named_parameters())
    frozen = {name.replace(".base_layer", ""): x for name, x in learner.model.named_parameters() if not x.requires_grad}
    assert tiny.distance(frozen, start) == 0 < tiny.distance(first, start)
    gap = torch.tensor(sampler.engine.score([BATCH[1].tokens])[0].logprobs[-20:]) - learner.logprobs([BATCH[1]]).cpu()
    assert gap.abs().mean() < 0.02


def test_a_whole_model_travels_in_bounded_buckets(base, monkeypatch):
    monkeypatch.setattr(weight_sync, "BUCKET_BYTES", 70_000)
    sampler, sizes = engine(base), []
    receive = sampler.receive
    monkeypatch.setattr(
        sampler, "receive", lambda bucket: sizes.append(sum(x.nbytes for x in bucket.values())) or receive(bucket)
    )
    request = Request((1, 2), 2, temperature=1.0)
    found = {}
    order = Order([Opening(request), Opening(replace(request, seed=1))], "7", found.__setitem__)
    RolloutsInTurn(Policy(tiny.learner(base, "full"), Weights.of_model(base), torch.float32), sampler).begin(order)
    assert len(sizes) > 3 and max(sizes) <= 70_000 and [episode.version for episode in found.values()] == ["7", "7"]
