"""Does training in bf16 suffer at GRPO's rates, where a forward pass rounds most of an update away?

Each method takes the same policy-gradient steps in bf16 and in fp32. Both results are then read in fp32.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from arena_ray.methods import METHODS
from arena_ray.models.decoder import default_device, load_decoder
from arena_ray.tasks.loading import Task
from arena_ray.tasks.task import DataSettings
from arena_ray.training.learner import Learner, Pass
from arena_ray.training.settings import Grpo
from benchmarks import inputs

NAMES, STEPS, FACTORS = ("lora", "oft", "ia3", "dora", "full"), 8, (1, 10)
PRODUCTS = "mm", "addmm", "bmm", "baddbmm", "addmm_", "baddbmm_"


class WideProducts(TorchDispatchMode):
    """A bf16 product sums in fp32 and rounds once. Spelt out, that is far faster on many CPUs."""

    def __torch_dispatch__(self, function, types, arguments, options=None):
        name = function.overloadpacket.__name__
        if name not in PRODUCTS or arguments[0].dtype != torch.bfloat16:
            return function(*arguments, **options or {})
        result = function(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments), **options or {})
        return arguments[0].copy_(result) if name.endswith("_") else result.bfloat16()


def new_learner(folder, name, dtype):
    method = METHODS[name](**{"dropout": 0.0} if "dropout" in METHODS[name].model_fields else {})
    model = load_decoder(folder, getattr(torch, method.weights_dtype(dtype)), default_device())
    torch.manual_seed(0)
    return Learner(model, method, Grpo(dtype=dtype), STEPS)


def advantages(pair):
    return torch.cat([torch.full((len(row.supervised),), sign) for row, sign in zip(pair, (1.0, -1.0), strict=True)])


def trained(learner, pairs, rate):
    for pair in pairs:
        signs = advantages(pair).to(learner.model.device)
        learner.update([Pass(pair, lambda values, chunk, signs=signs: -signs[chunk] * values / len(signs))], rate)
    return dict(learner.optimizer.weights())


def compare(folder, name, pairs, factor):
    """`gain` is the objective's, as a share of that of the run in fp32. `seen` is the share of the change in
    log-probabilities that the pass in bf16 shows."""
    rate, rows = factor * METHODS[name].rates["grpo"], [row for pair in pairs[:2] for row in pair]
    exact, rounded = new_learner(folder, name, "float32"), new_learner(folder, name, "bfloat16")
    start = {key: x.clone() for key, x in rounded.optimizer.weights()}
    for key, parameter in exact.optimizer.parameters.items():  # peft draws an adapter in its base's dtype
        parameter.data.copy_(start[key])
    before = exact.logprobs(rows)
    with WideProducts():
        first, ours = rounded.logprobs(rows), trained(rounded, pairs, rate)
        shown = rounded.logprobs(rows) - first
    theirs, expected = trained(exact, pairs, rate), exact.logprobs(rows) - before
    with exact.swapped(ours):
        found = exact.logprobs(rows) - before
    signs = torch.cat([advantages(pair) for pair in pairs[:2]]).to(found.device)
    moves = [torch.cat([(x[key] - start[key]).flatten() for key in start]).double() for x in (ours, theirs)]
    return {
        "gain": float(signs @ found / (signs @ expected)),
        "cosine": float(torch.cosine_similarity(*moves, dim=0)),
        "seen": float(shown @ found / (found @ found)),
    }


def run(rounds):
    """Nothing is timed, so each is run once."""
    data = Task(DataSettings(name="word_problems", limit=2 * STEPS), inputs.LOCATIONS).training_set(False)
    renderer, results = inputs.renderer(), {}
    rows = [renderer.transcripts(row.messages)[0] for row in data.rows]
    pairs = list(zip(rows[::2], rows[1::2], strict=True))
    for name in NAMES:
        for factor in FACTORS:
            results[f"{name} at {factor}x"] = found = compare(inputs.folder(), name, pairs, factor)
            print(name, factor, found, flush=True)
    return {"bf16_training": results}
