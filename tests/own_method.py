"""What a researcher's own package might hold."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from arena_ray import Method


class _Outer(nn.Module):
    def __init__(self, outputs, inputs):
        super().__init__()
        self.column = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("row", torch.randn(inputs))

    def forward(self, weight):
        return (weight + torch.outer(self.column, self.row)).to(weight.dtype)


class RandomRow(Method):
    """Trains one column against a frozen random row."""

    def attach(self, model, modules):
        for module in map(model.get_submodule, modules):
            parametrize.register_parametrization(module, "weight", _Outer(*module.weight.shape))

    def merged_weight(self, weight, tensors):
        return weight + torch.outer(
            tensors["parametrizations.weight.0.column"], tensors["parametrizations.weight.0.row"]
        )


class Hungry(RandomRow):
    """Runs out of memory in any pass of more than `most_tokens`, as torch does on a GPU."""

    most_tokens: int

    def attach(self, model, modules):
        super().attach(model, modules)
        model.get_input_embeddings().register_forward_pre_hook(self.allocate)

    def allocate(self, module, inputs):
        if inputs[0].numel() > self.most_tokens:
            raise torch.OutOfMemoryError(f"CUDA out of memory in a pass of {inputs[0].numel()} tokens")
