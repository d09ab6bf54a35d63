"""A step, a merge and a spectrum, each held against a plain computation in fp32 or better, and timed."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from arena_ray.analysis.spectra import spectrum
from arena_ray.doctor.finding import Measured
from arena_ray.doctor.specimen import random_model, random_rows, seconds_of
from arena_ray.errors import ArenaError
from arena_ray.methods import Method
from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import default_device, make_ready
from arena_ray.models.weights import Weights
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Train
from arena_ray.training.sft import Batch, update
from arena_ray.updates import LowRank
from arena_ray.updates.basis import Basis
from arena_ray.updates.merge import Merge

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05, "float16": 0.05}  # in nats a token, and of a gradient's norm
MOST_TOKENS = {"cuda": 8192, "cpu": 256}
TIMED_STEPS = 3


def require_close(what: str, gap: float, tolerance: float) -> None:
    if not gap <= tolerance:
        raise ArenaError(f"{what} by {gap:.2g}, where rounding explains {tolerance:g}")


def new_learner(method: Method, settings: Train, zero: int = 0) -> Learner:
    model = random_model(dtype=method.weights_dtype(settings.dtype))
    return Learner(make_ready(model), method.for_rl(), settings, 1 + TIMED_STEPS, zero)


def step(learner: Learner, rows: Sequence[Transcript], rate: float = 1e-4) -> dict[str, float]:
    return update(learner, [Batch.of(rows)], rate)


def _stock_logprobs(model: Any, row: Transcript) -> Tensor:
    tokens = torch.tensor(row.tokens, device=model.device)
    logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
    return logprobs[row.spans[0][0] - 1 :, 0]


def check_training(method: Method, settings: Train, zero: int = 0) -> Measured:
    """Against stock transformers and peft, a row at a time. Every rank of a process group calls this together."""
    learner = new_learner(method, settings, zero)
    reference = random_model()
    learner.method.prepare(reference, 1)
    tokens = min(settings.pass_tokens(auto=8192), MOST_TOKENS[reference.device.type])

    def batch(number: int, passes: int) -> list[Transcript]:
        seeds = range(number * passes, (number + 1) * passes)
        return [row for seed in seeds for row in random_rows(tokens, reference.config.vocab_size, seed)]

    step(learner, batch(0, learner.ranks.size), rate=1e-3)  # an adapter that has not moved hides its mistakes
    for name, tensor in learner.optimizer.weights():
        reference.get_parameter(name).data.copy_(tensor)
    rows = batch(-1, 1)
    tolerance = TOLERANCES[settings.dtype]
    expected = torch.cat([_stock_logprobs(reference, row) for row in rows])
    expected.mean().backward()
    norm = float(torch.nn.utils.get_total_norm([x.grad for x in reference.parameters() if x.grad is not None]))
    gap = float((learner.logprobs(rows) - expected.detach()).abs().mean())
    require_close("log-probabilities differ from stock transformers'", gap, tolerance)
    require_close(
        "the gradient's norm differs from stock peft's", abs(step(learner, rows)["grad_norm"] / norm - 1), tolerance
    )

    batches = [batch(number, learner.ranks.size) for number in range(1, 1 + TIMED_STEPS)]
    seconds = sum(seconds_of(partial(step, learner, rows)) for rows in batches)
    rate = sum(len(row.tokens) for rows in batches for row in rows) / seconds
    flops = method.flops_per_weight * learner.layout.parameters * rate / learner.ranks.size
    return Measured(f"{rate:,.0f} tokens/s, {flops / 1e12:.3g} TFLOP/s a worker", flops)


def _small_updates(base: Weights) -> dict[str, LowRank]:
    """Of about a thousandth of each weight, which rounding to the nearest bf16 would halve."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    shapes = {name: shape for name, shape in base.shapes.items() if name.endswith("proj.weight")}
    return {
        name: LowRank(draw(rows, 8), draw(8, inputs), 3e-4 * inputs**-0.5) for name, (rows, inputs) in shapes.items()
    }


def check_merge(folder: Path, dtype: str) -> Measured:
    """The device must serve all of a small update, and the same weights that an export on a CPU writes."""
    base = Weights.of_model(folder)
    merged: dict[str, Tensor] = {}
    merge_on = partial(Merge, base, {**_small_updates(base)}, getattr(torch, dtype))
    merge = merge_on(default_device())
    seconds = seconds_of(lambda: merged.update(merge))
    require_close("the share of the update that is served differs from 1", abs(merge.kept - 1), 0.1)
    gap = max(float((merged[name].cpu() - tensor).abs().max()) for name, tensor in merge_on())
    require_close("a weight differs from its export", gap, 1e-6 if dtype == "float32" else 0)
    values = sum(tensor.numel() for tensor in merged.values())
    return Measured(f"{values / 1e6 / seconds:,.0f} M weights/s, {merge.kept:.1%} of the update kept in {dtype}")


def check_spectrum(folder: Path) -> Measured:
    base = Weights.of_model(folder)
    spectra = []
    name = "model.layers.0.mlp.down_proj.weight"
    weight = base[name].to(default_device()).float()
    update = _small_updates(base)[name]
    seconds = seconds_of(lambda: spectra.append(spectrum(update, weight, Basis.of(weight), name)))
    right = torch.linalg.svd(weight.double(), full_matrices=False).Vh
    expected = (update.delta(weight.double()) @ right.T).norm(dim=0).cpu()
    gap = float((torch.tensor(spectra[0].energy) - expected).norm() / expected.norm())
    require_close("the energy differs from that of a float64 SVD", gap, 1e-3)
    return Measured(f"{seconds:.2g} s for a weight of {weight.shape[0]} x {weight.shape[1]}")
