"""KeepLoRA, LoRA+, rsLoRA and the release's loss, against formulas and stock peft."""

import peft
import pytest
import torch
from peft.optimizers import create_loraplus_optimizer

import tiny
from arena_ray.models.source import Source
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update

BATCH = tiny.transcripts()


def step(learner, rate):
    return update(learner, [Batch.of(BATCH)], rate)


def stock_loss(model, batch=BATCH):
    pairs = [(one, model(torch.tensor([one.tokens])).logits[0].log_softmax(-1)) for one in batch]
    return -torch.cat([x[[n - 1 for n in one.supervised], one.tokens[one.spans[0][0] :]] for one, x in pairs]).mean()


@pytest.mark.parametrize("starts_at_base", [True, False])
def test_keeplora_takes_its_factors_from_the_first_gradient(base, starts_at_base, monkeypatch):
    stock_loss(reference := tiny.stock(base).double()).backward()
    learner = tiny.learner(
        base, "keeplora", Sft(micro_batch_tokens=100, max_grad_norm=1e9), starts_at_base=starts_at_base
    )
    monkeypatch.setattr(learner.optimizer, "zero_grad", lambda: None)
    step(learner, 0.0)
    for linear in learner.layout.linears:
        weight, layer = reference.get_submodule(linear.name).weight, learner.model.get_submodule(linear.name)
        principal = torch.linalg.svd(weight.detach()).Vh[:16]
        u, s, vt = torch.linalg.svd(weight.grad - weight.grad @ principal.T @ principal)
        a, b = layer.lora_A["default"].weight.cpu().double(), layer.lora_B["default"].weight
        close = {"atol": 2e-4, "rtol": 0}
        torch.testing.assert_close(a.T @ a, vt[:4].T @ vt[:4], **close)
        torch.testing.assert_close(
            b.detach().cpu().double() @ a, u[:, :4] * s[:4] @ vt[:4] * (not starts_at_base), **close
        )
        torch.testing.assert_close(b.grad.cpu().double(), 2 * weight.grad @ a.T, **close)
    first = {name: x.clone() for name, x in learner.model.named_parameters()}
    step(learner, 1e-2)
    assert {name.split(".")[5] for name, x in learner.model.named_parameters() if not x.equal(first[name])} == {
        "lora_B"
    }


def test_keeplora_waits_for_a_gradient_that_is_not_zero(base):
    waited, prompt = (tiny.learner(base, "keeplora") for _ in range(2))
    waited.update([], 1e-2)
    for learner in (waited, prompt):
        step(learner, 1e-2)
    assert tiny.distance(*(learner.method.state(learner.model) for learner in (waited, prompt))) == 0


@pytest.mark.parametrize("rslora", [False, True])
def test_lora_plus_and_rslora_step_as_stock_peft_does(base, tmp_path, rslora):
    learner = tiny.learner(base, "lora", Sft(weight_decay=0, max_grad_norm=1e9), lr_ratio=8, rslora=rslora)
    learner.method.write_checkpoint(learner.model, [], Source(str(base)), tmp_path)
    model = peft.PeftModel.from_pretrained(tiny.stock(base), tmp_path, is_trainable=True)
    assert model.peft_config["default"].use_rslora == rslora
    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8, betas=(0.9, 0.95))
    for _ in range(3):
        (loss := stock_loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step(learner, 1e-3)["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_the_releases_loss_is_a_mean_over_pairs_of_rows(base, monkeypatch):
    reference = tiny.stock(base)
    (loss := sum(stock_loss(reference, BATCH[start : start + 2]) for start in range(0, 8, 2)) / 4).backward()
    learner = tiny.learner(base, "full", Sft(loss="pairs", micro_batch_tokens=64, max_grad_norm=1e9))
    monkeypatch.setattr(learner.optimizer, "zero_grad", lambda: None)
    assert step(learner, 1e-3)["loss"] == pytest.approx(loss.item(), rel=1e-6) != stock_loss(reference).item()
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(learner.model.get_parameter(name).grad.cpu(), parameter.grad, atol=1e-6, rtol=1e-4)


def test_adalora_as_the_release_trains_it_keeps_every_rank(base):
    learner = tiny.learner(base, "adalora", updates=5, prune=False, orthogonality=0)
    assert [step(learner, 1e-2)["penalty"] for _ in range(5)] == [0] * 5
    assert all(x.all() and len(x) == 6 for name, x in learner.model.named_parameters() if "lora_E" in name)
