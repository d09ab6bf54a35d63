"""The spectra of 20 checkpoints, half LoRA and half OFT, against merging and decomposing each.

Both sides take the seven weights of one layer. Ours starts from an empty store, so the base's SVD is counted.
"""

import tempfile
from pathlib import Path

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from arena_ray.checkpoints.checkpoint import Checkpoint
from arena_ray.models.allocator import keep_freed_memory
from arena_ray.models.layout import ModelLayout
from arena_ray.store.files import Store
from arena_ray.work.decompose import Decomposition, read_spectra
from arena_ray.work.train import KeyedCheckpoint
from benchmarks import inputs
from benchmarks.summary import entry
from benchmarks.turns import alternate

EACH = 10
WIDE = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
WIDE |= {"num_hidden_layers": 1, "vocab_size": 64}  # one random layer of Qwen2.5-0.5B's shape


def opened(folder, layers):
    keep_freed_memory()
    checkpoints = {path.name: Checkpoint.open(str(path)) for path in sorted(Path(folder).iterdir())}
    return checkpoints, ModelLayout.of_config(checkpoints["oft-0"].base.config()).select(layers, None)


def ours(clock, folder, layers, rounds):
    checkpoints, modules = opened(folder, layers)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            clock.start()
            for module in modules:
                work = [Decomposition(KeyedCheckpoint(*item), "base", module) for item in checkpoints.items()]
                with work[0].tools(store := Store(scratch)) as base:
                    for piece in work:
                        piece.run(store, base)
            seconds, tables = clock.elapsed(), [read_spectra(store, key, modules) for key in checkpoints]
            clock.lap(seconds=seconds, ranks=[found.stable_rank for table in tables for found in table])


def dense(clock, folder, layers, rounds):
    """As the paper's release does: the update's SVD, and for OFT the tuned weight's. The base's is taken only once."""
    checkpoints, modules = opened(folder, layers)
    for _ in range(rounds):
        clock.start()
        ranks, profiles, bases = [], [], {}
        for checkpoint in checkpoints.values():
            base, updates = checkpoint.base_weights(), checkpoint.updates(modules)
            for name in (f"{module}.weight" for module in modules):
                weight = base[name].float()
                if name not in bases:
                    bases[name] = torch.linalg.svd(weight, full_matrices=False)
                tuned, (u, _, vt) = updates[name].apply(weight), bases[name]
                images, values = (tuned - weight) @ vt.T, torch.linalg.svdvals(tuned - weight)
                profiles += [(u * images).sum(0).abs(), images.norm(dim=0)]
                if checkpoint.method.rotates:
                    profiles.append((torch.linalg.svd(tuned, full_matrices=False).Vh * vt).sum(1).abs())
                ranks.append(float(values.square().sum() / values[0] ** 2))
        clock.lap(ranks=ranks)


def save_checkpoints(folder, base=None):
    for method in ("lora", "oft"):
        model = inputs.perturbed(method, base)
        for number in range(EACH):
            for parameter in (x for x in model.parameters() if x.requires_grad):
                parameter.data += 1e-3 * torch.randn_like(parameter)
            model.save_pretrained(f"{folder}/{method}-{number}")


def compare(folder, layer, rounds):
    laps, first = alternate(__name__, {name: [name, folder, [layer]] for name in ("ours", "dense")}, rounds, warm_up=0)
    torch.testing.assert_close(first["ours"]["ranks"], first["dense"]["ranks"], rtol=1e-3, atol=0)
    return entry(laps["ours"], laps["dense"])


def run(rounds):
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoints(f"{folder}/small")
        result = compare(f"{folder}/small", 15, rounds)
        deeper, _ = alternate(__name__, {"four layers": ["ours", f"{folder}/small", [0, 10, 20, 29]]}, 1, warm_up=0)
        Qwen2ForCausalLM(Qwen2Config(**WIDE)).save_pretrained(f"{folder}/base")
        save_checkpoints(f"{folder}/wide", f"{folder}/base")
        wide = compare(f"{folder}/wide", 0, rounds)
    return {
        "spectra_vs_dense": wide
        | {"narrow": result | {"peak_gib_at_four_layers": deeper["four layers"][0]["peak_gib"]}}
    }
