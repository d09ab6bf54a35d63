import random
import threading

import peft
import pyarrow.fs
import pytest
import torch

import tiny
from arena_ray import InputError, apply_variant, export
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.engines.engine import EngineSetup, Request
from arena_ray.engines.transformers_engine import TransformersEngine
from arena_ray.methods import METHODS
from arena_ray.models import kernels
from arena_ray.models.chat import Renderer
from arena_ray.models.layout import ModelLayout
from arena_ray.models.message import Message
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.training import head, loop
from arena_ray.training.batches import micro_batches, rows_of_step
from arena_ray.training.learner import StoppedError
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update
from arena_ray.updates.variants import Interpolate

BATCH = tiny.transcripts()


def step(learner, rate=1e-2):
    return update(learner, [Batch.of(BATCH)], rate)


def quietly(*_):
    pass


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("budget", [1, 100, 10_000])
def test_loss_and_gradient_are_stock_transformers_whatever_the_micro_batches(base, budget, recompute, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, tiny.DEVICE.type, 7 * tiny.VOCABULARY)
    width = max(len(one.tokens) for one in BATCH)
    tokens, labels = torch.full((8, width), tiny.END), torch.full((8, width), -100)
    for row, one in enumerate(BATCH):
        tokens[row, : len(one.tokens)] = torch.tensor(one.tokens)
        labels[row, one.supervised] = tokens[row, one.supervised]
    reference = tiny.stock(base)
    (loss := reference(tokens, labels=labels).loss).backward()
    learner = tiny.learner(
        base, "full", Sft(micro_batch_tokens=budget, max_grad_norm=1e9, gradient_checkpointing=recompute)
    )
    monkeypatch.setattr(learner.optimizer, "zero_grad", quietly)
    assert step(learner)["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert all(layer.gradient_checkpointing == recompute for layer in learner.model.model.layers)
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(learner.model.get_parameter(name).grad.cpu(), parameter.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_each_method_trains_alike_on_the_kernel_that_real_models_are_large_enough_for(
    families, name, recompute, monkeypatch
):
    def steps(smallest):
        monkeypatch.setattr(kernels, "USES_ONEDNN", torch.backends.mkldnn.is_available())
        monkeypatch.setattr(kernels, "_MIN_WEIGHT_SIZE", smallest)
        torch.manual_seed(0)
        learner = tiny.learner(families["qwen2"], name, Sft(gradient_checkpointing=recompute), updates=8)
        return [found[key] for found in (step(learner, 1e-3) for _ in range(3)) for key in ("loss", "grad_norm")]

    assert steps(smallest=0) == pytest.approx(steps(smallest=2**30), rel=1e-3)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("name", "options"), [("lora", {}), ("oft", {}), ("oft", {"exact": True}), ("dora", {})])
def test_in_bf16_an_adapters_gradient_is_stock_pefts_in_fp32(families, name, options, recompute, monkeypatch):
    settings = Sft(dtype="bfloat16", max_grad_norm=1e9, gradient_checkpointing=recompute)
    learner, reference = tiny.learner(families["qwen2"], name, settings, **options), tiny.stock(families["qwen2"])
    learner.method.prepare(reference, 1)
    learner.model.load_state_dict(tiny.perturb(reference).state_dict())
    loss = sum(
        -reference(torch.tensor([one.tokens]))
        .logits[0]
        .log_softmax(-1)[[x - 1 for x in one.supervised], one.tokens[one.spans[0][0] :]]
        .sum()
        for one in BATCH
    ) / sum(len(one.supervised) for one in BATCH)
    loss.backward()
    monkeypatch.setattr(learner.optimizer, "zero_grad", quietly)
    assert step(learner)["loss"] == pytest.approx(loss.item(), rel=2e-3)
    for key, parameter in learner.optimizer.parameters.items():
        expected = reference.get_parameter(key).grad
        assert (parameter.grad.cpu() - expected).norm() < 0.06 * expected.norm(), key


@pytest.mark.parametrize("seed", range(20))
def test_dealing_covers_every_sequence_once_within_the_budget(seed):
    draw = random.Random(seed)
    sequences = [tuple(draw.choices(range(3), k=draw.randint(1, 40))) for _ in range(draw.randint(0, 30))]
    dealt = micro_batches(sequences, 32, draw.randint(1, 5))
    assert len(set(map(len, dealt))) == 1
    assert sorted(index for passes in dealt for batch in passes for index in batch) == list(range(len(sequences)))
    for batch in (batch for passes in dealt for batch in passes if len(batch) > 1):
        assert len({sequences[index][: n + 1] for index in batch for n in range(len(sequences[index]))}) <= 32


def test_an_epoch_takes_each_row_once_and_drops_the_partial_batch():
    first, second = (
        [row for step in steps for row in rows_of_step(step, 14, 4, 0)] for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert len(set(first)) == len(set(second)) == 12 and first != second
    assert Sft().total_steps(50_000) == 780 and Sft().total_steps(23_493) == 364


def test_the_rate_warms_up_and_falls_as_a_cosine():
    rates = [Sft(lr=1.0).rate(step, 20) for step in range(1, 21)]
    assert rates[:3] == [0.5, 1.0, 1.0] and rates[11] == pytest.approx(0.5) and 0 < rates[-1] < 0.01


TRAINED = {
    "oft": {"oft_R"},
    "adalora": {"lora_A", "lora_B", "lora_E"},
    "dora": {"lora_A", "lora_B", "lora_magnitude_vector"},
    "miss": {"miss_block"},
    "vera": {"vera_lambda_b", "vera_lambda_d"},
    "ia3": {"ia3_l"},
    "keeplora": {"lora_B"},
} | dict.fromkeys(("lora", "pissa", "milora"), frozenset({"lora_A", "lora_B"}))


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), ("qwen2", "bfloat16"), ("qwen3", "float32")])
@pytest.mark.parametrize("name", METHODS)
def test_each_method_starts_at_the_base_trains_its_own_tensors_in_fp32_and_learns(families, family, dtype, name):
    learner = tiny.learner(families[family], name, Sft(dtype=dtype), updates=8)
    parameters = learner.optimizer.parameters
    first = {key: x.detach().clone() for key, x in parameters.items()}
    assert learner.trainable_params == learner.method.count(
        ModelLayout.of_config(Source(str(families[family])).config())
    )
    if name != "full":
        assert {key.split(".")[5] for key in parameters} == TRAINED[name] and len(parameters) == 14 * len(TRAINED[name])
    expected = tiny.stock_logprobs(tiny.stock(families[family]), BATCH[1].tokens)[-40:]
    torch.testing.assert_close(
        learner.logprobs([BATCH[1]]).cpu(), expected, atol=1e-4 if dtype == "float32" else 0.1, rtol=0
    )
    losses = [step(learner, 2e-4)["loss"] for _ in range(2)]  # too small a step for a scale of 1 in bf16
    assert all(
        x.dtype == torch.float32 and not torch.equal(x, first[key])
        for key, x in parameters.items()
        if "lora_E" not in key
    )
    assert all(x.dtype == torch.float32 for _, x in learner.optimizer.moments())
    assert [step(learner, 2e-2)["loss"] for _ in range(6)][-1] < losses[0] - 0.01  # well above the noise of bf16


@pytest.mark.parametrize(("name", "part"), [("pissa", slice(0, 4)), ("milora", slice(-4, None))])
def test_pissa_and_milora_start_from_their_end_of_the_spectrum(base, name, part):
    layer = tiny.learner(base, name).model.model.layers[0].mlp.up_proj
    u, s, vt = torch.linalg.svd(
        Weights.of_model(base)["model.layers.0.mlp.up_proj.weight"].double(), full_matrices=False
    )
    torch.testing.assert_close(
        layer.get_delta_weight("default").double().cpu(), (u * s)[:, part] @ vt[part], atol=1e-5, rtol=0
    )


def test_adaloras_penalty_is_pefts_and_reaches_the_gradients(base):
    learners = [tiny.learner(base, "adalora", orthogonality=weight) for weight in (0.0, 0.5)]
    reference = peft.get_peft_model(
        tiny.stock(base),
        peft.AdaLoraConfig(init_r=6, target_r=4, total_step=9, target_modules=tiny.MODULES, task_type="CAUSAL_LM"),
    )
    reference.base_model.model.load_state_dict(learners[1].model.state_dict())
    penalty = reference(tiny.TOKENS, labels=tiny.TOKENS).loss - tiny.stock(base)(tiny.TOKENS, labels=tiny.TOKENS).loss
    without, with_it = map(step, learners)
    assert (
        with_it["penalty"] == pytest.approx(penalty.item(), rel=1e-4)
        and with_it["grad_norm"] > 1.5 * without["grad_norm"]
    )


def interrupted(ready, at):
    def stop(step, *_):
        if step == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ready.train(stop)


@pytest.mark.parametrize("name", [*METHODS, "own_method:RandomRow"])
def test_a_resumed_run_is_an_unbroken_one_and_its_checkpoint_is_the_live_model(base, tmp_path, name, monkeypatch):
    """Dropout is on. An epoch has four steps, so the states lie within an epoch and at the end of one."""
    described = tiny.sweep(base, tmp_path, methods=[{"name": name, **tiny.SETTINGS.get(name, {})}])
    (whole,), (broken,) = (
        tiny.runs(described, tmp_path / x, "train.checkpoint_every=2", "train.steps=10") for x in "ab"
    )
    learners, make = [], loop.new_learner
    monkeypatch.setattr(loop, "new_learner", lambda *arguments: learners.append(make(*arguments)) or learners[-1])
    whole.train()
    for at in (3, 4, 9):
        interrupted(broken, at)
        assert broken.store.names(f"resume/{broken.run.key}") == [f"{at // 2 * 2:09}"]
    resumed = []
    broken.train(lambda step, *_: resumed.append(step))
    assert resumed == [9, 10] and not broken.store.names("resume")
    assert tiny.distance(tiny.weights(whole.checkpoint()), tiny.weights(broken.checkpoint())) < 1e-6
    torch.manual_seed(99)
    apply_variant(model := tiny.stock(base), location := whole.checkpoint().source.location)
    learners[0].model.eval()
    expected = learners[0].logprobs([BATCH[1]]).cpu()
    torch.testing.assert_close(tiny.stock_logprobs(model, BATCH[1].tokens)[-40:], expected, atol=1e-4, rtol=0)
    if name in METHODS:
        loaded = tiny.stock(location) if name == "full" else peft.PeftModel.from_pretrained(tiny.stock(base), location)
        torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model), atol=1e-4, rtol=0)
    if name == "adalora":
        ranks = [len(update.a) for update in broken.checkpoint().updates().values()]
        assert sum(ranks) == 4 * 14 and len(set(ranks)) > 1
    assert export(location, tmp_path / "out", alpha=0.5).is_dir()


def test_a_base_model_learns_to_stop_with_its_own_eos(tmp_path):
    base = tiny.save_model(tmp_path / "base", instruct=False, tied=False)
    data = tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": "say 100", "response": "yes"}] * 4)
    (ready,) = tiny.runs(tiny.sweep(base, tmp_path, data=data), tmp_path / "store", "train.steps=30")
    ready.train()
    engine, renderer = TransformersEngine(EngineSetup(str(base))), Renderer(ready.run.chat)
    engine.load(ready.checkpoint().merge(Interpolate()), "tuned")
    (reply,) = engine.generate([Request(renderer.prompt([Message("user", "say 100")]), 12, renderer.stop)])
    assert reply.tokens[3:] == (tiny.EOS,) and not reply.truncated


def test_rows_past_the_limit_are_dropped_unless_over_a_tenth_are(base, tmp_path):
    rows = [{"prompt": f"say {100 + n}", "response": "7" + "." * n} for n in range(16)]  # of 15 + n tokens
    described = tiny.sweep(base, tmp_path, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    (ready,) = tiny.runs(described, tmp_path / "store", "train.max_length=29")
    assert len(ready.rows()) == 15
    with pytest.raises(InputError, match="2 of its 16 rows are longer"):
        tiny.runs(described, tmp_path / "store", "train.max_length=28")


def test_a_loss_that_is_not_finite_stops_the_run_with_no_checkpoint(base, tmp_path):
    (ready,) = tiny.runs(tiny.sweep(base, tmp_path, methods="oft"), tmp_path / "store", "train.lr=1e12")
    with pytest.raises(StoppedError, match="diverged"):
        ready.train()
    assert not ready.is_done()


def test_one_of_our_checkpoints_refuses_another_base(base, tmp_path):
    (ready,) = tiny.runs(tiny.sweep(base, tmp_path), tmp_path / "store", "train.steps=1")
    ready.train()
    with pytest.raises(InputError, match="does not hold the weights"):
        Checkpoint.open(ready.checkpoint().source.location, str(tiny.save_model(tmp_path / "other", seed=5))).verify()


def test_steps_go_on_while_a_state_is_uploaded_and_a_run_resumes_from_it(base, tmp_path, s3, monkeypatch):
    """The upload of the fourth step's state cannot end before the sixth step has."""
    described = tiny.sweep(base, tmp_path)
    (ready,), (unbroken,) = (tiny.runs(described, x, "train.checkpoint_every=4") for x in (s3, tmp_path / "unbroken"))
    sixth, copy, steps = threading.Event(), pyarrow.fs.copy_files, []

    def held_copy(*arguments, **options):
        assert sixth.wait(60)
        copy(*arguments, **options)

    def stop_at_the_sixth(step, *_):
        if step == 6:
            sixth.set()
            raise KeyboardInterrupt

    monkeypatch.setattr(pyarrow.fs, "copy_files", held_copy)
    with pytest.raises(KeyboardInterrupt):
        ready.train(stop_at_the_sixth)
    ready.train(lambda step, *_: steps.append(step))
    unbroken.train()
    assert steps == list(range(5, 13)) and not ready.store.sizes("resume")
    assert tiny.distance(tiny.weights(ready.checkpoint()), tiny.weights(unbroken.checkpoint())) < 1e-6
