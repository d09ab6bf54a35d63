"""The same optimiser, with its state shared out among the ranks by DeepSpeed's ZeRO."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from arena_ray.training.optimizer import MOMENTS, Optimizer
from arena_ray.training.ranks import Ranks
from arena_ray.training.settings import Train


class _OnePass(nn.Module):
    """ZeRO-3 follows a pass from the call of the outermost module, so each pass runs inside one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


class ZeroOptimizer(Optimizer):
    """AdamW under DeepSpeed's ZeRO."""

    def __init__(self, model: Any, settings: Train, ranks: Ranks, stage: int) -> None:
        import deepspeed

        super().__init__(model, settings, ranks)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a CPU op that takes minutes to compile
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # a step has as many passes as its tokens need
            "gradient_clipping": settings.max_grad_norm,
            "bf16": {"enabled": settings.dtype == "bfloat16"},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_optimization": {"stage": stage, "reduce_bucket_size": min(2 * 10**8, model.num_parameters())},
        }
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        # The master weights are made from the cast ones, which would round away what an earlier run changed.
        cast = self.parameters.items() if settings.dtype == "bfloat16" else ()
        finer = {name: x.detach().cpu() for name, x in cast if not x.equal(x.bfloat16().to(x.dtype))}
        if stage == 3:  # from the host's memory to the GPUs, a tensor at a time
            for parameter in model.parameters():
                parameter.data = parameter.data.to(getattr(torch, settings.dtype))
            deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=getattr(torch, settings.dtype))
        self.engine, *_ = deepspeed.initialize(model=_OnePass(model), optimizer=self.adamw, config=config)
        for name, buffer in buffers.items():  # a cast to bf16 would round the rotary frequencies
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, buffer.to(self.engine.device))
        self._utils = deepspeed.utils
        for name, weight in finer.items():
            self._utils.safe_set_full_fp32_param(self.parameters[name], weight.to(self.engine.device))

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return self.engine(function)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.ranks.size, scale_wrt_gas=False)  # it averages over ranks; we sum

    def step(self, rate: float) -> float:
        self.adamw.param_groups[0]["lr"] = rate
        self.engine.step()
        return float(self.engine.get_global_grad_norm())

    def zero_grad(self) -> None:
        """The engine's step has done it."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            yield name, self._utils.safe_get_full_fp32_param(parameter).detach().clone()

    def moments(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                yield f"{moment}/{name}", self._utils.safe_get_full_optimizer_state(parameter, moment).clone()

    def restore(self, state: Mapping[str, Tensor], updates: int) -> None:
        """Sets the master weights and moments, which exist once an update has been made."""
        for name, parameter in self.parameters.items():
            self._utils.safe_set_full_fp32_param(parameter, state[name].to(self.engine.device))
            for moment in MOMENTS:
                value = state[f"{moment}/{name}"].to(self.engine.device)
                self._utils.safe_set_full_optimizer_state(parameter, value, moment)
        for entry in self.adamw.state.values():
            entry["step"].fill_(updates)
