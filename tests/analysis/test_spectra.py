import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.ndimage import uniform_filter1d

import tiny
from arena_ray.analysis import drift
from arena_ray.analysis.spectra import spectrum, stable_rank
from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.methods import METHODS
from arena_ray.models.chat import Renderer
from arena_ray.store.files import Store
from arena_ray.updates import Dense, LowRank
from arena_ray.updates.basis import Basis
from arena_ray.work.decompose import Decomposition, read_spectra
from arena_ray.work.probe import Probing
from arena_ray.work.train import KeyedCheckpoint

MODULES = [f"model.layers.1.{name}" for name in ("self_attn.q_proj", "mlp.up_proj", "mlp.down_proj")]


def spectra_of(store, key, checkpoint, modules):
    tiny.run(store, [Decomposition(KeyedCheckpoint(key, checkpoint), "base", module) for module in modules])
    return [vars(found) for found in read_spectra(store, key, modules)]


@pytest.mark.parametrize("name", [*METHODS, "own_method:RandomRow"])
def test_profiles_match_a_dense_computation_in_float64(base, tmp_path, name):
    (ready,) = tiny.runs(
        tiny.sweep(base, tmp_path, methods=[{"name": name, **tiny.SETTINGS.get(name, {})}]),
        tmp_path / "s",
        "train.lr=5e-3",
    )
    ready.train()
    found = spectra_of(ready.store, "key", ready.checkpoint(), MODULES)
    assert [row["module"] for row in found] == MODULES
    for row in found:
        weight = ready.checkpoint().base_weights()[key := f"{row['module']}.weight"].double()
        tuned = ready.checkpoint().updates()[key].apply(weight).numpy()
        delta, (u, _, vt) = tuned - weight.numpy(), np.linalg.svd(weight.numpy(), full_matrices=False)
        for profile, expected in (
            ("retention", np.abs(np.diag(u.T @ delta @ vt.T))),
            ("energy", np.linalg.norm(delta @ vt.T, axis=0)),
        ):
            assert np.linalg.norm(row[profile] - expected) < 1e-3 * np.linalg.norm(expected)
            fluctuation = np.abs(expected - uniform_filter1d(expected, 5, mode="mirror")).mean()
            assert row[f"{profile}_fluctuation"] == pytest.approx(fluctuation, rel=1e-3)
            assert row[f"{profile}_relative_fluctuation"] == pytest.approx(fluctuation / expected.mean(), rel=1e-3)
        if delta.any():
            assert row["stable_rank"] == pytest.approx(
                (np.linalg.norm(delta) / np.linalg.norm(delta, 2)) ** 2, rel=1e-3
            )
        if name == "oft":  # against a second decomposition
            np.testing.assert_allclose(
                row["sva"], np.abs((vt * np.linalg.svd(tuned, full_matrices=False)[2]).sum(1)), atol=1e-3
            )
        assert (row["sva"] is None) == (name != "oft")


def test_a_base_is_decomposed_once_and_a_low_rank_update_never_becomes_dense(base, tmp_path, monkeypatch):
    tiny.stock_checkpoint(base, tmp_path / "lora", "lora", target_modules=["q_proj"])
    store, checkpoint = Store(str(tmp_path / "store")), Checkpoint.open(str(tmp_path / "lora"))
    monkeypatch.setattr(LowRank, "delta", None)
    (first,) = spectra_of(store, "first", checkpoint, MODULES)
    monkeypatch.setattr(Basis, "of", None)
    np.testing.assert_equal(spectra_of(store, "second", checkpoint, MODULES[:1]), [first])


@pytest.mark.parametrize(
    ("shape", "scale"),
    [*((shape, scale) for shape in ((40, 90), (700, 300)) for scale in (1e-8, 1e3)), ((1000, 1000), 1)],
)
def test_stable_rank_is_right_for_any_spectrum(shape, scale):
    noise = torch.randn(shape, generator=torch.manual_seed(0))
    u, _, vt = torch.linalg.svd(noise, full_matrices=False)
    index = torch.arange(min(shape))
    spectra = (index == 0, index < 3, index >= 0, 1 - 1e-3 * index, 0.9**index, 1 + 0.01 * (index == 0))
    for matrix in (noise, *(u * values @ vt for values in spectra), torch.eye(*shape)):
        squares = np.linalg.svd(scale * matrix.double().numpy(), compute_uv=False) ** 2
        assert stable_rank(scale * matrix, squares.sum()) == pytest.approx(squares.sum() / squares[0], rel=1e-4)


def test_a_singular_weight_still_has_an_orthonormal_basis():
    basis = Basis.of(weight := torch.randn(20, 3, generator=torch.manual_seed(0)) @ torch.ones(3, 12))
    torch.testing.assert_close(
        [basis.u.T @ basis.u, basis.u * basis.s @ basis.v.T], [torch.eye(12), weight], atol=1e-5, rtol=0
    )


def test_each_mode_is_reached_by_the_update_that_it_describes():
    torch.manual_seed(0)
    basis = Basis.of(weight := torch.randn(256, 256))
    spikes = basis.u.roll(7, 1) * (torch.arange(256) % 9 == 0) @ basis.v.T
    deltas = [
        torch.randn(256, 256),
        0.01 * weight + 5 * spikes,
        0.01 * weight,
        torch.randn(256, 4) @ torch.randn(4, 256),
    ]
    assert [spectrum(Dense(lambda w, d=d: w + d), weight, basis, "module").mode for d in deltas] == list("ABCD")


@pytest.mark.parametrize("shape", [(40, 8), (8, 40)])
def test_geometry_measures_match_their_definitions_and_ignore_a_rotation(shape):
    torch.manual_seed(0)
    x, y = torch.randn(2, *shape, dtype=torch.float64)
    a, b = ((z - z.mean(0)).numpy() for z in (x, x + y))
    assert drift.procrustes_residual(x, x + y) == pytest.approx(
        np.linalg.norm(b @ orthogonal_procrustes(b, a)[0] - a) / np.linalg.norm(a)
    )
    assert drift.cka(x, x + y) == pytest.approx(
        np.linalg.norm(a.T @ b) ** 2 / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)
    )
    cosines = [torch.cosine_similarity(z[:, None], z[None], dim=-1) for z in (x, x + y)]
    assert drift.gram_distortion(x, x + y) == pytest.approx(float((cosines[1] - cosines[0]).norm() / cosines[0].norm()))
    turned = x @ torch.linalg.qr(torch.randn(shape[1], shape[1], dtype=torch.float64)).Q
    assert [f(x, turned) for f in (drift.procrustes_residual, drift.gram_distortion, drift.cka)] == pytest.approx(
        [0, 0, 1], abs=1e-6
    )


@torch.no_grad()
def test_the_probes_kl_and_drift_are_those_of_stock_models(base, tmp_path):
    live, start = tiny.stock_checkpoint(base, tmp_path / "lora", "lora"), tiny.stock(base)
    described = tiny.sweep(base, tmp_path, methods=[], checkpoints=[str(tmp_path / "lora")], variants="interpolate")
    settings = "eval.probe_prompts=1", "eval.probe_tokens=5", "analysis.layers=[1]"
    store, plan = tiny.prepared(described, tmp_path / "s", *settings)
    (probing,) = tiny.run(store, tiny.pieces(plan, Probing))
    found, prompt = store.read_json(probing.name)["measures"], probing.probes.prompts["general"][0]
    tokens = start.generate(torch.tensor([Renderer(probing.model.chat).prompt(prompt)]), max_new_tokens=5)[:, :-1]
    inputs = []
    start.model.layers[1].mlp.down_proj.register_forward_pre_hook(
        lambda module, arguments: inputs.append(arguments[0][0, 1:])
    )
    p, q = (torch.distributions.Categorical(logits=model(tokens).logits[0, -5:]) for model in (start, live))
    assert found["kl_general"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-3)
    delta = live.base_model.model.model.layers[1].mlp.down_proj.get_delta_weight("default")
    assert found["drift_general"] == pytest.approx((inputs[0] @ delta.T).norm(dim=1).square().mean().item(), rel=1e-3)
