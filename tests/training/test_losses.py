"""Each setting of GRPO's loss against the gradient of TRL's own trainer, on the same batch."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import tiny
from arena_ray.training import policy_loss
from arena_ray.training.policy_update import PolicyUpdate, Sample
from arena_ray.training.settings import Grpo

BATCH = tiny.transcripts((3, 20, 5, 9, 2, 17, 12, 4, 8, 8, 6, 30))
REWARDS = torch.tensor([1, 0, 0, 0.3, 0, 1, 0, 0.5, 1, 1, 2, 0])
IS_CUT_OFF = [number % 5 == 1 for number in range(12)]
LONGEST, TEMPERATURE = 32, 0.8
CASES = {
    "dapo": ({"clip_high": 0.05}, {"epsilon_high": 0.05}),
    "original": ({"divisor": "reply", "kl": 0.1}, {"loss_type": "grpo", "beta": 0.1}),
    "dr_grpo": ({"divisor": "constant", "scale_rewards": False}, {"loss_type": "dr_grpo"}),
    "gspo": (
        {"ratio": "sequence", "divisor": "reply", "clip": 0.01},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon_low": 0.01, "epsilon_high": 0.01},
    ),
    "masked": ({"mask_truncated": True, "kl": 0.1}, {"beta": 0.1}),
    "corrected": ({"importance_correction": True}, {"use_vllm": True}),
    "gspo corrected": (
        {"ratio": "sequence", "importance_correction": True},
        {"importance_sampling_level": "sequence", "use_vllm": True},
    ),
}


@pytest.fixture(scope="module")
def trainer(base, tmp_path_factory):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    ours = {"loss_type": "dapo", "delta": 3.0, "use_bias_correction_kl": False, "temperature": TEMPERATURE}
    ours |= {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}
    sizes = {"max_completion_length": LONGEST, "num_generations": 3, "per_device_train_batch_size": 6}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings = trl.GRPOConfig(tmp_path_factory.mktemp("trl"), **ours, **sizes, **plain)
    rows = Dataset.from_list([{"prompt": "a"}] * 2)
    trainer = trl.GRPOTrainer(str(base), lambda completions, **_: [], settings, train_dataset=rows)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def trl_inputs(places, settings, **logprobs):
    """The prompts are padded on the left, and the replies on the right."""
    prompts, replies = (
        [torch.tensor(BATCH[place].tokens[part(BATCH[place].spans[0][0])]) for place in places]
        for part in (slice, lambda start: slice(start, None))
    )
    kept = torch.tensor([not (settings.mask_truncated and IS_CUT_OFF[place]) for place in places])
    mask = pad_sequence(list(map(torch.ones_like, replies)), True) * kept[:, None]
    rewards = REWARDS[places].view(-1, 3)
    deviation = rewards.std(1, keepdim=True) + 1e-6 if settings.scale_rewards else 1
    return {
        "prompt_ids": pad_sequence(prompts, True, padding_side="left"),
        "prompt_mask": pad_sequence(list(map(torch.ones_like, prompts)), True, padding_side="left"),
        "completion_ids": pad_sequence(replies, True),
        "completion_mask": mask,
        "advantages": ((rewards - rewards.mean(1, keepdim=True)) / deviation).flatten(),
        "num_items_in_batch": mask.sum().float(),
        **{name: pad_sequence([values[place] for place in places], True) for name, values in logprobs.items()},
    }


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_trls(base, trainer, monkeypatch, case):
    """It is that of a step's second update, by when the policy has moved far enough to be clipped."""
    ours, theirs = CASES[case]
    sizes = {"mini_batch_size": 2, "micro_batch_tokens": 40, "max_response_tokens": LONGEST}
    settings = Grpo(temperature=TEMPERATURE, max_grad_norm=1e9, **sizes, **ours)
    learner = tiny.learner(base, "full", settings)
    old = [tiny.stock_logprobs(tiny.stock(base), x.tokens, TEMPERATURE)[x.spans[0][0] - 1 :] for x in BATCH]
    noise = torch.Generator().manual_seed(0)
    sampled, fixed = ([x + 0.5 * torch.randn(len(x), generator=noise) for x in old] for _ in range(2))
    samples = [Sample(BATCH[n], sampled[n].numpy(), IS_CUT_OFF[n], float(REWARDS[n])) for n in range(12)]
    update = learner.update

    def watched(passes, rate):
        trainer.model.load_state_dict(learner.model.state_dict())
        learner.model.zero_grad()
        return update(passes, rate)

    def reference(batch):
        return torch.cat([fixed[BATCH.index(transcript)] for transcript in batch]).to(tiny.DEVICE)

    monkeypatch.setattr(learner, "update", watched)
    monkeypatch.setattr(learner.optimizer, "zero_grad", lambda: None)
    step = PolicyUpdate(learner, settings, settings.importance_correction is True, reference if settings.kl else None)
    metrics = step([samples[start : start + 3] for start in range(0, 12, 3)], 3e-3)

    for name, value in theirs.items():
        monkeypatch.setattr(trainer, name, value)
    given = {"old_per_token_logps": old, "ref_per_token_logps": fixed, "sampling_per_token_logps": sampled}
    trainer.model.train().zero_grad()
    trainer._compute_loss(trainer.model, trl_inputs(list(range(6, 12)), settings, **given)).backward()
    assert metrics["clip_fraction"] > 0 or case == "gspo corrected"
    for name, parameter in trainer.model.named_parameters():
        assert torch.dist(learner.model.get_parameter(name).grad.cpu(), parameter.grad) < 1e-3 * parameter.grad.norm()


def test_one_token_cannot_take_over_the_kl_term():
    logprobs = torch.tensor([-15.0, -1.5], requires_grad=True)
    kl = policy_loss.k3(logprobs, torch.tensor([-1.0, -1.0]))
    kl.sum().backward()
    assert kl[0] == 10 and logprobs.grad.tolist() == pytest.approx([0, 1 - torch.e**0.5])


def test_a_reply_whose_reward_failed_has_no_advantage_and_no_part_in_the_others():
    assert policy_loss.advantages([None, 3.0, None, 5.0]) == [
        0,
        *policy_loss.advantages([3.0, 5.0])[:1],
        0,
        pytest.approx(0.5**0.5, rel=1e-5),
    ]
    assert policy_loss.advantages([None, 3.0]) == [0, 0]


@pytest.mark.parametrize(("protocol", "expected"), [("arena", "auto"), ("release", False)])
def test_the_papers_protocol_has_the_papers_loss(base, tmp_path, protocol, expected):
    described = tiny.sweep(base, tmp_path, algorithm="grpo", protocol=protocol, engine_dtype="bfloat16")
    (cell,) = tiny.inputs(described).cells
    assert (cell.train.importance_correction, cell.train.divisor, cell.train.clip_high) == (expected, "tokens", None)
