"""What a method must say about itself, and what it gets for free."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from arena_ray.errors import InputError, unknown
from arena_ray.methods.adapter import Adapter, Site, adapter_file, base_name, stored_name
from arena_ray.models.layout import Linear, ModelLayout, empty_model
from arena_ray.models.naming import Fusion
from arena_ray.models.source import Source
from arena_ray.models.weights import Weights
from arena_ray.settings import Settings
from arena_ray.updates import Dense, Updates


class Workers(Protocol):
    """The workers of a run, as far as a method needs to know them."""

    rank: int

    def sum(self, tensor: Tensor) -> Tensor: ...


class Method(Settings):
    """A way of fine-tuning. Its fields are its hyperparameters, which a sweep file can set and put on a grid.

    A method of one's own defines `attach` and `merged_weight`, and nothing else.
    """

    target_modules: tuple[str, ...] | None = Field(default=None, min_length=1)
    """Such as `[q_proj, v_proj]`, or modules' whole names. By default every linear module of the decoder layers."""

    rates: ClassVar[dict[str, float]] = {"sft": 2e-4, "grpo": 1e-5}
    usual_rate: ClassVar[float] = 2e-3
    """For a short run on a small model. Pilots start from it."""
    needs_length: ClassVar[bool] = False
    """Whether its first steps depend on how many follow."""
    rotates: ClassVar[bool] = False
    flops_per_weight: ClassVar[int] = 4
    """To train on one token: forward, and backward to the inputs."""
    elastic: ClassVar[bool] = True
    """Whether a run may change its number of workers."""
    quantizes: ClassVar[bool] = False
    """Whether it can be trained on a base in four bits."""
    syncs_whole_model: ClassVar[bool] = False
    """Whether a rollout engine is sent every weight, and not an adapter to merge."""
    compiles: ClassVar[bool] = False
    """Whether its compiled step has been held against its eager one. No other method's is compiled."""
    shared_tensors: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def attach(self, model: nn.Module, modules: list[str]) -> None:
        """Change the named `nn.Linear` modules of the frozen model in place, adding what is to be trained."""

    def merged_weight(self, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """One module's tuned weight, from its base weight [out, in] and what `attach` added to it, by name."""
        raise NotImplementedError

    def targets(self, layout: ModelLayout) -> list[Linear]:
        """The modules to adapt. A setting that does not suit them is refused here, before any work."""
        kinds = {linear.kind for linear in layout.require_supported().linears}
        chosen = set(self.target_modules or kinds)
        for kind in chosen - kinds - {linear.name for linear in layout.linears}:
            raise unknown("target module", kind, kinds)
        return [linear for linear in layout.linears if linear.kind in chosen or linear.name in chosen]

    def count(self, layout: ModelLayout) -> int:
        """The number of trainable parameters."""
        model = empty_model(layout.config)
        with torch.device("meta"):
            self.prepare(model, updates=1)
        return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    def prepare(self, model: Any, updates: int) -> None:
        """Make a model ready for a run of so many optimiser updates, with all that trains in fp32."""
        modules = [linear.name for linear in self.targets(ModelLayout.of_model(model))]
        for tensor in model.requires_grad_(False).state_dict(keep_vars=True).values():
            tensor.from_base = True
        model.planned_updates = updates
        self.attach(model, modules)
        for parameter in model.to(model.device).parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def fuse(self, model: nn.Module) -> None:
        """Give a prepared model's modules a faster forward pass with the same result."""

    def saved_bytes(self, linear: Linear, tokens: int, width: int) -> int:
        """What an adapted module keeps for the backward pass and a frozen one does not, at `width` bytes a value.

        Of a method that does not say, the worst is assumed: it builds the tuned weight in fp32, and casts its input.
        """
        return linear.inputs * (tokens + 2 * linear.outputs) * (4 + width)

    def extra_gradient_bytes(self, layout: ModelLayout) -> int:
        """What a pass holds of gradients beyond those that the optimiser takes."""
        return 0

    def weights_dtype(self, asked: str) -> str:
        """The dtype that the base is loaded in, for a run whose arithmetic is in `asked`."""
        return asked

    def zero_stage(self, asked: int) -> int:
        """An adapter's optimiser state is too small to be worth sharing out."""
        return 0

    def for_rl(self) -> "Method":
        """Dropout would make the trainer's policy differ from the sampler's."""
        return self.model_copy(update={"dropout": 0.0}) if "dropout" in type(self).model_fields else self

    def rate_factor(self, parameter: str) -> float:
        """What multiplies the learning rate for one of its parameters."""
        return 1.0

    def before_passes(self, model: nn.Module) -> None:
        """Runs before the forward and backward passes of each update."""

    def after_passes(self, model: nn.Module, workers: Workers) -> None:
        """Runs after them, while each worker holds its own part of the gradients."""

    def penalty(self, model: nn.Module) -> Tensor | None:
        """A term to add to the loss, once per update."""
        return None

    def after_update(self, model: nn.Module, number: int) -> None:
        """Runs after each optimiser update, counted from 1, while the gradients are still there."""

    def state(self, model: nn.Module) -> dict[str, Tensor]:
        """What a resumed run needs beside the weights and the optimiser."""
        return {}

    def restore(self, model: nn.Module, state: Mapping[str, Tensor]) -> None:
        """Take back what `state` gave."""

    def snapshot(self, model: nn.Module) -> Adapter:
        """The live adapter."""
        tensors = model.state_dict(keep_vars=True)
        own = {stored_name(n): x for n, x in tensors.items() if x.requires_grad or not hasattr(x, "from_base")}
        return Adapter({}, own, frozenset(name for name, x in own.items() if not x.requires_grad))

    def for_storage(self, adapter: Adapter) -> Adapter:
        """A snapshot as it is written to disk."""
        return adapter

    def trained_tensor(self, adapter: Adapter, parameter: str) -> Tensor:
        """A trainable parameter's value in a stored adapter, to go on training from."""
        return adapter.tensors[stored_name(parameter)]

    def updates(self, site: Site) -> Updates:
        parts = {name: site.take(name) for name in list(site.parts)}
        return {site.weight: Dense(partial(self._merge, parts))}

    def _merge(self, parts: dict[str, Tensor], weight: Tensor) -> Tensor:
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
        with torch.no_grad():
            return self.merged_weight(weight, {name: x.to(weight) for name, x in parts.items()})

    def read(self, adapter: Adapter, base: Weights, modules: Collection[str] | None = None) -> Updates:
        """Every tensor of the adapter is accounted for, or the adapter is refused."""
        updates: Updates = {}
        for site in adapter.sites(base, modules, self.shared_tensors):
            if not all(x.isfinite().all() for x in site.parts.values()):
                raise InputError(f"the adapter's tensors for {site.module} are not finite")
            replaced = site.take_replacements()
            adapted = self.updates(site) if site.parts else {}
            if site.parts:
                raise InputError(f"the adapter's tensor {site.module}.{min(site.parts)} cannot be merged")
            for name, update in adapted.items():
                if name in replaced:
                    raise InputError(f"the adapter's copy of {name} differs from the base model's: is this its base?")
                if not update.fits(base.shapes[name]):
                    raise InputError(f"the base does not fit: the adapter is not for a {name} of {base.shapes[name]}")
            updates |= replaced | adapted
        return _fused(updates, base)

    def write_checkpoint(
        self, model: nn.Module, trained: Iterable[tuple[str, Tensor]], base: Source, folder: Path
    ) -> None:
        """`trained` yields the trainable tensors, gathered from all workers."""
        adapter = self.for_storage(self.snapshot(model))
        self.read(adapter, Weights.of_model(base.folder()))  # what cannot be read back is not a result
        adapter.save(base, folder)

    def checkpoint_files(self, folder: Path) -> list[Path]:
        """Those that `read_checkpoint` takes weights from."""
        return [adapter_file(folder)]

    def read_checkpoint(self, source: Source, base: Weights, modules: Collection[str] | None = None) -> Updates:
        return self.read(Adapter.load(source, base), base, modules)

    def keeps_head_tied(self, source: Source, base: Weights) -> bool:
        """For a base whose head is its embedding. An adapter parts the two, unless it changes both alike."""
        if not (updates := self.read_checkpoint(source, base, [base.layout.embedding, base.layout.head])):
            return base[base.head].equal(base[base.embedding]) if base.new_rows else True
        names = base.embedding, base.head
        return torch.equal(*(updates[x].apply(base[x].float()) if x in updates else base[x].float() for x in names))

    def stored_vocabulary(self, source: Source, base: Weights) -> dict[str, Tensor]:
        """The embedding and the head, where the checkpoint holds them whole."""
        tensors = Adapter.load(source, base).tensors
        names = (base.embedding, base.head)
        return {base_name(key): tensors[key] for key in tensors if base_name(key) in names}

    def count_in_checkpoint(self, source: Source, layout: ModelLayout) -> int:
        """The number of trainable parameters, as far as a checkpoint from elsewhere shows it."""
        tensors = Adapter.load(source).tensors
        return sum(tensors[name].numel() for name in tensors if name not in self.shared_tensors)

    def as_in(self, source: Source, base: Weights) -> "Method":
        """With the modules that a checkpoint from elsewhere adapts, so that it can go on training that."""
        adapter = Adapter.load(source, base)
        adapted = {site.module for site in adapter.sites(base, None, self.shared_tensors) if site.is_adapted}
        odd = sorted(adapted - {linear.name for linear in base.layout.linears})
        if adapter.config.get("peft_type") == "LORA":
            odd += [
                option
                for option in ("rank_pattern", "alpha_pattern", "trainable_token_indices")
                if adapter.config.get(option)
            ]
        if odd:
            raise InputError(
                f"{source.location} cannot be trained further, because of its {odd[0]}: "
                "export it as a whole model, and give that with --base"
            )
        whole_kinds = tuple(dict.fromkeys(x.kind for x in base.layout.linears if x.name in adapted))
        by_kind = adapted == {linear.name for linear in base.layout.linears if linear.kind in whole_kinds}
        return self.model_copy(update={"target_modules": whole_kinds if by_kind else tuple(sorted(adapted))})

    def start_from(self, model: Any, source: Source, base: Weights) -> None:
        """Give a prepared model a checkpoint's values. Equal tensors under another scale or map are refused."""
        adapter = Adapter.load(source, base)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data.copy_(self.trained_tensor(adapter, name))
        self._keep_whole_tensors(model, source, adapter, base)
        expected = self.read(adapter, base)
        own_updates = self.read(self.snapshot(model), base)
        for name in {*expected, *own_updates}:
            weight = base[name].to(model.device).float()
            both = name in expected and name in own_updates
            if (
                not both
                or torch.dist(own_updates[name].apply(weight), expected[name].apply(weight)) > 1e-5 * weight.norm()
            ):
                raise InputError(f"the method's settings do not reproduce {name} of {source.location}")

    def _keep_whole_tensors(self, model: Any, source: Source, adapter: Adapter, base: Weights) -> None:
        """Those that were trained beside the adapter, as with `modules_to_save`, stay frozen and are saved with it."""
        if base.tied and not self.keeps_head_tied(source, base):
            head = model.get_output_embeddings()
            head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        whole = {key: name for key in adapter.tensors if (name := base_name(key)) in base}
        live = {base_name(name): tensor for name, tensor in model.state_dict().items()}
        for key, name in whole.items():
            live[name].copy_(adapter.tensors[key].T if name in base.layout.transposed else adapter.tensors[key])
        options = {option: x for option, x in adapter.config.items() if option in {"modules_to_save", "bias"}}
        model.kept_whole = Adapter(options if whole else {}, {key: adapter.tensors[key] for key in whole})


def _fused(updates: Updates, base: Weights) -> Updates:
    """An older transformers had a module for each expert. The updates of those become one of their stack."""
    of_parts = {name: update for name, update in updates.items() if name in base.fusions}

    def tuned(fusion: Fusion, name: str, _: Tensor) -> Tensor:
        parts = {part: base.files[part].float() for part in fusion.sources}
        return fusion.to_model(parts | {x: of_parts[x].apply(parts[x]) for x in parts if x in of_parts})[name]

    return {name: update for name, update in updates.items() if name not in of_parts} | {
        name: Dense(partial(tuned, fusion, name))
        for fusion in dict.fromkeys(map(base.fusions.__getitem__, of_parts))
        for name in fusion.shapes(base.files.shapes)
    }
