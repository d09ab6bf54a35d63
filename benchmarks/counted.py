"""What a step and a weight sync would take on an H100, counted on a CPU: `python -m benchmarks.counted`.

Nothing here is timed. One layer and the head of Qwen2.5-7B take a real pass, and every operation is charged for its
arithmetic or for the bytes that it moves, whichever takes longer. A fused kernel's bytes are the compiler's own count.
"""

import json
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from arena_ray.doctor.specimen import random_model, random_rows
from arena_ray.hardware import H100
from arena_ray.methods import METHODS, fused
from arena_ray.models import packing
from arena_ray.models.decoder import make_ready
from arena_ray.models.layout import ModelLayout
from arena_ray.training import head
from arena_ray.training.learner import Learner
from arena_ray.training.settings import Sft
from arena_ray.updates import LowRank, Rotation
from arena_ray.updates.merge import Merge
from arena_ray.work.cost import PRODUCT_SHARE
from benchmarks.gpu import SEVEN_B

BANDWIDTH = 3.0e12  # of a copy on the card; its maker states 3.35
PINNED_RATE, MAPPED_RATE = 50e9, 5e9  # assumed, in bytes a second from the host
LAUNCH_SECONDS = 8e-6
ATTENTION_SECONDS = 11e-6  # assumed for a token of MATH's rows, in all layers. Fusion leaves attention alone.
TOKENS = 1024
HEAD_PARTS = 16  # one is counted
MOVES_NOTHING = ("empty", "new_empty", "_unsafe_view", "_reinterpret", "_local_scalar", "resize_")


class Counting(TorchDispatchMode):
    """Adds up the seconds of products that are bound by arithmetic, and of everything else."""

    def __init__(self, is_counted=lambda tensor: True):
        super().__init__()
        self.seconds = Counter()
        self.launches = 0
        self._is_counted = is_counted

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.ops.arena_ray.add_products.default:
            with self:
                return fused.add_products(*arguments)
        output = function(*arguments, **options)
        name = function.overloadpacket.__name__
        inputs = [x for x in tree_leaves((arguments, {**options, "out": None})) if isinstance(x, torch.Tensor)]
        outputs = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor)]
        moved = sum(map(_bytes_of, filter(self._is_counted, inputs + outputs)))
        if function.is_view or name.startswith(MOVES_NOTHING) or not moved:
            return output
        self.launches += 1
        formula = flop_registry.get(getattr(torch.ops.aten, name.rstrip("_"), None))
        flops = formula(*arguments, out_val=output) if formula else 0
        arithmetic = flops / (PRODUCT_SHARE * H100.bf16_flops)
        kind = "products" if arithmetic > moved / BANDWIDTH else "memory"
        self.seconds[kind] += max(arithmetic, moved / BANDWIDTH)
        return output

    def charge_fused(self, nodes):
        """Takes the kernels that the compiler has made. A library's products are counted as they run."""
        own = [node for node in nodes if not isinstance(node, ExternKernelSchedulerNode | NopKernelSchedulerNode)]
        self.seconds["memory"] += sum(node.get_read_write_buffers_sizes() for node in own) / BANDWIDTH
        return nodes


def _bytes_of(tensor):
    """A value that is broadcast is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class _Attention(torch.autograd.Function):
    """Stands for flash attention, which is charged apart."""

    @staticmethod
    def forward(ctx, query, key, value):
        ctx.forms = query, key, value
        return torch.empty(query.shape, dtype=query.dtype)

    @staticmethod
    def backward(ctx, grad):
        return tuple(torch.empty(form.shape, dtype=form.dtype) for form in ctx.forms)


@contextmanager
def as_on_a_gpu():
    torch.set_flush_denormal(True)  # attention's empty tensors hold any bits
    with (
        patch.dict(head.CHUNK_LOGITS, cpu=head.CHUNK_LOGITS["cuda"]),
        patch.object(packing, "has_varlen_kernel", lambda value: value.dtype == torch.bfloat16),
        patch.object(packing, "varlen_attn", lambda *tensors, **_: _Attention.apply(*tensors[:3])),
    ):
        yield


def step_seconds(name, is_fused, shape=SEVEN_B):
    """Returns the seconds for each token, of the products and of the rest."""
    words = shape["vocab_size"] // HEAD_PARTS
    model = make_ready(random_model(shape | {"num_hidden_layers": 1, "vocab_size": words}, "bfloat16"))
    learner = Learner(model, METHODS[name]().for_rl(), Sft(dtype="bfloat16", compile=is_fused), 1)
    model.model.layers[0].gradient_checkpointing = False
    pack = packing.Pack([row.tokens for row in random_rows(TOKENS, words, 0)], model.device)
    tokens = pack.tokens.shape[1]
    hidden = torch.zeros(1, tokens, shape["hidden_size"], dtype=torch.bfloat16, requires_grad=True)
    angles = model.model.rotary_emb(hidden, pack.positions)

    def through_a_layer():
        output = learner.optimizer.forward(
            lambda: model.model.layers[0](hidden, position_embeddings=angles, visibility=pack)
        )
        output.backward(torch.empty_like(output))

    def through_the_head():
        loss = learner.optimizer.forward(lambda: model.lm_head(hidden.squeeze(0), pack.tokens[0], 1.0, lambda x, _: -x))
        loss.backward()

    seconds = Counter()
    for work, times in ((through_a_layer, shape["num_hidden_layers"]), (through_the_head, HEAD_PARTS)):
        counting = Counting()
        compiler = {"_post_fusion_custom_pass": counting.charge_fused, "force_disable_caches": True}
        with as_on_a_gpu(), torch._inductor.config.patch(compiler), counting:
            work()
        seconds.update({kind: times * value / tokens for kind, value in counting.seconds.items()})
    return seconds


def step(name, is_fused):
    seconds = step_seconds(name, is_fused)
    layout = ModelLayout.of_config(SEVEN_B | {"model_type": "qwen2"})
    flops = 4 * (sum(linear.inputs * linear.outputs for linear in layout.linears) + layout.head_size)
    share = flops / H100.bf16_flops / (seconds.total() + ATTENTION_SECONDS)
    return {f"{kind}_us": round(1e6 * value, 1) for kind, value in seconds.items()} | {"share_of_peak": round(share, 3)}


def sync(name, is_exact, host_rate):
    """Returns the seconds to merge a live adapter into the base. The meta device stands for the GPU."""
    layout = ModelLayout.of_config(SEVEN_B | {"model_type": "qwen2"})
    base, updates = {}, {}
    for linear in layout.linears[: len(layout.linears) // layout.layers]:
        base[linear.name] = torch.zeros((), dtype=torch.bfloat16).expand(linear.outputs, linear.inputs)
        low_rank = LowRank(torch.zeros(linear.outputs, 8), torch.zeros(8, linear.inputs))
        rotation = Rotation(torch.zeros(linear.inputs // 32, 496), (2.0, 2.0, 2.0, 1.0))
        updates[linear.name] = {"lora": low_rank, "oft": rotation}[name]
    with Counting(lambda tensor: tensor.is_meta) as counting:
        dict(Merge(base, updates, torch.bfloat16, torch.device("meta"), is_exact=is_exact))
    merging = layout.layers * (counting.seconds.total() + counting.launches * LAUNCH_SECONDS)
    reading = 2 * layout.parameters / host_rate
    return {"reading_s": round(reading, 2), "merging_s": round(merging, 2), "seconds": round(reading + merging, 2)}


def main():
    results = {}
    for name in ("lora", "oft"):
        results[name] = {
            "eager_step": step(name, is_fused=False),
            "fused_step": step(name, is_fused=True),
            "loading_a_point": sync(name, True, MAPPED_RATE),
            "rollout_sync": sync(name, False, PINNED_RATE),
        }
    return results


if __name__ == "__main__":
    print(json.dumps(main(), indent=2))
