"""Updates written back as an adapter that stock peft loads on the original base."""

import re
from typing import Any

import torch

from arena_ray.errors import InputError
from arena_ray.methods.adapter import PREFIX, Adapter
from arena_ray.methods.oft import neumann_series
from arena_ray.methods.peft_method import as_json
from arena_ray.models.weights import Weights
from arena_ray.updates import Dense, LowRank, PerExpert, Rescaled, Rotation, Scaling, Updates
from arena_ray.updates.update import Partial

Written = tuple[Any, dict[str, torch.Tensor]]


def _lora(updates: dict[str, Any], base: Weights) -> Written:
    from peft import LoraConfig

    tensors, ranks = {}, {}
    for module, update in updates.items():
        if isinstance(update, Rescaled):  # (1 + g) W + B'A is DoRA again, with B' / (1 + g) and new magnitudes
            weight = base[f"{module}.weight"].float()
            growth, b, a = update.parts(weight)
            b = b / (1 + growth)
            tensors[f"{module}.lora_magnitude_vector"] = (1 + growth[:, 0]) * (weight + b @ a).norm(dim=1)
        else:
            b, a = update.factors(torch.empty(0))
        if not len(a):
            continue
        ranks[module] = len(a)
        if f"{module}.weight" == base.embedding:
            tensors |= {f"{module}.lora_embedding_A": b.T, f"{module}.lora_embedding_B": a.T}
        else:
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    rank = max(ranks.values())
    others = {re.escape(module): r for module, r in ranks.items() if r != rank}
    dora = any(isinstance(update, Rescaled) for update in updates.values())
    options = {"rank_pattern": others, "alpha_pattern": others, "use_dora": dora}
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=list(ranks), **options), tensors


def _oft(updates: dict[str, Any], base: Weights) -> Written:
    from peft import OFTConfig

    ((size, series), *others) = {(update.block_size, update.series) for update in updates.values()}
    terms = len(series or range(4)) + 1
    if others or series not in (None, neumann_series(terms)):
        raise InputError(
            "the installed peft has no OFT adapter with this block layout or Cayley series: export it without --adapter"
        )
    options = {"use_cayley_neumann": series is not None, "num_cayley_neumann_terms": terms}
    config = OFTConfig(oft_block_size=size, target_modules=list(updates), **options)
    return config, {f"{module}.oft_R.weight": update.generator for module, update in updates.items()}


def _ia3(updates: dict[str, Any], base: Weights) -> Written:
    from peft import IA3Config

    on_inputs = [module for module, update in updates.items() if update.growth.shape[0] == 1]
    config = IA3Config(target_modules=list(updates), feedforward_modules=on_inputs)
    return config, {f"{module}.ia3_l": 1 + update.growth for module, update in updates.items()}


_WRITERS = {LowRank: _lora, Rescaled: _lora, Rotation: _oft, Scaling: _ia3}


def stock_adapter(updates: Updates, base: Weights) -> Adapter:
    """Whole tensors that were trained beside the adapter become `modules_to_save`."""
    whole = {n: u for n, u in updates.items() if isinstance(u.whole if isinstance(u, Partial) else u, Dense)}
    if any(isinstance(update, PerExpert) for update in updates.values()):
        raise InputError("an adapter on experts cannot be exported as an adapter: export it without --adapter")
    if any(isinstance(update, Rotation) and name in base.layout.transposed for name, update in updates.items()):
        raise InputError("peft has no OFT for this family's Conv1D modules: export it without --adapter")
    adapted = {n.removesuffix(".weight"): u for n, u in updates.items() if n not in whole and n.endswith(".weight")}
    saved = {name.rpartition(".")[0] for name in whole}
    writers = {_WRITERS.get(type(update)) for update in adapted.values()}
    stacked = any(experts.name in whole for experts in base.layout.experts)
    if stacked or len(writers) != 1 or (write := writers.pop()) is None or saved & set(adapted):
        raise InputError("peft has no adapter that can hold this update: export it without --adapter")
    config, tensors = write(adapted, base)
    for name in base.shapes:
        if name.rpartition(".")[0] in saved:
            tensors[name] = whole[name].apply(base[name].float()) if name in whole else base[name]
            tensors[name] = tensors[name].T if name in base.layout.transposed else tensors[name]
    config.modules_to_save = sorted(saved) or None
    config.task_type = "CAUSAL_LM"
    return Adapter(as_json(config), {PREFIX + name: tensor for name, tensor in tensors.items()})
