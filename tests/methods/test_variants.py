import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from arena_ray import InputError, read_updates
from arena_ray.models.layout import layer_of
from arena_ray.models.weights import Weights
from arena_ray.updates.variants import BlockDrop, LayerDrop, MinRho, SafeRho

GROWTH = [1.0, 0.0, 0.6, 1.5, 2.0, 3.0, 4.0]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("deep"), layers=7)


def uneven(base, folder, name):
    tiny.stock_checkpoint(base, folder, name, size=0.004)
    return {
        key: x.turn(GROWTH[layer]) if (layer := layer_of(key)) is not None else x
        for key, x in read_updates(folder, base=base).items()
    }


def rho(updates, base, rotates):
    """From dense matrices, in float64."""
    found = [[] for _ in GROWTH]
    for name, update in updates.items():
        if name.endswith("proj.weight"):
            weight = base[name].double()
            identity = torch.eye(weight.shape[1], dtype=torch.float64)
            turned = 1 - update.apply(identity).trace() / len(identity) if rotates else None
            found[layer_of(name)].append(
                turned if rotates else update.delta(weight).norm() ** 2 / (2 * weight.norm() ** 2)
            )
    return torch.tensor(found).mean(1)


@pytest.mark.parametrize("name", ["oft", "lora", "dora", "ia3", "full"])
def test_ioft_brings_every_layer_that_moved_to_its_reference(deep, tmp_path, name):
    updates, base = uneven(deep, tmp_path, name), Weights.of_model(deep)
    before = rho(updates, base, name == "oft")
    for variant, reference in ((SafeRho(), before[:5].mean()), (MinRho(), before[before > 0].min())):
        after = rho(variant.apply(updates, base), base, name == "oft")
        torch.testing.assert_close(after, reference * (before > 0), rtol=0.02, atol=0)
    shrunk = rho(SafeRho(only_shrink=True).apply(updates, base), base, name == "oft")
    torch.testing.assert_close(shrunk, before.clamp(max=before[:5].mean()), rtol=0.02, atol=0)


def test_block_drop_zeroes_a_seeded_fraction_and_rescales_nothing(deep, tmp_path):
    tiny.stock_checkpoint(deep, tmp_path, "oft")
    updates = read_updates(tmp_path)
    whole = torch.cat([x.generator for x in updates.values()])
    first, again, other = (
        torch.cat([x.generator for x in BlockDrop(p=0.2, seed=s).apply(updates, {}).values()]) for s in (0, 0, 1)
    )
    kept = first.any(1)
    assert float(kept.float().mean()) == pytest.approx(0.8, abs=0.02)
    assert torch.equal(first[kept], whole[kept]) and torch.equal(first, again) and not torch.equal(first, other)
    assert BlockDrop(p=0.2).suited(rotates=False) is None


def test_layer_drop_includes_both_ends(deep, tmp_path):
    tiny.stock_checkpoint(deep, tmp_path, "oft")
    kept = LayerDrop(layers="2-4").apply(read_updates(tmp_path), Weights.of_model(deep))
    assert set(map(layer_of, kept)) == {0, 1, 5, 6}
    with pytest.raises(InputError, match="0-6"):
        LayerDrop(layers="5-7").check(7)


@pytest.mark.parametrize("name", ["oft", "lora"])
def test_strengths_convert_no_weight_of_the_base_to_float64(base, tmp_path, name):
    tiny.stock_checkpoint(base, tmp_path, name, size=0.004)
    updates, weights, sizes = read_updates(tmp_path, base=base), Weights.of_model(base), [0]

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, options=None):
            result = function(*arguments, **options or {})
            sizes.append(result.numel() if getattr(result, "dtype", None) == torch.float64 else 0)
            return result

    with Watching():
        SafeRho().apply(updates, weights)
    assert 0 < max(sizes) < weights["model.layers.0.self_attn.k_proj.weight"].numel()
