"""What is left of an update in 16 bits, and that engines and exports hold the same weights."""

import shlex

import pytest
import torch

import tiny
from arena_ray import apply_variant, export, read_updates
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.report.recommendation import export_command
from arena_ray.training.settings import Grpo
from arena_ray.training.weight_sync import Link, Policy
from arena_ray.updates import merge
from arena_ray.updates.merge import Merge
from arena_ray.updates.rounding import dither, round_stochastically
from arena_ray.updates.update import EXACT
from arena_ray.updates.variants import Interpolate
from arena_ray.work.engines import EngineSpec
from arena_ray.work.generator import Generator

FORMS = ["lora", "dora", "oft", "ia3", "vera", "full"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Qwen2.5's size of weight, and enough of them for a share to be steady."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "initializer_range": 0.02}
    return tiny.save_model(tmp_path_factory.mktemp("wide"), dtype=torch.bfloat16, **shape)


def flat(tensors, names):
    return torch.cat([tensors[name].detach().cpu().double().flatten() for name in names])


def share(served, true):
    return float(served @ true / (true @ true))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_value_becomes_one_of_its_neighbours_and_is_their_mean(dtype):
    sizes = torch.tensor([1e-7, 3e-5, 0.02, 0.9999, 1.0, 175.3], dtype=torch.float64)
    values = torch.cat([sizes, -sizes])[:, None].expand(-1, 20_000).contiguous()
    rounded = round_stochastically(values, dither("a", range(12), 20_000, EXACT), dtype)
    low, high = rounded.amin(1), rounded.amax(1)
    assert (low <= values[:, 0]).all() and (values[:, 0] <= high).all() and torch.nextafter(low, high).equal(high)
    assert ((rounded.double().mean(1) - values[:, 0]).abs() <= 0.02 * (high - low).double()).all()
    held = torch.cat([rounded, torch.zeros_like(rounded)])
    assert round_stochastically(held.double(), dither("b", range(24), 20_000, EXACT), dtype).equal(held)


def test_the_random_numbers_follow_from_name_and_index_alone():
    whole = dither("model.norm.weight", range(300), 200, EXACT)
    assert dither("model.norm.weight", range(7, 9), 5, EXACT).equal(whole[7:9, :5])
    assert whole[7, 3].item() == 0.8771744571859017  # stored scores and later exports must meet the same numbers
    neighbours = [whole[:-1, :-1], whole[1:, :-1], whole[:-1, 1:], dither("other", range(299), 199, EXACT)]
    assert (torch.stack([x.flatten() for x in neighbours]).corrcoef() - torch.eye(4)).abs().max() < 0.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [3e-6, 1.5e-5, 1e-3])
@pytest.mark.parametrize("name", FORMS)
def test_an_update_of_any_size_survives(wide, tmp_path, name, size, dtype):
    tiny.stock_checkpoint(wide, tmp_path, name)
    base, updates = Weights.of_model(wide), read_updates(tmp_path, base=wide)
    whole = flat({key: update.delta(base[key].double()) for key, update in updates.items()}, updates)
    alpha = size / float(whole.square().mean().sqrt())
    merged = Merge(base, {key: update.scale(alpha) for key, update in updates.items()}, dtype, tiny.DEVICE)
    served = flat(dict(merged), updates) - flat({key: base[key].to(dtype) for key in updates}, updates)
    assert 0.9 < share(served, alpha * whole) < 1.1
    assert merged.kept == pytest.approx(share(served, alpha * whole))
    assert merged.rounding_error == pytest.approx(float((served - alpha * whole).norm() / (alpha * whole).norm()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FORMS)
def test_a_merge_in_pieces_is_the_merge_in_one(families, tmp_path, name, dtype, monkeypatch):
    tiny.stock_checkpoint(families["qwen2"], tmp_path, name)
    checkpoint = Checkpoint.open(str(tmp_path), str(families["qwen2"]))
    whole = dict(checkpoint.merge(Interpolate(alpha=0.3), dtype))
    monkeypatch.setattr(merge, "PIECE_VALUES", 50)
    pieces = dict(checkpoint.merge(Interpolate(alpha=0.3), dtype, tiny.DEVICE))
    assert tiny.distance(whole, pieces) <= (1e-6 if dtype == torch.float32 else 0)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_rollouts_come_from_a_small_update_and_its_share_is_logged(wide, name):
    learner, base = tiny.learner(wide, name, Grpo(dtype="bfloat16")), Weights.of_model(wide)
    tiny.perturb(learner.model, 3e-6 if name == "full" else 2e-5)
    sampler = Generator(EngineSpec("transformers", "bfloat16", Source(str(wide)), True, 512))
    policy = Policy(learner, base, torch.bfloat16)
    sent = Link(sampler).send(policy.calls("1", in_disk_form=False))
    if name == "full":
        true = {key: tuned.cpu().double() - base[key] for key, tuned in learner.optimizer.weights()}
    else:
        layers = [(key, layer) for key, layer in learner.model.named_modules() if hasattr(layer, "lora_A")]
        true = {f"{key}.weight": layer.get_delta_weight("default") for key, layer in layers}
    found = share(flat(sampler.engine.model.state_dict(), true) - flat(base, true), flat(true, true))
    assert 0.9 < found < 1.1 and sent.get("update_kept", policy.kept) == pytest.approx(found, rel=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("variant", ["{name: interpolate, alpha: 0.123456789}", "min_rho"])
def test_the_printed_command_writes_the_weights_that_the_engine_scored(wide, tmp_path, cli, variant, dtype):
    tiny.stock_checkpoint(wide, tmp_path / "tuned", "oft", size=0.002)
    described = tiny.sweep(wide, tmp_path, methods=[], checkpoints=[str(tmp_path / "tuned")], engine_dtype=dtype)
    store, plan = tiny.prepared(described, tmp_path / "store", f"variants=[{variant}]")
    model = plan.trials[0].work[0].model
    (generator := Generator(model.engine)).load(model)
    results, _ = tiny.swept(described, tmp_path / "store", f"variants=[{variant}]")
    command = export_command(store, plan, results.rows[1])
    assert cli(*shlex.split(command)[1:])[0] == 0
    scored, written = dict(generator.engine.model.named_parameters()), Weights.of_model(tmp_path / command.split()[-1])
    assert {x.dtype for x in written.values()} == {getattr(torch, dtype)}
    assert tiny.distance(scored, dict(written)) <= (1e-7 if tiny.GPU and dtype == "float32" else 0)


def test_a_loaded_bf16_model_is_given_the_exports_weights(wide, tmp_path):
    tiny.stock_checkpoint(wide, tmp_path / "tuned", "lora", size=1e-4)
    apply_variant(model := tiny.stock(wide).bfloat16(), tmp_path / "tuned", alpha=0.5)
    written = Weights.of_model(export(tmp_path / "tuned", tmp_path / "out", alpha=0.5))
    assert tiny.distance(dict(model.named_parameters()), dict(written)) == 0
