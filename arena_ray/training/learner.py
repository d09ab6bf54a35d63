"""A model with a method attached, and the one way in which it is updated."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from arena_ray.errors import ArenaError
from arena_ray.hardware import free_bytes
from arena_ray.methods import Method
from arena_ray.models.chat import Transcript
from arena_ray.models.decoder import default_device, hidden_states, is_packed, lay_out
from arena_ray.models.layout import ModelLayout
from arena_ray.training import fusion, memory
from arena_ray.training.batches import micro_batches
from arena_ray.training.head import TokenLoss, use_chunked_head
from arena_ray.training.optimizer import Optimizer
from arena_ray.training.ranks import Ranks
from arena_ray.training.settings import Train
from arena_ray.training.zero import ZeroOptimizer

_IDLE = Transcript((0, 0), ((1, 2),))  # what a rank with no work runs, to keep in step with the others


class StoppedError(ArenaError):
    """Every rank has found that the run cannot go on, so trying it again is of no use."""


class FutileError(StoppedError):
    """The same run would stop in the same way again, so this is a result."""


class DivergedError(FutileError):
    """The loss or its gradient is no longer finite."""


class Pass(NamedTuple):
    """One forward and backward pass: a batch, and the loss on its supervised tokens."""

    batch: Sequence[Transcript]
    loss: TokenLoss
    targets: Tensor | None = None
    """[supervised positions, k]: the tokens that the loss asks about, if not the transcripts' own."""
    temperature: float = 1.0


def logprobs(
    model: Any,
    batch: Sequence[Transcript],
    temperature: float,
    loss: TokenLoss | None = None,
    targets: Tensor | None = None,
) -> Tensor:
    """One pass. The log-probabilities of the supervised tokens, end to end, or the sum of their `loss`."""
    pack = lay_out(model, [transcript.tokens[:-1] for transcript in batch])
    paths = zip(pack.paths, batch, strict=True)
    slots = [path[start - 1 : end - 1] for path, chat in paths for start, end in chat.spans]
    if targets is None:
        targets = torch.tensor([chat.tokens[position] for chat in batch for position in chat.supervised])
    hidden = hidden_states(model, pack).index_select(0, torch.cat(slots))
    return model.get_output_embeddings()(hidden, targets.to(model.device), temperature, loss)


class Learner:
    """A model in training, with its optimiser."""

    def __init__(
        self,
        model: Any,
        method: Method,
        settings: Train,
        updates: int,
        zero: int = 0,
        start: Callable[[Any], None] | None = None,
        tokens: float = 0,
    ) -> None:
        """`model` comes from `load_decoder`. `start` sets its first values once the method is attached.

        `tokens` is about how many the run will train on, which decides whether its step is worth compiling.
        """
        self.model, self.method, self.settings = model, method, settings
        self.ranks = Ranks()
        self._others_bytes = _allocated_beside(model)
        self.layout = ModelLayout.of_model(model)
        self.temperature = getattr(settings, "temperature", 1.0)
        self.updates = 0
        self._longest = 0
        method.prepare(model, updates)
        method.fuse(model)
        use_chunked_head(model)
        if start:
            start(model)
        self.trainable_params = sum(p.numel() for p in model.parameters() if p.requires_grad)
        if not self.trainable_params:
            raise StoppedError(f"{type(method).__name__}.attach left nothing to train")
        self.zero = method.zero_stage(zero)
        parts = model, settings, self.ranks
        self.optimizer = ZeroOptimizer(*parts, self.zero) if self.zero else Optimizer(*parts, method.rate_factor)
        model.train()
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()
        self._layers = [model.get_submodule(name) for name in self.layout.layer_names]
        self.is_fused = method.compiles and self._wants_fusion(tokens) and fusion.can_fuse(model, self.zero)
        if self.is_fused:
            fusion.fuse(model, self._layers)

    def _wants_fusion(self, tokens: float) -> bool:
        if self.settings.compile != "auto":
            return self.settings.compile
        flops = self.method.flops_per_weight * self.layout.parameters * tokens / self.ranks.size
        return fusion.repays(flops, self.settings.dtype, self.model.device)

    def micro_batches(self, transcripts: Sequence[Transcript]) -> list[list[int]]:
        """This rank's micro-batches of a batch that every rank holds."""
        sequences = [transcript.tokens for transcript in transcripts]
        self._longest = max([self._longest, *map(len, sequences)])  # earlier micro-batches may be still to run
        tokens, recomputed = self._passes_for(self._longest)
        for number, layer in enumerate(self._layers):
            layer.gradient_checkpointing = number < recomputed
        return micro_batches(sequences, tokens, self.ranks.size, is_packed(self.model))[self.ranks.rank]

    @torch.no_grad()
    def logprobs(self, batch: Sequence[Transcript], model: Any = None) -> Tensor:
        """Of one micro-batch, under the live weights or under another copy of the model."""
        values = self.optimizer.forward(lambda: logprobs(model or self.model, batch or [_IDLE], self.temperature))
        return values if batch else values[:0]

    @torch.no_grad()
    def losses(self, micro_batch: Pass) -> Tensor:
        """Returns the token losses of a pass, and takes no gradient."""
        batch, token_loss, targets, temperature = micro_batch if micro_batch.batch else Pass([_IDLE], _no_loss)
        values = self.optimizer.forward(lambda: logprobs(self.model, batch, temperature, targets=targets))
        return token_loss(values, slice(None))

    def update(self, passes: Sequence[Pass], rate: float) -> dict[str, float]:
        """One optimiser update on the sum of the token losses of all ranks' passes."""
        total = torch.zeros((), device=self.model.device)
        idle = Pass([_IDLE], _no_loss)
        self.method.before_passes(self.model)
        if self.zero and not passes:  # DeepSpeed cannot step without a backward pass
            passes = [idle]
        for micro_batch in passes:
            total += self._pass(micro_batch if micro_batch.batch else idle)
        self.method.after_passes(self.model, self.ranks)
        metrics = {"loss": float(self.ranks.sum(total))}
        if (penalty := self.method.penalty(self.model)) is not None:
            self.optimizer.backward(penalty / self.ranks.size)
            metrics["penalty"] = penalty.item()
        metrics["grad_norm"] = self.optimizer.step(rate)
        self.updates += 1
        if not all(map(math.isfinite, metrics.values())):
            values = f"the loss is {metrics['loss']:g} and the gradient's norm {metrics['grad_norm']:g}"
            raise DivergedError(f"diverged at update {self.updates}: {values}; lower the learning rate")
        self.method.after_update(self.model, self.updates)
        self.optimizer.zero_grad()
        return metrics

    def _pass(self, micro_batch: Pass) -> Tensor:
        batch, token_loss, targets, temperature = micro_batch
        loss = self.optimizer.forward(lambda: logprobs(self.model, batch, temperature, token_loss, targets))
        self.optimizer.backward(loss)
        return loss.detach()

    def _passes_for(self, longest: int) -> tuple[int, int]:
        """Returns the tokens of a pass and how many layers to recompute, for rows of up to `longest` tokens."""
        choice = self.settings.gradient_checkpointing
        given = len(self._layers) if choice is True else 0
        if self.model.device.type != "cuda":
            return self.settings.pass_tokens(), given

        def footprint(tokens: int) -> memory.Footprint:
            parts = self.layout, self.method, self.settings, self.trainable_params
            return memory.footprint(*parts, max(tokens, longest), self.zero, self.ranks.size)

        # All ranks must cut a batch alike, and ZeRO's must recompute the same layers.
        own = min(torch.cuda.memory_allocated() - self._others_bytes, footprint(0).state)  # a judge may have come
        available = min(self.ranks.gather(free_bytes() + own))
        tokens = self.settings.pass_tokens(auto=memory.pass_tokens(footprint, available))
        return tokens, footprint(tokens).layers_to_recompute(available) if choice == "auto" else given

    @contextmanager
    def swapped(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with other values of what trains, which stands in for a second copy of the model."""
        live = {name: parameter.data for name, parameter in self.optimizer.parameters.items()}
        try:
            for name, parameter in self.optimizer.parameters.items():
                parameter.data = values[name]
            yield
        finally:
            for name, parameter in self.optimizer.parameters.items():
                parameter.data = live[name]

    def state(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.optimizer.weights()
        yield from self.optimizer.moments()
        for name, tensor in self.method.state(self.model).items():
            yield f"method/{name}", tensor

    def restore(self, state: Mapping[str, Tensor], updates: int) -> None:
        if self.zero:
            # ZeRO makes its moments in a first update, and spreads restored weights only in another.
            for _ in range(2):
                self.update([], 0.0)
                self.optimizer.restore(state, updates)
        else:
            self.optimizer.restore(state, updates)
        own = {name.removeprefix("method/"): state[name] for name in state if name.startswith("method/")}
        self.method.restore(self.model, own)
        self.updates = updates


def _allocated_beside(model: Any) -> int:
    """Returns what torch counts on the GPU apart from the model. That includes the memory of a vLLM that sleeps."""
    if default_device().type != "cuda":
        return 0
    return torch.cuda.memory_allocated() - sum(weight.nbytes for weight in model.parameters() if weight.is_cuda)


def _no_loss(values: Tensor, chunk: slice) -> Tensor:
    return 0 * values
