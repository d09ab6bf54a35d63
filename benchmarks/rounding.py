"""Ways of serving an update in 16 bits, by the KL from the fp32 point, on adapters trained as in `lora_vs_oft`."""

import torch

from arena_ray.analysis.drift import divergence
from arena_ray.methods import METHODS
from arena_ray.models.decoder import default_device, hidden_states, load_decoder, logits
from arena_ray.models.packing import Pack
from arena_ray.models.weights import Weights
from arena_ray.tasks.loading import Task
from arena_ray.tasks.task import DataSettings
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.training.sft import Batch, update
from arena_ray.updates import Dense
from arena_ray.updates.merge import Merge
from benchmarks import inputs

RATES, STEPS, BATCH = {"lora": 2e-3, "oft": 4e-4}, 16, 8
SIZES = (1e-3, 2.5e-4, 1.5e-5, 3e-6)  # rms: SFT's update, a quarter of it, and two of GRPO's size
DTYPES = ("bfloat16", "float16")


def nearest(base, name, change, dtype):
    return (base[name].float() + change).to(dtype)


def enlarged(base, name, change, dtype):
    """To nearest, with the update enlarged until all of it survives. No rounding that keeps it all is closer."""
    weight, sample = base[name].float().flatten()[::13], change.flatten()[::13]
    low, high = -1, 9
    for _ in range(12):
        middle = (low + high) / 2
        served = (weight + 2**middle * sample).to(dtype) - weight
        low, high = (low, middle) if served @ sample >= sample @ sample else (middle, high)
    return nearest(base, name, 2**high * change, dtype)


def stochastic(base, name, change, dtype):
    return Merge(base, {}, dtype).tensor(name, Dense.ending_at(base[name].double() + change))


def trained_changes(method, rows, base):
    torch.manual_seed(0)
    settings, model = Sft(lr=RATES[method]), load_decoder(inputs.folder(), torch.float32, default_device())
    learner = Learner(model, METHODS[method](), settings, STEPS)
    for step in range(1, STEPS + 1):
        update(learner, [Batch.of(rows[(step - 1) * BATCH : step * BATCH])], settings.rate(step, STEPS))
    updates = learner.method.read(learner.method.snapshot(model), base)
    return {name: update.delta(base[name].float()).detach() for name, update in updates.items()}


@torch.no_grad()
def reply_logprobs(model, weights, rows):
    model.load_state_dict(weights, strict=False)
    pack = Pack([row.tokens for row in rows], model.device)
    slots = torch.cat([path[row.spans[0][0] - 1 : -1] for path, row in zip(pack.paths, rows, strict=True)])
    return logits(model.config, hidden_states(model, pack)[slots], model.lm_head.weight, None).double().log_softmax(-1)


def load(dtype):
    """A 16-bit product sums in fp32 and rounds once. Spelt out, that is far faster on many CPUs."""
    model = load_decoder(inputs.folder(), getattr(torch, dtype), default_device())
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda x, module=module: (x.float() @ module.weight.float().T).to(x.dtype)
    return model


def inner(a, b):
    return sum(float((a[name] * b[name]).sum()) for name in a)


def compare(models, base, changes, rows):
    """`kl_weights` is with the rounded weights in fp32 arithmetic, and `kl_served` in the arithmetic of their dtype."""
    point = reply_logprobs(models["float32"], {name: base[name] + x for name, x in changes.items()}, rows)
    start = reply_logprobs(models["float32"], {name: base[name] for name in changes}, rows)
    found = {"kl_base": divergence(point, start)}
    for dtype in DTYPES:
        for rounding in (nearest, enlarged, stochastic):
            weights = {name: rounding(base, name, x, getattr(torch, dtype)) for name, x in changes.items()}
            served = {name: weights[name].float() - base[name] for name in changes}
            found[f"{dtype} {rounding.__name__}"] = {
                "kept": inner(served, changes) / inner(changes, changes),
                "kl_weights": divergence(point, reply_logprobs(models["float32"], weights, rows)),
                "kl_served": divergence(point, reply_logprobs(models[dtype], weights, rows)),
            }
    return found


def run(rounds):
    """Nothing is timed, so each is run once."""
    renderer, base = inputs.renderer(), Weights.of_model(inputs.source().folder())
    data = Task(DataSettings(name="word_problems", limit=(STEPS + 1) * BATCH), inputs.LOCATIONS).training_set(False)
    rows = [renderer.transcripts(row.messages)[0] for row in data.rows]
    models = {dtype: load(dtype) for dtype in ("float32", *DTYPES)}
    results = {}
    for method in RATES:
        changes = trained_changes(method, rows, base)
        rms = (inner(changes, changes) / sum(x.numel() for x in changes.values())) ** 0.5
        for size in SIZES:
            scaled = {name: x * (size / rms) for name, x in changes.items()}
            results[f"{method} at rms {size:g}"] = found = compare(models, base, scaled, rows[-BATCH:])
            print(method, size, found, flush=True)
    return {"rounding": results}
